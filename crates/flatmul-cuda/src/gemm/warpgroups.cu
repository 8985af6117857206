
// y = x * W' on Hopper, with warp specialization. One thread of the producer warp fills a ring of stages with TMA
// copies. Each consumer warpgroup decodes a tile of weights into registers, as the tall operand of wgmma. Each stage
// has two mbarriers, which say that it is full and that it is empty.
//
// Settings:
//   GROUPS     warpgroups side by side along N, which share a stage's x
//   K_SLICES   sets of those that take different segments of K, each set with its own ring: split-K within a block
//   CLUSTER    blocks that take different segments: split-K across a cluster. K_SLICES * CLUSTER is SEGMENTS, or 1:
//              then it is a persistent kernel, whose blocks walk every segment and go on to further places
//   STAGES     in each K slice's ring
//   STEPS      steps of 16 columns that are decoded while the STEPS before them are multiplied
//   BLOCKS     blocks that must fit on a multiprocessor
//   CLAIMED    or else the registers that a thread must have, used or not, which leave room for CLAIMING_WARPS
//   BORROWED   registers of a multiplying thread once the loader has lent its own, or 0 if it need not
//   KEPT       registers that the loader then has
//   BARRIER_BYTES, PARCEL_BYTES   the shared memory of all barriers, and of one parcel

constexpr int SHARES = K_SLICES * CLUSTER, WALKED = SEGMENTS / SHARES, WORKERS = GROUPS * K_SLICES;
constexpr int THREADS = WORKERS * 128 + (BORROWED ? 128 : 32);
constexpr int X_BYTES = NORM_ROWS ? 0 : TOKENS * UNIT_K * 2, W_BYTES = GROUPS * UNIT_BYTES;
constexpr int SLOTS = STAGES * K_SLICES;
// A chunk of one warpgroup's sums is a parcel. Each goes to the inbox of the block that owns its chunk.
constexpr int OWNED_CHUNKS = divide_up(CHUNKS, CLUSTER);
// racecheck cannot follow one thread arriving for its warp.
constexpr int ARRIVALS = RACECHECK ? 32 : 1;

using Piece = Place<GROUPS>;
using Tail = TileEpilogue<GROUPS, SHARES, K_SLICES>;
constexpr bool HAS_TILE = EPILOGUE == GATE || EPILOGUE == HEADS;

// Shared memory: the barriers, the ring of x, the ring of weights, the inboxes, the epilogue's tiles and a normed x.
struct Shared {
  const u32 base = shared_base();

  DEVICE u32 full(int slot) const { return base + 8 * slot; }
  DEVICE u32 empty(int slot) const { return full(SLOTS + slot); }
  DEVICE u32 delivered(int worker, int warp) const { return full(2 * SLOTS + 4 * worker + warp); }
  DEVICE u32 x(int slot) const { return base + BARRIER_BYTES + slot * X_BYTES; }
  DEVICE u32 weights(int slot) const { return x(SLOTS) + slot * W_BYTES; }
  DEVICE u32 parcel(int group, int chunk, int sender) const {
    return weights(SLOTS) + ((group * OWNED_CHUNKS + chunk / CLUSTER) * (SHARES - 1) + sender) * PARCEL_BYTES;
  }
  DEVICE u32 tile(int k_slice) const { return parcel(GROUPS, 0, 0) + (HAS_TILE ? k_slice * Tail::BYTES : 0); }
  DEVICE NormedInput normed() const { return {(tile(K_SLICES) + 127) / 128 * 128}; }
};

// A position in one K slice's ring, with the parity that its barriers wait on. The K slices' slots alternate.
struct Ring {
  int slot;
  u32 parity;

  DEVICE void advance() {
    slot += K_SLICES;
    if (slot >= SLOTS) slot -= SLOTS, parity ^= 1;
  }
};

// A stage holds two slabs of x, end to end. The TMA seems slow to fill rows outside a tensor with zeros: seven of them
// cost up to 20% on an H100. So a short x brings only its own rows. Products then read on past a slab's end, into sums
// that are not stored.
DEVICE u32 slab_bytes(const Product& p) { return least(p.m, TOKENS) * SLAB_K * 2; }

DEVICE int first_segment(int k_slice) { return (block_index() % CLUSTER * K_SLICES + k_slice) * WALKED; }

// Fetches the block's share of the next product's weights into the L2: units from the starts of their streams, the
// earliest first.
DEVICE void prefetch_next(const Streams& next, u64 policy) {
  ROLLED for (int left = next.each, stream = block_index(), depth = 0; left > 0; left--, stream += block_count()) {
    ROLLED for (; stream >= next.count && depth < next.depth; depth++) stream -= next.count;
    if (depth >= next.depth) return;
    const int segment = stream & ((1 << next.segment_bits) - 1), unit = (segment * next.units >> next.segment_bits) + depth;
    const u64 tile = next.address + (stream >> next.segment_bits) * next.tile_bytes;
    prefetch_bulk(tile + u64(unit) * next.unit_bytes, next.unit_bytes, policy);
  }
}

DEVICE void load(const Product& p, const Shared& shared) {
  int first[K_SLICES], length[K_SLICES], longest = 0;
  UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) {
    first[k_slice] = border(p, first_segment(k_slice)),
    length[k_slice] = border(p, first_segment(k_slice) + WALKED) - first[k_slice];
    longest = most(longest, length[k_slice]);
  }
  const int places = Piece::count(p), stride = block_count() / CLUSTER;
  int index = block_index() / CLUSTER;
  Piece place(p, index);
  const u64 policy = cache_policy(p.m <= TOKENS);
  const auto load_weights = [&](int k_slice, int step, int slot) {
    barrier_expect(shared.full(slot), W_BYTES + (NORM_ROWS ? 0 : 2 * slab_bytes(p)));
    UNROLL for (int i = 0; i < GROUPS; i++)
      copy_bulk(shared.weights(slot) + i * UNIT_BYTES, place.unit_address(p, i, first[k_slice] + step), UNIT_BYTES,
                shared.full(slot), policy);
  };
  const auto load_x = [&](int k_slice, int step, int slot) {
    if (!NORM_ROWS) copy_box(shared.x(slot), p.x_map, place.token, 2 * (first[k_slice] + step), shared.full(slot));
  };
  const auto prefetch = [&](int k_slice, int step) {
    if (step < length[k_slice])
      UNROLL for (int i = 0; i < GROUPS; i++)
        prefetch_bulk(place.unit_address(p, i, first[k_slice] + step), UNIT_BYTES, policy);
  };

  // The prologue. Weights never change, so memory can work on them while the launch before this one ends.
  if (!NORM_ROWS) prefetch_map(p.x_map);
  ROLLED for (int step = 0; step < p.schedule.early_stages; step++)
    UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) load_weights(k_slice, step, step * K_SLICES + k_slice);
  ROLLED for (int step = 0; step < p.schedule.prefetch_units; step++)
    UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) prefetch(k_slice, p.schedule.early_stages + step);
  wait_for_previous_launch();
  ROLLED for (int step = 0; step < p.schedule.early_stages; step++)
    UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) load_x(k_slice, step, step * K_SLICES + k_slice);

  Ring at = {(p.schedule.early_stages - 1) * K_SLICES, 1};
  for (int step = p.schedule.early_stages;; step = 0) {
    // The next launch should start its loads as ours run out. Any sooner, and memory idles between the two.
    const int admit_at = index + stride < places ? longest : most(step, longest - p.schedule.admit_steps);
    ROLLED for (; step < longest; step++) {
      if (step == admit_at) admit_next_launch();
      at.advance();
      UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) {
        if (step >= length[k_slice]) continue;
        barrier_wait(shared.empty(at.slot + k_slice), at.parity);
        load_weights(k_slice, step, at.slot + k_slice);
        load_x(k_slice, step, at.slot + k_slice);
        if (p.schedule.prefetch_units) prefetch(k_slice, step + p.schedule.prefetch_units);
      }
    }
    index += stride;
    if (SHARES > 1 || index >= places) break;
    place = Piece(p, index);
  }
  admit_next_launch();
  prefetch_next(p.next, policy);
}

// The main loop. It adds a segment, which has at least one unit, to the accumulators `sums`.
DEVICE void multiply(float (&sums)[SUMS], const Product& p, const Shared& shared, Ring& at, int group, int tile,
                     int segment) {
  const int thread = thread_index() % 128u, end = border(p, segment + 1);
  int count = end - border(p, segment);
  const auto release = [&](int slot) {
    if (thread % 32u < ARRIVALS) barrier_arrive(shared.empty(slot));
  };
  // Leaves only its last STEPS running, and calls `passed` once all earlier slabs are done.
  const auto run = [&](Slab<u32>& slab, u32 x, auto passed) {
    UNROLL for (int first = 0; first < 4; first += STEPS) {
      u32 a[4 * STEPS];
      UNROLL for (int i = 0; i < 4 * STEPS; i++)
        slab.reach(4 * first + i), a[i] = slab.operands<OPERAND, FORM>(4 * first + i, p.unit);
      mma_fence();
      UNROLL for (int i = 0; i < STEPS; i++) warpgroup_mma<OPERAND>(sums, a + 4 * i, x + 2 * (first + i));
      mma_commit();
      mma_wait<1>();
      if (first == 0) passed();
    }
  };
  // Narrow codes are read one slab ahead, which hides the barrier and the shared memory's latency.
  constexpr bool AHEAD = BITS <= 8;
  Slab<u32> even, odd;
  const auto start_unit = [&] {
    barrier_wait(shared.full(at.slot), at.parity);
    even.load(shared.weights(at.slot) + group * UNIT_BYTES, tile, 0, thread);
  };
  int held = -1;  // the slot that running products still read
  pin(sums);
  start_unit();
  ROLLED for (; count > 0; count--) {
    const u32 slabs = NORM_ROWS ? shared.normed().slab(p, 2 * (end - count)) : shared.x(at.slot);
    const u32 x = slabs / 16 & 0x3FFF, unit = shared.weights(at.slot) + group * UNIT_BYTES;
    if (AHEAD) odd.load(unit, tile, 1, thread);
    run(even, x, [&] {
      if (held >= 0) release(held);
    });
    if (!AHEAD) odd.load(unit, tile, 1, thread);
    held = at.slot, at.advance();
    if (AHEAD && count > 1) start_unit();
    run(odd, x + slab_bytes(p) / 16, [] {});
    if (!AHEAD && count > 1) start_unit();
  }
  mma_wait<0>();
  pin(sums);
  release(held);
}

// Chunks are dealt to the cluster's blocks, and then to their K slices.
DEVICE constexpr int owner_of(int chunk) { return chunk % CLUSTER * K_SLICES + chunk / CLUSTER % K_SLICES; }

// The reduction of split-K. It sends each chunk to its owner, through DSMEM if that is another block.
// An owner adds up all segments of its chunks, in order, and stores them.
template <class Store>
DEVICE void merge(float (&sums)[SUMS], const Shared& shared, int group, int segment, Store store) {
  const u32 thread = thread_index() % 128u;
  const auto parcel = [&](int chunk, int sender) {
    return shared.parcel(group, chunk, sender - (sender > owner_of(chunk))) + thread * 16;
  };
  const auto barrier = [&](int owner) { return shared.delivered(owner % K_SLICES * GROUPS + group, thread / 32); };
  if (CLUSTER > 1) cluster_wait();  // the other blocks have their barriers
  UNROLL for (int owner = 0; owner < SHARES; owner++) {
    if (owner == segment) continue;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      if (owner_of(chunk) != owner) continue;
      if (CLUSTER > 1)
        send_four(owner / K_SLICES, parcel(chunk, segment), sums + 4 * chunk, barrier(owner));
      else
        store_shared_four(parcel(chunk, segment), sums + 4 * chunk);
    }
  }
  if (CLUSTER == 1) sync_some(1, WORKERS * 128);
  UNROLL for (int owner = 0; owner < SHARES; owner++) {
    int owned = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) owned += owner_of(chunk) == owner;
    if (owner != segment || owned == 0) continue;
    if (CLUSTER > 1) {
      if (thread % 32 == 0) barrier_expect(barrier(owner), owned * (SHARES - 1) * PARCEL_BYTES / 4);
      barrier_wait(barrier(owner), 0);
    }
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      if (owner_of(chunk) != owner) continue;
      float total[4] = {};
      UNROLL for (int sender = 0; sender < SHARES; sender++) {
        if (sender != owner)
          add_from_shared(total, parcel(chunk, sender));
        else
          UNROLL for (int i = 0; i < 4; i++) total[i] += sums[4 * chunk + i];
      }
      UNROLL for (int i = 0; i < 4; i++) sums[4 * chunk + i] = total[i];
    }
    return store([=](int chunk) { return owner_of(chunk) == owner; });
  }
}

DEVICE void work(const Product& p, const Shared& shared, int worker) {
  const int thread = thread_index() % 128u, group = worker % GROUPS, k_slice = worker / GROUPS;
  const int segment = first_segment(k_slice), first_chunk = block_index() % CLUSTER + k_slice * CLUSTER;
  Ring at = {k_slice, 0};
  Tail tail = {shared.tile(k_slice), k_slice, first_chunk, group * 128 + thread};
  // The block's own columns of x.
  const int first = border(p, first_segment(0)) * UNIT_K, end = least(border(p, first_segment(K_SLICES)) * UNIT_K, p.k);
  const auto store = [&](const Piece& place, const Columns& columns, const float(&sums)[SUMS], auto owns) {
    if constexpr (HAS_TILE)
      tail.put(columns, sums, owns);
    else
      columns.store(p, place, thread, sums, owns);
  };
  if constexpr (NORM_ROWS > 0) prefetch_norm_weight(p);
  if constexpr (SHARES > 1) {
    const Piece place(p, block_index() / CLUSTER);
    wait_for_previous_launch();
    if constexpr (NORM_ROWS > 0) shared.normed().start<WORKERS * 128>(p, first, end);
    if constexpr (HAS_TILE) tail.start(p, place);
    if constexpr (NORM_ROWS > 0) wait_for_copies<HAS_TILE>(), normalize<WORKERS>(p, shared.normed(), worker, first, end);
    const Columns columns(p, place, group, thread);
    float sums[SUMS] = {};
    multiply(sums, p, shared, at, group, place.tile_of(p, group), segment);
    merge(sums, shared, group, segment, [&](auto owns) { store(place, columns, sums, owns); });
    if constexpr (HAS_TILE) tail.finish(p, place);
  } else {
    if constexpr (NORM_ROWS > 0) {
      wait_for_previous_launch();
      shared.normed().start<WORKERS * 128>(p, first, end);
      wait_for_copies<0>(), normalize<WORKERS>(p, shared.normed(), worker, first, end);
    }
    ROLLED for (int index = block_index(); index < Piece::count(p); index += block_count()) {
      const Piece place(p, index);
      wait_for_previous_launch();
      const Columns columns(p, place, group, thread);
      if constexpr (HAS_TILE) tail.start(p, place);
      float totals[SUMS] = {};
      if constexpr (SEGMENTS == 1) {
        multiply(totals, p, shared, at, group, place.tile_of(p, group), 0);
      } else {
        ROLLED for (int walked = 0; walked < SEGMENTS; walked++) {
          float sums[SUMS] = {};
          multiply(sums, p, shared, at, group, place.tile_of(p, group), walked);
          UNROLL for (int i = 0; i < SUMS; i++) totals[i] += sums[i];
        }
      }
      store(place, columns, totals, [](int) { return true; });
      if constexpr (HAS_TILE) tail.finish(p, place);
    }
  }
}

KERNEL(matmul, Product, CLAIMED ? 32 * CLAIMING_WARPS : THREADS, CLAIMED ? 1 : BLOCKS) {
  if (is_spare<GROUPS>(p, block_index() / CLUSTER)) return;
  const Shared shared = {};
  const int warp = uniform(thread_index() / 32u), worker = warp / 4u;
  // Addresses must be uniform here: a warp whose lanes set up a barrier each takes 35 ns a lane.
  if (warp == 0 && elect_one()) {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) barrier_init(shared.full(slot), 1);
  } else if (warp == 1 && elect_one()) {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) barrier_init(shared.empty(slot), GROUPS * 4 * ARRIVALS);
  } else if (CLUSTER > 1 && warp == 2 && elect_one()) {
    UNROLL for (int i = 0; i < 4 * WORKERS; i++) barrier_init(shared.delivered(0, i), 1);
  }
  publish_barriers();
  sync_block();
  if (CLUSTER > 1) cluster_arrive();

  if (worker == WORKERS) {
    if constexpr (BORROWED > 0) lend_registers<KEPT>();
    if (warp % 4u == 0 && elect_one()) load(p, shared);
  } else {
    if constexpr (BORROWED > 0) borrow_registers<BORROWED>();
    // This lends none. But a kernel that sets its registers starts with all that its launch bounds allow.
    if constexpr (CLAIMED > 0) lend_registers<CLAIMED>();
    work(p, shared, worker);
  }
}

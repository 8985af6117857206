
// y = x * W' for a few rows and narrow codes. Decoding those takes longer than reading them, so what counts is that every multiprocessor
// has an equal share. A block takes a *band* of fragments, which are 16 rows of weights each, and has a K slice for each of its segments.
// A slice has a producer warp, which fills its ring with cp.async, and consumer warps, which decode and multiply with mma.sync. Each
// stage has two mbarriers, which say that it is full and that it is empty. It gives the bits of warpgroups.cu.
//
// Settings:
//   CLUSTER  blocks that share a band, and take its segments in order: 1 or 2
//   WARPS    consumers in a K slice, side by side along N
//   DEPTH    fragments of a consumer, which reads x once for all of them
//   X_ROWS   rows of x that a stage has room for
//   STAGES   in each K slice's ring
//   EARLY_STAGES    those whose weights are loaded before the wait for the previous launch
//   BARRIER_BYTES   the shared memory of all barriers
//   ROOM     threads that the registers must leave room for, beside the block's own

constexpr int K_SLICES = SEGMENTS / CLUSTER, BAND = WARPS * DEPTH, CONSUMERS = K_SLICES * WARPS, THREADS = 32 * (CONSUMERS + K_SLICES);
// A stage has a unit of x in two slabs, and then one of each fragment. A slab's rows are 128 bytes, and swizzled as in warps/ring.cuh.
constexpr int FRAGMENT_BYTES = UNIT_BYTES / 4, SLAB_BYTES = X_ROWS * 128, X_BYTES = 2 * SLAB_BYTES;
constexpr int WEIGHT_COPIES = divide_up(BAND * FRAGMENT_BYTES, 512), STAGE_BYTES = X_BYTES + WEIGHT_COPIES * 512;
// racecheck cannot follow one thread arriving for its warp.
constexpr int ARRIVALS = RACECHECK ? 32 : 1;

// Shared memory has the barriers, then an inbox for the sums of the cluster's first block, and then the rings.
constexpr int SUMS_BYTES = BAND * SUMS * 128, RINGS = BARRIER_BYTES + (CLUSTER - 1) * SUMS_BYTES;

DEVICE u32 delivered() { return shared_base() + 16 * K_SLICES * STAGES; }
DEVICE int rank() { return block_index() % u32(CLUSTER); }
DEVICE int first_fragment() { return block_index() / u32(CLUSTER) * BAND; }
DEVICE int first_unit(const Product& p, int k_slice) { return border(p, rank() * K_SLICES + k_slice); }

using Sums = float[DEPTH][SUMS];

// A position in one K slice's ring, with the parity that its barriers wait on.
struct Ring {
  u32 full, stage, parity, left = STAGES;

  DEVICE Ring(int k_slice, u32 parity)
      : full(shared_base() + k_slice * STAGES * 16),
        stage(shared_base() + RINGS + k_slice * STAGES * STAGE_BYTES),
        parity(parity) {}

  DEVICE u32 empty() const { return full + 8; }
  DEVICE void advance() {
    full += 16, stage += STAGE_BYTES;
    if (--left == 0) full -= STAGES * 16, stage -= STAGES * STAGE_BYTES, parity ^= 1, left = STAGES;
  }
};

// Where a byte of one of its four fragments lies in a unit. The fragment has a quarter of each plane of codes or of records.
DEVICE u32 offset_in_unit(u32 offset, u32 fragment) {
  constexpr u32 PLANE = 128, SLAB = BITS * PLANE, RECORDS = most(8 * RECORD_BYTES, 1);
  const int word = offset % SLAB / PLANE;
  u32 size = (word < BITS / 4 * 4 ? 4 : word < BITS / 2 * 2 ? 2 : 1) * PLANE, in_plane = offset % SLAB & (size - 1);
  if (offset >= 2 * SLAB) size = RECORDS, in_plane = (offset - 2 * SLAB) % RECORDS;
  return (offset - in_plane) * 4 + fragment * size + in_plane;
}

// Fetches this producer's share of the next product's weights into the L2: the first units of every stream.
DEVICE void prefetch_next(const Streams& next, int k_slice, u64 policy) {
  if (next.each == 0) return;
  const int depth = least(next.each * block_count() / next.count, next.depth);
  ROLLED for (int stream = k_slice * block_count() + block_index(); stream < next.count; stream += K_SLICES * block_count()) {
    const int segment = stream & ((1 << next.segment_bits) - 1), first = segment * next.units >> next.segment_bits;
    const u64 start = next.address + (stream >> next.segment_bits) * next.tile_bytes + u64(first) * next.unit_bytes;
    ROLLED for (int unit = 0; unit < depth; unit++) prefetch_bulk(start + u64(unit) * next.unit_bytes, next.unit_bytes, policy);
  }
}

DEVICE void produce(const Product& p, int k_slice) {
  const u32 lane = thread_index() % 32u, last = 4 * p.tiles - 1, start = least(first_fragment(), last);
  const int first = first_unit(p, k_slice), units = first_unit(p, k_slice + 1) - first, early = least(units, EARLY_STAGES);
  // From the band's first tile. Past the last fragment this repeats it; those sums are not stored.
  u32 offsets[WEIGHT_COPIES];
  UNROLL for (int i = 0; i < WEIGHT_COPIES; i++) {
    const u32 at = 512 * i + 16 * lane, fragment = least(start + least(at / FRAGMENT_BYTES, BAND - 1), last);
    offsets[i] = (fragment / 4 - start / 4) * p.units * UNIT_BYTES + offset_in_unit(at % FRAGMENT_BYTES, fragment % 4);
  }
  const u64 policy = cache_policy(true);
  u64 weights = p.weights + unit_offset(start / 4, p.units, first);
  const auto load_weights = [&](const Ring& at) {
    // The count of rows is positive. `copy_async` says why the compiler must not know that.
    const u32 to = (at.stage + 16 * lane) ^ p.m >> 31;
    UNROLL for (int i = 0; i < WEIGHT_COPIES; i++)
      copy_async(to + X_BYTES + 512 * i, weights + offsets[i], 512 * i + 16 * lane < BAND * FRAGMENT_BYTES, policy);
    weights += UNIT_BYTES;
  };
  // Half a warp takes a row. Rows that x lacks are left as they are: they go only into sums that are not stored.
  const u32 row = lane / 16, slab = lane / 8 % 2;
  int column = first * UNIT_K + lane % 16 * 8;
  const auto load_x = [&](const Ring& at) {
    const u64 x = p.x + 2 * (row * p.x_stride + column);
    UNROLL for (int i = 0; i < X_ROWS; i += 2) {
      const u32 to = at.stage + slab * SLAB_BYTES + (row + i) * 128 + (lane ^ (row + i)) % 8 * 16;
      copy_async_if(int(row) + i < p.m, to, x + 2 * i * p.x_stride, column < p.k);
    }
    arrive_after_copies(at.full), column += UNIT_K;
  };

  // The prologue. Weights never change, so memory can work on them while the launches before this one end.
  Ring at(k_slice, 1), ahead = at;
  ROLLED for (int unit = 0; unit < early; unit++) load_weights(ahead), ahead.advance();
  wait_for_previous_launch();
  admit_next_launch();
  ROLLED for (int unit = 0; unit < units; unit++, at.advance()) {
    if (unit >= early) barrier_wait(at.empty(), at.parity), load_weights(at);
    load_x(at);
  }
  if (elect_one()) prefetch_next(p.next, k_slice, policy);
  finish_copies();
}

// Adds one segment to `sums`.
DEVICE void multiply(Sums& sums, const Product& p, int k_slice, int warp) {
  const u32 lane = thread_index() % 32u, row = lane % least(X_ROWS, 8), own = X_BYTES + warp * DEPTH * FRAGMENT_BYTES;
  const u32 x_from[2] = {afresh(row * 128 + (lane / 8 ^ row) * 16), afresh(row * 128 + ((4 + lane / 8) ^ row) * 16)};
  Ring at(k_slice, 0);
  ROLLED for (int units = first_unit(p, k_slice + 1) - first_unit(p, k_slice); units > 0; units--, at.advance()) {
    barrier_wait(at.full, at.parity);
    Slab<u32> slabs[2][DEPTH];
    UNROLL for (int slab = 0; slab < 2; slab++) UNROLL for (int i = 0; i < DEPTH; i++) {
      slabs[slab][i].template load<4>(at.stage + own + i * FRAGMENT_BYTES, 0, slab, lane);
      // Where both slabs have one record, the compiler then works out its scales once.
      if (SPAN >= UNIT_K && SCALE != NESTED)
        UNROLL for (int j = 0; j < SIDES * HELD_WORDS; j++) slabs[slab][i].records[0][j] = slabs[0][i].records[0][j];
    }
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      u32 x[CHUNKS][4];
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        load_matrices(x[chunk], at.stage + x_from[quarter % 2] + (quarter / 2 * SLAB_BYTES + chunk * 8 * 128));
      UNROLL for (int step = 0; step < 2; step++) UNROLL for (int i = 0; i < DEPTH; i++) {
        u32 a[4];
        UNROLL for (int j = 0; j < 4; j++)
          a[j] = slabs[quarter / 2][i].template operands<OPERAND, FORM>(quarter % 2 * 8 + 4 * step + j, p.unit);
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) warp_mma<OPERAND>(sums[i] + 4 * chunk, a, x[chunk] + 2 * step);
      }
    }
    if (lane < ARRIVALS) barrier_arrive(at.empty());
  }
}

// The reduction of split-K, through the idle rings. A warp's fragments are dealt to the K slices, and each adds the block's segments of
// its own in order. A cluster's first block sends those totals to the second, which starts from them.
DEVICE void merge(const Sums& sums, const Product& p, int k_slice, int warp) {
  static_assert(K_SLICES == 1 || SUMS_BYTES <= STAGES * STAGE_BYTES, "a ring holds its K slice's sums");
  const u32 lane = thread_index() % 32u, inbox = shared_base() + BARRIER_BYTES;
  const auto entry = [&](int fragment, int chunk) { return (((warp * DEPTH + fragment) * CHUNKS + chunk) * 32 + lane) * 16; };
  if constexpr (K_SLICES > 1) {
    sync_some(2 + k_slice, 32 * WARPS);
    UNROLL for (int i = 0; i < DEPTH * CHUNKS; i++)
      store_shared_four(Ring(k_slice, 0).stage + entry(i / CHUNKS, i % CHUNKS), sums[i / CHUNKS] + i % CHUNKS * 4);
    sync_some(1, 32 * CONSUMERS);
  }
  const Place<1> place(p, 0, 0, 0, p.m);
  UNROLL for (int round = 0; round < DEPTH; round += K_SLICES) {
    const int own = round + k_slice, fragment = first_fragment() + warp * DEPTH + own, thread = fragment % 4 * 32 + lane;
    if (own >= DEPTH) return;
    const Columns columns(p, place, fragment / 4, thread);
    float totals[SUMS] = {};
    if (rank() > 0) {
      barrier_wait(delivered(), 0);
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) add_from_shared(totals + 4 * chunk, inbox + entry(own, chunk));
    }
    if constexpr (K_SLICES == 1) {
      UNROLL for (int i = 0; i < SUMS; i++) totals[i] += sums[round][i];
    } else {
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) UNROLL for (int sender = 0; sender < K_SLICES; sender++)
        add_from_shared(totals + 4 * chunk, Ring(sender, 0).stage + entry(own, chunk));
    }
    if (rank() == CLUSTER - 1)
      columns.store(p, place, thread, totals, [](int) { return true; });
    else
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) send_four(1, inbox + entry(own, chunk), totals + 4 * chunk, delivered());
  }
}

KERNEL(matmul, Product, least(THREADS + ROOM, 1024), 1) {
  const int warp = uniform(thread_index() / 32u);
  // Addresses must be uniform here, as in warpgroups.cu. Each warp sets up some stages.
  if (elect_one()) {
    ROLLED for (int slot = warp; slot < K_SLICES * STAGES; slot += THREADS / 32)
      barrier_init(shared_base() + 16 * slot, 32), barrier_init(shared_base() + 16 * slot + 8, WARPS * ARRIVALS);
    if (rank() > 0 && warp == 0) barrier_init(delivered(), 1), barrier_expect(delivered(), SUMS_BYTES);
  }
  if (CLUSTER > 1) publish_barriers();
  sync_block();
  if (CLUSTER > 1) cluster_arrive();
  if (warp >= CONSUMERS) return produce(p, warp - CONSUMERS);
  if (CLUSTER > 1) cluster_wait();  // the second block has its barrier
  Sums sums = {};
  wait_for_previous_launch();
  multiply(sums, p, warp / WARPS, warp % WARPS);
  merge(sums, p, warp / WARPS, warp % WARPS);
}

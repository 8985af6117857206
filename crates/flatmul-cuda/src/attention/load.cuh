
// Brings rows of a KV cache of any layout into shared memory. A warp's instructions are what limits the rate, so rows
// that follow each other in memory have a short path of their own.

// In place of a row's address: fill it with zeros.
constexpr u64 ZEROS = 0;

// A warp takes its rows in chunks that fit the usual page.
constexpr int CHUNK = least(WARP_KEYS, 16), CHUNKS = WARP_KEYS / CHUNK;

// Whether copies have an L2 policy. The loaders of a walk that has borrowed their registers have none to spare for it.
constexpr bool HINTS = !WALK || BORROWED == 0;

DEVICE u64 address_from_lane(u64 address, int lane) {
  return u64(from_lane(u32(address >> 32), lane % 32)) << 32 | from_lane(u32(address), lane % 32);
}

// A warp's copy into the rows from `first_row` on. Of each row `bytes` bytes exist, and the rest becomes zeros.
template <int COUNT, int BYTES>
struct Copy {
  // One instruction copies ACROSS pieces of 16 bytes of each of DOWN rows.
  static constexpr u32 ACROSS = BYTES > 256 ? 32 : BYTES > 128 ? 16 : BYTES > 64 ? 8 : 4, DOWN = 32 / ACROSS;
  const Panels<COUNT, BYTES> to;
  const u32 first_row;
  const int bytes;
  const u32 lane = afresh(thread_index()) % 32u, down = lane / ACROSS;

  // Calls `work` for each pass across the rows, with the thread's byte of a row and its address in the first row.
  template <int SHARE, class Work>
  DEVICE void passes(Work work) const {
    ROLLED for (int start = 0; start < BYTES; start += ACROSS * 16) {
      const int byte = start + lane % ACROSS * 16;
      const bool inside = (BYTES % (ACROSS * 16) == 0 || byte < BYTES) && (DOWN <= SHARE || down < SHARE);
      work(byte, to.at(first_row + down, byte), inside);
    }
  }

  static DEVICE u32 below(u32 corner, u32 rows) { return (corner ^ rows % 8 * 16) + rows * 128; }

  // CHUNK aligned rows at even distances.
  DEVICE void in_line(const Attention& p, u64 address, u64 stride) const {
    passes<CHUNK>([&](int byte, u32 corner, bool inside) {
      u64 from = address + down * stride + byte;
      UNROLL for (u32 row = 0; row < CHUNK; row += DOWN, from += DOWN * stride) {
        if (inside && !HINTS) copy_async(below(corner, row), from, byte < bytes);
        if (inside && HINTS) copy_async(below(corner ^ p.zero, row), from, byte < bytes, cache_policy(p.read_once));
      }
    });
  }

  // SHARE rows, of which lane i gives the address of row i. Addresses are exchanged for BATCH
  // instructions at a time, and `ready` runs between that and the copies.
  template <int SHARE, u32 BATCH, int ELEMENT, class OnReady>
  DEVICE void scattered(bool aligned, u64 address, OnReady ready) const {
    if (!aligned) {
      ready();
      ROLLED for (int row = 0; row < SHARE; row++) {
        const u64 from = address_from_lane(address, row);
        ROLLED for (int byte = lane * ELEMENT; byte < BYTES; byte += 32 * ELEMENT)
            store_shared<ELEMENT>(to.at(first_row + row, byte),
                                  from != ZEROS && byte < bytes ? load_global<ELEMENT>(from + byte) : 0);
      }
      return;
    }
    passes<SHARE>([&](int byte, u32 corner, bool inside) {
      constexpr u32 AT_ONCE = least(divide_up(SHARE, DOWN), BATCH);
      ROLLED for (u32 row = 0; row < SHARE; row += AT_ONCE * DOWN) {
        u64 from[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) from[i] = address_from_lane(address, row + i * DOWN + down);
        ready();
        UNROLL for (u32 i = 0; i < AT_ONCE; i++)
          if (inside) copy_async(below(corner, row + i * DOWN), from[i] + byte, from[i] != ZEROS && byte < bytes);
      }
    });
  }
};

template <int COUNT, int BYTES>
DEVICE Copy<COUNT, BYTES> copy_to(Panels<COUNT, BYTES> to, u32 first_row, int bytes) {
  return {to, first_row, bytes};
}

// Arrives at a barrier once this thread's part of a `Copy` has landed.
DEVICE void publish_rows(const Attention& p, u32 barrier) {
  p.aligned ? arrive_after_copies(barrier) : barrier_arrive(barrier);
}

// Where a warp's rows of a block lie. If they are `in_line`, these are the places of the chunks. Otherwise the first is
// that of the lane's own row.
struct Places {
  Place at[CHUNKS];
  bool in_line;
};

// Decoding a batch is bound by memory, and the product before it is not. So a block that starts beside that product has
// its multiplying threads ask the L2 for its first keys and values, a row for each thread. This reads counts and pages
// that may not be settled. They are checked as ever, and stale ones only fetch the wrong lines.
DEVICE void prefetch_keys(const Attention& p, const Tile& tile) {
  const Sequence sequence(p.batch, tile.group / p.kv_heads);
  Deal deal(p, sequence, tile);
  ROLLED for (int step = 0; step < p.prefetched_steps && deal.goes_on(); step++, deal.advance()) {
    const int key = deal.key + worker_index();
    if (worker_index() >= BLOCK || key < deal.start || key >= deal.end) continue;
    const Place place = sequence.place(p.batch, key, sequence.page(p.batch, key));
    const auto prefetch = [&](const Heads& array, int width) {
      const u64 row = array.row(place.outer, tile.group % p.kv_heads, place.slot);
      ROLLED for (int byte = 0; byte < width * SIZE; byte += 128) prefetch_line(row + byte);
    };
    if (place.found) prefetch(p.k.elements, p.head_size), prefetch(p.v.elements, p.value_size);
  }
}

struct Loader {
  const Attention& p;
  const Shared& shared;
  const Sequence& sequence;
  Deal deal;
  const int head, first_column;
  const int first_row = uniform(thread_index() / 32) * WARP_KEYS;
  // A step's tiles also read the keys of each other's queries, so that their rows stay in line.
  const int end = WALK ? deal.end : sequence.keys;
  Ring ring = {0, 1};
  bool waited = false, bad_page = false;
  u32 next_page = own_page(deal);  // looked up a block ahead, so that no copy waits for the table

  DEVICE int first_key() const { return deal.key + first_row; }
  DEVICE static int in_warp() { return afresh(thread_index()) % WARP_KEYS; }

  // The page of the lane's own row.
  DEVICE u32 own_page(const Deal& block) const {
    const int key = block.key + first_row + in_warp();
    return block.goes_on() && key >= block.start && key < end ? sequence.page(p.batch, key) : 0;
  }

  // Once for each block. A row that no query sees is not read.
  DEVICE Places find() {
    const u32 page = next_page;
    u32 pages[CHUNKS] = {};
    if (p.batch.page_table) {
      UNROLL for (int i = 0; i < CHUNKS; i++) pages[i] = from_lane(page, i * CHUNK);
      Deal next = deal;
      next.advance(), next_page = own_page(next);
    }
    Places places;
    places.in_line = p.aligned && first_key() >= deal.start && first_key() + WARP_KEYS <= end;
    if (places.in_line) {
      bool whole = true;
      UNROLL for (int i = 0; i < CHUNKS; i++) places.at[i] = sequence.place(p.batch, first_key() + i * CHUNK, pages[i]);
      UNROLL for (int i = 0; i < CHUNKS; i++)
        whole &= places.at[i].found && places.at[i].slot + CHUNK <= p.batch.slots.value;
      places.in_line = !lanes_with(!whole);
      if (places.in_line) return places;
    }
    const int key = first_key() + in_warp();
    places.at[0] = {0, 0, false};
    if (key >= deal.start && key < end)
      places.at[0] = sequence.place(p.batch, key, page), bad_page |= !places.at[0].found;
    return places;
  }

  // The columns from `first` up to `width`.
  template <class Target>
  DEVICE void copy(Target to, const Heads& array, const Places& places, int first, int width) const {
    constexpr int WIDTH = BITS ? BITS : 8 * SIZE;
    const auto from = [&](Place place) { return array.row(place.outer, head, place.slot) + first * WIDTH / 8; };
    const auto rows = [&](int row) { return copy_to(to, row, (width - first) * WIDTH / 8); };
    if (places.in_line)
      UNROLL for (int i = 0; i < CHUNKS; i++)
        rows(first_row + i * CHUNK).in_line(p, from(places.at[i]), array.strides[2]);
    else
      rows(first_row).template scattered<WARP_KEYS, WALK ? 2 : 4, BITS ? 4 : SIZE>(
          p.aligned, places.at[0].found ? from(places.at[0]) : ZEROS, [] {});
  }

  // Loading a warp's keys in two passes, one on each side of the wait, costs 0.1 to 1.1 us more on an H200 than one
  // pass after it.
  DEVICE bool must_wait() const {
    return !waited && first_key() < end && least(first_key() + WARP_KEYS, end) > p.settled_keys;
  }
  DEVICE void wait() { p.wait(), waited = true; }

  DEVICE void copy_blocks() {
    ROLLED for (; deal.goes_on(); deal.advance(), ring.advance(p.stages)) {
      const Places places = find();
      barrier_wait(shared.empty(ring.stage, 0), ring.parity);
      if (must_wait()) wait();
      copy(shared.keys(ring.stage), p.k.elements, places, 0, p.head_size);
      publish_rows(p, shared.full(ring.stage, 0));
      barrier_wait(shared.empty(ring.stage, 1), ring.parity);
      copy(shared.values(ring.stage), p.v.elements, places, first_column, p.value_size);
      publish_rows(p, shared.full(ring.stage, 1));
    }
  }

  // Makes the keys (0) or the values (1) of the next stage.
  template <class Row, class Codes, class Floats>
  DEVICE void decode(int side, const Row& row, Codes from, Floats to) const {
    barrier_wait(shared.empty(ring.stage, side), ring.parity);
    row.decode(from, to, first_row + in_warp());
    barrier_arrive(shared.full(ring.stage, side));
  }

  // A warp requests its rows' codes, scales and biases DEPTH blocks before it decodes them. Warps that only copy, beside
  // others that only decode, are no faster on an H200.
  template <int DEPTH>
  DEVICE void decode_blocks() {
    decltype(row_decoder<HEAD, TYPE>()) k[DEPTH];
    decltype(row_decoder<VALUE, VALUE_TYPE>()) v[DEPTH];
    // The turn of a stage decodes what it holds, and requests more. The first turns only request.
    for (int turn = 0, requested = 0; turn < DEPTH + requested;) {
      UNROLL for (int stage = 0; stage < DEPTH; stage++, turn++) {
        if (turn >= DEPTH && turn < DEPTH + requested) {
          wait_for_copies<DEPTH - 1>(), sync_warp();
          decode(0, k[stage], shared.key_codes(stage), shared.keys(ring.stage));
          decode(1, v[stage], shared.value_codes(stage), shared.values(ring.stage));
          sync_warp();
          ring.advance(p.stages);
        }
        if (deal.goes_on()) {
          if (must_wait()) wait();
          const Places places = find();
          copy(shared.key_codes(stage), p.k.elements, places, 0, HEAD);
          copy(shared.value_codes(stage), p.v.elements, places, first_column, p.value_size);
          Place own = places.in_line && in_warp() >= CHUNK ? places.at[CHUNKS - 1] : places.at[0];
          if (places.in_line) own.slot += in_warp() % CHUNK;
          k[stage].load(p.k, own, head, 0, HEAD);
          v[stage].load(p.v, own, head, first_column, p.value_size - first_column);
          deal.advance(), requested++;
        }
        commit_copies();
      }
    }
  }

  // Loads the block's keys, and loads them again for a second pass of hidden.cuh.
  template <int DEPTH>
  DEVICE void run(const Tile& tile) {
    const u32 dealt = deal.partitions;
    ROLLED for (Pass pass = FIRST;; pass = SECOND) {
      if constexpr (DEPTH == 0)
        copy_blocks();
      else
        decode_blocks<DEPTH>();
      if (pass == SECOND) break;
      const u32 any = lanes_with(bad_page);
      if (thread_index() % 32 == 0) store_shared<4>(shared.bad_pages() + thread_index() / 32 * 4, any);
      barrier_arrive(shared.loads_ended());
      if (!may_hide(p, sequence) || !await_verdict(shared, tile.workers(p))) break;
      deal.partitions = dealt, deal.take_partition(), next_page = own_page(deal);
    }
    finish_copies();
  }
};


// One block's share of the work, and its shared memory.
//
// Settings:
//   ROWS     the most rows in a tile
//   TEAM     the warps that share the same rows. Each scores a part of a block's keys, and sums a part of the columns
//   LOADERS  the threads that fill the stages
//   BLOCK    keys in a stage, and in one step of the online softmax
//   HEAD     the head size, padded to 16
//   VALUE    the columns of V that one block takes, padded to 16
//   ENGINE   what multiplies
//   WALK     whether a block walks every partition. Otherwise it takes some, and its cluster or fold.cu folds them
//   PERSISTENT    whether a block goes on to further packed tiles, if the grid is too small to have one for each
//   MASK     the kind of the mask's array
//   CAPPED   whether scores have a soft cap
//   BITS, GROUP   of a quantized cache, or 0. An FP8 cache has 8 bits and no groups
//   VALUE_TYPE    of the values in a stage, and of their weights
//   RAW_STAGES    blocks of codes that wait to be decoded
//   HEADER_BYTES  shared memory for the barriers of MOST_STAGES stages, and a few words

constexpr int SIZE = size_of(TYPE), WORKERS = TEAM > 1 ? 32 * TEAM : ROWS * 2, THREADS = LOADERS + WORKERS;
constexpr int PATCHES = VALUE / 16;
// Each loading warp has this many of a block's keys.
constexpr int WARP_KEYS = BLOCK / (LOADERS / 32);
// A multiplying thread's share. A fragment has room for two rows, of which a tile of 8 rows uses only the first.
constexpr int SCORES = BLOCK / 2, SUMS = VALUE / TEAM / 2, OWN_ROWS = ROWS > 8 ? 2 : 1, OWN_PATCHES = PATCHES / TEAM;

// The block's named barriers. Each warpgroup has its own for its turn.
constexpr int VERDICT_BARRIER = 1, SCREENING_BARRIER = 2, TEAM_BARRIER = 3, TILE_BARRIER = 4, TURN_BARRIER = 5;

// Among the multiplying threads.
DEVICE u32 worker_index() { return afresh(thread_index()) - LOADERS; }
// The first of a multiplying thread's rows of the tile. The other is 8 further on.
DEVICE int own_row() {
  const u32 worker = worker_index();
  return worker / (32 * TEAM) * 16 + worker % 32 / 4;
}
// The first of its warp's columns of the tile.
DEVICE int warp_column() { return worker_index() / 32 % TEAM * (VALUE / TEAM); }

// COUNT rows of BYTES bytes in shared memory, as wgmma wants them: in panels 128 bytes wide, in which a row's pieces
// of 16 bytes are swizzled so that eight neighbouring rows lie in different banks.
template <int COUNT, int BYTES>
struct Panels {
  static constexpr int PANEL_BYTES = COUNT * 128, EXTENT = divide_up(BYTES, 128) * PANEL_BYTES;
  u32 start;

  DEVICE u32 at(u32 row, u32 byte) const {
    return start + byte / 128 * PANEL_BYTES + row * 128 + (byte % 128 ^ row % 8 * 16);
  }
};

using Queries = Panels<ROWS, HEAD * SIZE>;
using Keys = Panels<BLOCK, HEAD * SIZE>;
using Values = Panels<BLOCK, VALUE * SIZE>;
using KeyCodes = Panels<BLOCK, HEAD * BITS / 8>;
using ValueCodes = Panels<BLOCK, VALUE * BITS / 8>;

// Without tensor cores, a warp passes its softmax's weights through a table. A team's table has its scores.
constexpr int WEIGHT_PITCH = BLOCK * 4 + 16;

// shape.rs counts this.
struct Shared {
  static constexpr int TABLE_BYTES = ENGINE == SCALARS ? ROWS * WEIGHT_PITCH : TEAM > 1 ? ROWS * BLOCK * 4 : 0;
  static constexpr int FIXED_BYTES = divide_up(Queries::EXTENT + HEADER_BYTES + 8 * WORKERS + TABLE_BYTES, 1024) * 1024;
  const int stages;
  const u32 base = shared_base();

  DEVICE Queries queries() const { return {base}; }
  // Barriers, for a stage's keys (0) or values (1).
  DEVICE u32 full(int stage, int side) const { return base + Queries::EXTENT + stage * 32 + side * 8; }
  DEVICE u32 empty(int stage, int side) const { return full(stage, side) + 16; }
  DEVICE u32 queries_arrived() const { return full(MOST_STAGES, 0); }
  DEVICE u32 loads_ended() const { return full(MOST_STAGES, 1); }
  DEVICE u32 seats_arrived() const { return empty(MOST_STAGES, 0); }
  DEVICE u32 sequence_index() const { return empty(MOST_STAGES, 1); }
  // A word for each loading warp: whether it met a page outside the pool.
  DEVICE u32 bad_pages() const { return full(MOST_STAGES + 1, 0); }
  DEVICE u32 sequence() const { return bad_pages() + 32; }
  // A word for each multiplying warp: whether its sums are finite.
  DEVICE u32 clean(int warp) const { return sequence() + 16 + 4 * warp; }
  // Four words, for a packed tile.
  DEVICE u32 tile() const { return clean(8); }
  // In a persistent block: its present post, and whether it has another.
  DEVICE u32 post() const { return tile() + 16; }
  DEVICE u32 goes_on() const { return post() + 4; }
  // Two words for a multiplying thread's row `r`, which each warp has for itself: the range of keys that it sees.
  DEVICE u32 range(int r) const { return full(0, 0) + HEADER_BYTES + worker_index() / 4 * 16 + 8 * r; }
  // The same in a walk: the largest score and the denominator of the partitions so far.
  DEVICE u32 totals(int r) const { return range(r) + 4 * WORKERS; }
  DEVICE u32 table(int warp) const { return full(0, 0) + HEADER_BYTES + 8 * WORKERS + warp / TEAM * 16 * WEIGHT_PITCH; }
  DEVICE KeyCodes key_codes(int stage) const {
    return {base + FIXED_BYTES + stage * (KeyCodes::EXTENT + ValueCodes::EXTENT)};
  }
  DEVICE ValueCodes value_codes(int stage) const { return {key_codes(stage).start + KeyCodes::EXTENT}; }
  DEVICE Keys keys(int stage) const { return {key_codes(RAW_STAGES).start + stage * (Keys::EXTENT + Values::EXTENT)}; }
  DEVICE Values values(int stage) const { return {keys(stage).start + Keys::EXTENT}; }
  // What a cluster sends to this block: for each warp and seat the weights of all 16 rows, and then its own patches.
  DEVICE u32 sent_weights(int index) const { return keys(stages).start + index * 128; }
};

// A position in the ring of stages, with the parity that its barriers wait on.
struct Ring {
  int stage;
  u32 parity;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// One block's worth of packed work. Its number is the block's, and a persistent block goes on in steps of the grid. A
// tile's number is the highest digit, so that idle blocks start last.
struct Post {
  int seat = 0, first_column, kv_head, tile;

  DEVICE Post(const Attention& p, u32 rest) {
    const auto take = [&](const Divisor& count) {
      const u32 digit = rest % count;
      return rest = rest / count, digit;
    };
    if (!WALK) seat = take(p.takers);
    first_column = take(p.slices) * VALUE, kv_head = take(p.kv_heads), tile = rest;
  }
};

// Blocks that read the same keys are neighbours, unless a cluster needs its seats to be. A walk takes the last rows
// of all heads first, as they see the most keys.
struct Tile {
  int first_column, first_row, rows, group;
  int seat = 0;  // the first that it takes
  int first_band = 0;  // of a packed tile, in the scratch

  DEVICE explicit Tile(const Attention& p) {
    if constexpr (PACKED) {
      const Shared shared = {p.stages};
      u32 words[4], number = afresh(block_index());
      if constexpr (PERSISTENT) load_shared<1>(&number, shared.post()), number = uniform(number);
      const Post post(p, number);
      load_shared<4>(words, shared.tile());
      seat = post.seat, first_column = post.first_column;
      group = uniform(words[0]), first_row = uniform(words[1]);
      rows = uniform(words[2]), first_band = uniform(words[3]);
      return;
    }
    // The other engines lack the registers to keep a tile from one pass to the next.
    u32 rest = ENGINE == WARPGROUPS ? block_index() : afresh(block_index());
    const auto take = [&](const Divisor& count) {
      const u32 digit = rest % count;
      return rest = rest / count, digit;
    };
    if (!WALK && p.merges) seat = take(p.takers);
    first_column = take(p.slices) * VALUE;
    if (WALK) group = take(p.groups);
    first_row = (p.tiles - 1 - (WALK ? rest : take(p.tiles))) * p.tile_rows;
    if (!WALK && !p.merges) seat = take(p.takers);
    if (!WALK) group = rest;
    rows = least(p.tile_rows, p.rows() - first_row);
  }

  // The band in the scratch that has one of its rows.
  DEVICE u64 band_of(const Attention& p, u32 row) const {
    return PACKED ? first_band + row / 8 : u64(group) * p.bands() + (first_row + row) / 8;
  }

  // The threads that multiply. A warpgroup works as a whole. A last tile with fewer would run ahead of the others,
  // which would then find its keys gone from the L2. Most packed tiles are the only one of their sequence.
  DEVICE int workers(const Attention& p) const {
    constexpr int STEP = ENGINE == WARPGROUPS ? 64 : 16;
    return TEAM > 1 ? WORKERS : divide_up(WALK || PACKED ? rows : p.tile_rows, STEP) * STEP * 2;
  }
};

// The keys that a query sees, apart from a mask's array and a tree.
DEVICE int first_seen(const Attention& p, const Sequence& sequence, int query) {
  return most(sequence.start(), sequence.key_of(query) - (p.window - 1));
}
DEVICE int end_of_seen(const Attention& p, const Sequence& sequence, int query) {
  return least(sequence.keys, sequence.key_of(query) + (p.causal ? 1 : p.window));
}

// The order in which a block meets the keys that its rows see, BLOCK at a time.
struct Deal {
  int start, end;
  int key;  // the first of the present block. Blocks lie by position, so it may be before `start`
  u32 partitions;  // a bit for each that is still to end
  u32 phase;  // makes a key into its position, as far as the deal cares

  DEVICE Deal(const Attention& p, const Sequence& sequence, const Tile& tile) {
    const int first = tile.first_row / p.ratio,
              last = least((tile.first_row + tile.rows - 1) / p.ratio, sequence.queries - 1);
    start = first_seen(p, sequence, MASK == TREE ? 0 : first), end = end_of_seen(p, sequence, last);
    phase = u32(sequence.first) % (PERIOD * RUN);
    const u32 first_run = (start + phase) / RUN;
    partitions = first <= last && start < end ? partitions_of(first_run, (end - 1 + phase) / RUN - first_run + 1) : 0;
    if (!WALK) {
      const u32 own = 1u << thread_index() % 32u;
      partitions &= lanes_with(count_bits(partitions & (own - 1)) % p.takers == tile.seat);
    }
    take_partition();
  }

  DEVICE void take_partition() {
    const u32 run = first_run_of(count_bits(~partitions & (partitions - 1)), (start + phase) / RUN);
    key = most(run * RUN, (start + phase) / BLOCK * BLOCK) - phase;
  }

  DEVICE bool goes_on() const { return partitions; }

  // Returns whether the partition has ended.
  DEVICE bool advance() {
    const u32 position = key + phase;
    key += BLOCK + ((position + BLOCK) % RUN ? 0 : (runs_to_next(position / RUN) - 1) * RUN);
    if (key < end) return false;
    partitions &= partitions - 1;
    take_partition();
    return true;
  }
};


// One block's share of the work, and its shared memory.
//
// Settings:
//   ROWS, STAGES
//   BLOCK    keys in a stage, and in one step of the online softmax
//   HEAD     the head size, padded to 16
//   VALUE    the columns of V that one block takes, padded to 16
//   ENGINE   what multiplies
//   WALK     whether a block walks every lane. Otherwise it takes one, and fold.cu follows
//   MASK     the kind of the mask's array
//   CAPPED   whether scores have a soft cap
//   BITS, GROUP   of a quantized cache, or 0
//   RAW_STAGES    blocks of codes that wait to be decoded

enum Engine { WARPGROUPS, WARPS, SCALARS };
enum MaskArray { NO_ARRAY, BOOLEAN, ADDITIVE, TREE };

constexpr int SIZE = size_of(TYPE), WORKERS = ROWS * 2, LOADERS = 128, THREADS = LOADERS + WORKERS;
constexpr int SCORES = BLOCK / 2, SUMS = VALUE / 2;

// COUNT rows of BYTES bytes in shared memory, as wgmma wants them: in panels 128 bytes wide, in which a row's pieces
// of 16 bytes are exchanged so that eight neighbouring rows lie in different banks.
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

// Without tensor cores, a warp passes its softmax's weights through a table.
constexpr int WEIGHT_PITCH = BLOCK * 4 + 16;

// shape.rs counts this.
struct Shared {
  const u32 base = shared_base();

  DEVICE Queries queries() const { return {base}; }
  DEVICE Keys keys(int stage) const { return {base + Queries::EXTENT + stage * (Keys::EXTENT + Values::EXTENT)}; }
  DEVICE Values values(int stage) const { return {keys(stage).start + Keys::EXTENT}; }
  DEVICE KeyCodes key_codes(int stage) const {
    return {keys(STAGES).start + stage * (KeyCodes::EXTENT + ValueCodes::EXTENT)};
  }
  DEVICE ValueCodes value_codes(int stage) const { return {key_codes(stage).start + KeyCodes::EXTENT}; }
  // Barriers, for a stage's keys (0) or values (1).
  DEVICE u32 full(int stage, int side) const { return key_codes(RAW_STAGES).start + stage * 32 + side * 8; }
  DEVICE u32 empty(int stage, int side) const { return full(stage, side) + 16; }
  DEVICE u32 queries_arrived() const { return full(STAGES, 0); }
  DEVICE u32 loads_ended() const { return full(STAGES, 1); }
  // A word for each loading warp: whether it met a page outside the pool.
  DEVICE u32 spoiled() const { return empty(STAGES, 0); }
  DEVICE u32 sequence() const { return spoiled() + 16; }
  // Two words for each row: the range of keys that it sees.
  DEVICE u32 range(int row) const { return full(0, 0) + 256 + 8 * row; }
  DEVICE u32 weights(int warp) const { return range(ROWS) + 16 * warp * WEIGHT_PITCH; }
};

// A position in the ring of stages, with the parity that its barriers wait on.
struct Ring {
  int stage;
  u32 parity;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Blocks go by slice of V, tile of rows, seat and KV head. A walk takes the last rows of all heads first, as they
// see the most keys.
struct Tile {
  int first_column, first_row, rows, seat, group;

  DEVICE explicit Tile(const Attention& p) {
    const u32 slices = p.width / VALUE, tiles = divide_up(p.rows(), ROWS), rest = block_index() / slices;
    const u32 groups = block_count() / slices / tiles;
    first_column = block_index() % slices * VALUE,
    first_row = (tiles - 1 - (WALK ? rest / groups : rest % tiles)) * ROWS;
    seat = WALK ? 0 : rest / tiles % p.seats, group = WALK ? rest % groups : rest / tiles / p.seats;
    rows = least(ROWS, p.rows() - first_row);
  }

  // The threads that multiply. A warpgroup works as a whole.
  DEVICE int workers() const {
    constexpr int STEP = ENGINE == WARPGROUPS ? 64 : 16;
    return divide_up(rows, STEP) * STEP * 2;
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
  int seat, seats;
  u32 phase;  // makes a key into its position, as far as the deal cares

  DEVICE Deal(const Attention& p, const Sequence& sequence, const Tile& tile) : seat(tile.seat) {
    const int first = tile.first_row / p.ratio,
              last = least((tile.first_row + tile.rows - 1) / p.ratio, sequence.queries - 1);
    start = first_seen(p, sequence, MASK == TREE ? 0 : first), end = end_of_seen(p, sequence, last);
    phase = u32(sequence.first) % (LANES * RUN);
    seats = first <= last && start < end ? least(LANES, (end - 1 + phase) / RUN - (start + phase) / RUN + 1) : 0;
    if (!WALK) seats = least(seats, seat + 1);
    take_seat();
  }

  // Where the runs go past the last lane and on to the first, the later runs have the earlier seats.
  DEVICE void take_seat() {
    const u32 first_run = (start + phase) / RUN, runs = (end - 1 + phase) / RUN - first_run + 1;
    const int wrapped = most(0, int(first_run % LANES) + least(LANES, runs) - LANES);
    const u32 run = first_run + (seat < wrapped ? LANES - first_run % LANES + seat : seat - wrapped);
    key = most(run * RUN, (start + phase) / BLOCK * BLOCK) - phase;
  }

  DEVICE bool goes_on() const { return seat < seats; }

  // Returns whether the lane has ended.
  DEVICE bool advance() {
    key += BLOCK + ((key + BLOCK + phase) % RUN ? 0 : (LANES - 1) * RUN);
    if (key < end) return false;
    seat++;
    if (WALK) take_seat();
    return true;
  }
};

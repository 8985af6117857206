
// Attention for a tile of rows that share a KV head. Each warp holds 16 rows in the matrix instruction's layout.
//
// Settings:
//   ROWS, STAGES
//   BLOCK    keys in a stage, and in one step of the online softmax
//   HEAD     the head size, padded to 16
//   VALUE    the columns of V that one block takes, padded to 16
//   TENSOR   whether the products use the tensor cores, or f32 multiply-adds
//   WALK     whether a block walks every lane. Otherwise it takes one, and fold.cu follows

constexpr int THREADS = most(ROWS * 2, 128), SIZE = size_of(TYPE);
constexpr int SCORES = BLOCK / 2, SUMS = VALUE / 2;
// The padding puts eight neighbouring rows in different banks.
constexpr int K_PITCH = HEAD * SIZE + 16, V_PITCH = VALUE * SIZE + 16, WEIGHT_PITCH = BLOCK * 4 + 16;
// Shared memory: the queries, the ring of keys and values, and, without tensor cores, the softmax's weights.
constexpr int STAGE_BYTES = BLOCK * (K_PITCH + V_PITCH), RING = ROWS * K_PITCH, WEIGHTS = RING + STAGES * STAGE_BYTES;

// The order in which one block meets the keys, BLOCK at a time; -1 ends it.
struct Deal {
  int keys;

  static DEVICE int lane_of(int key) { return key / RUN % LANES; }
  DEVICE int start(int lane) const { return lane < LANES && lane * RUN < keys ? lane * RUN : -1; }
  DEVICE int next(int key) const {
    const int after = (key + BLOCK) % RUN ? key + BLOCK : (key / RUN + LANES) * RUN;
    return after < keys ? after : WALK ? start(lane_of(key) + 1) : -1;
  }
};

// Fills COUNT rows of WIDTH elements from the first `rows` by `width` at `source(row)`, and the rest with zeros.
template <int COUNT, int WIDTH, class Source>
DEVICE void load_rows(const Attention& p, u32 to, int rows, int width, Source source) {
  constexpr int PITCH = WIDTH * SIZE + 16, PIECES = WIDTH * SIZE / 16;
  if (p.aligned) {
    for (int i = thread_index(); i < COUNT * PIECES; i += THREADS) {
      const int row = i / PIECES, offset = i % PIECES * 16;
      const bool present = row < rows && offset < width * SIZE;
      copy_async(to + row * PITCH + offset, source(present ? row : 0) + (present ? offset : 0), present);
    }
  } else {
    ROLLED for (int i = thread_index(); i < COUNT * WIDTH; i += THREADS) {
      const int row = i / WIDTH, column = i % WIDTH;
      const u32 bits = row < rows && column < width ? load_global<SIZE>(source(row) + column * SIZE) : 0;
      store_shared<SIZE>(to + row * PITCH + column * SIZE, bits);
    }
  }
}

// Element 4j + i of a fragment is in row (lane / 4 + 8 * (i / 2)) and column (8j + lane % 4 * 2 + i % 2).
template <Type T>
DEVICE void score(float (&scores)[SCORES], u32 q, u32 k, int lane) {
  if constexpr (TENSOR) {
    UNROLL for (int step = 0; step < HEAD / 16; step++) {
      u32 a[4], b[4];
      load_matrices(a, q + lane % 16 * K_PITCH + step * 32 + lane / 16 * 16);
      UNROLL for (int j = 0; j < BLOCK / 16; j++) {
        load_matrices(b, k + (16 * j + lane / 16 * 8 + lane % 8) * K_PITCH + step * 32 + lane / 8 % 2 * 16);
        warp_mma<T>(scores + 8 * j, a, b), warp_mma<T>(scores + 8 * j + 4, a, b + 2);
      }
    }
  } else {
    ROLLED for (int offset = 0; offset < HEAD * SIZE; offset += 2 * SIZE) {
      float queries[2][2], key[2];
      UNROLL for (int r = 0; r < 2; r++) load_two_shared<T>(queries[r], q + (lane / 4 + 8 * r) * K_PITCH + offset);
      UNROLL for (int j = 0; j < BLOCK / 4; j++) {
        load_two_shared<T>(key, k + (j / 2 * 8 + lane % 4 * 2 + j % 2) * K_PITCH + offset);
        UNROLL for (int r = 0; r < 2; r++) {
          float& sum = scores[j / 2 * 4 + 2 * r + j % 2];
          sum = fused(queries[r][1], key[1], fused(queries[r][0], key[0], sum));
        }
      }
    }
  }
}

// Adds the values, weighted, to the sums. `table` is the warp's own.
template <Type T>
DEVICE void accumulate(float (&sums)[SUMS], const float (&weights)[SCORES], u32 v, u32 table, int lane) {
  if constexpr (TENSOR) {
    UNROLL for (int step = 0; step < BLOCK / 16; step++) {
      u32 a[4], b[4];
      UNROLL for (int i = 0; i < 4; i++) a[i] = round_pair<T>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
      UNROLL for (int j = 0; j < VALUE / 16; j++) {
        load_matrices<true>(b, v + (16 * step + lane % 16) * V_PITCH + j * 32 + lane / 16 * 16);
        warp_mma<T>(sums + 8 * j, a, b), warp_mma<T>(sums + 8 * j + 4, a, b + 2);
      }
    }
  } else {
    const u32 rows = table + lane / 4 * WEIGHT_PITCH;
    UNROLL for (int i = 0; i < SCORES; i++)
      store_shared<4>(rows + i / 2 % 2 * 8 * WEIGHT_PITCH + (i / 4 * 8 + lane % 4 * 2 + i % 2) * 4, as_bits(weights[i]));
    sync_warp();
    ROLLED for (int key = 0; key < BLOCK; key++) {
      u32 weight[2];
      float value[2];
      UNROLL for (int r = 0; r < 2; r++) load_shared<1>(weight + r, rows + 8 * r * WEIGHT_PITCH + key * 4);
      UNROLL for (int j = 0; j < VALUE / 8; j++) {
        load_two_shared<T>(value, v + key * V_PITCH + (8 * j + lane % 4 * 2) * SIZE);
        UNROLL for (int i = 0; i < 4; i++) sums[4 * j + i] = fused(as_float(weight[i / 2]), value[i % 2], sums[4 * j + i]);
      }
    }
  }
}

// The softmax so far of one thread's two rows. Until `finish`, a denominator covers the thread's own columns.
struct State {
  float sums[SUMS] = {}, maximum[2] = {minus_infinity(), minus_infinity()}, denominator[2] = {};

  // Turns scores into weights, and rescales what came before.
  DEVICE void absorb(float (&scores)[SCORES]) {
    float raised[2] = {maximum[0], maximum[1]}, keep[2];
    UNROLL for (int i = 0; i < SCORES; i++) raised[i / 2 % 2] = larger(raised[i / 2 % 2], scores[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      UNROLL for (int other = 1; other <= 2; other++) raised[r] = larger(raised[r], exchange(raised[r], other));
      keep[r] = power_of_two(maximum[r] - finite_or_zero(raised[r]));
      maximum[r] = raised[r], denominator[r] *= keep[r];
    }
    UNROLL for (int i = 0; i < SCORES; i++) {
      scores[i] = power_of_two(scores[i] - finite_or_zero(maximum[i / 2 % 2]));
      denominator[i / 2 % 2] += scores[i];
    }
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] *= keep[i / 2 % 2];
  }

  DEVICE void finish() {
    UNROLL for (int i = 0; i < 4; i++) denominator[i / 2] += exchange(denominator[i / 2], 1 + i % 2);
  }

  DEVICE void join(const State& lane) {
    const Fold folds[2] = {Fold(maximum[0], lane.maximum[0]), Fold(maximum[1], lane.maximum[1])};
    UNROLL for (int r = 0; r < 2; r++)
      maximum[r] = folds[r].maximum, denominator[r] = folds[r](denominator[r], lane.denominator[r]);
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = folds[i / 2 % 2](sums[i], lane.sums[i]);
  }
};

KERNEL(attend, Attention, THREADS, 1) {
  // Blocks go by slice of V, tile of rows (the last first: it sees the most keys), lane and KV head.
  const int slices = divide_up(p.value_size, VALUE), tiles = divide_up(p.rows(), ROWS), lanes = WALK ? 1 : p.lanes;
  const int first_column = block_index() % slices * VALUE, first_row = (tiles - 1 - block_index() / slices % tiles) * ROWS;
  const int own_lane = block_index() / slices / tiles % lanes, group = block_index() / slices / tiles / lanes;
  const int rows = least(ROWS, p.rows() - first_row), warp = uniform(thread_index() / 32), lane = thread_index() % 32;
  const Deal deal = {p.keys_seen_by(first_row + rows - 1)};
  const u32 shared = shared_base();

  int to_load = deal.start(own_lane), loaded = 0;
  const auto load_stage = [&] {
    if (to_load >= 0) {
      const u32 stage = shared + RING + loaded % STAGES * STAGE_BYTES;
      const u64 k = p.k.row(group / p.kv_heads, group % p.kv_heads, to_load);
      const u64 v = p.v.row(group / p.kv_heads, group % p.kv_heads, to_load) + first_column * SIZE;
      load_rows<BLOCK, HEAD>(p, stage, deal.keys - to_load, p.head_size, [&](int key) { return k + key * p.k.stride * SIZE; });
      load_rows<BLOCK, VALUE>(p, stage + BLOCK * K_PITCH, deal.keys - to_load, p.value_size - first_column,
                              [&](int key) { return v + key * p.v.stride * SIZE; });
      to_load = deal.next(to_load);
    }
    commit_copies(), loaded++;
  };
  admit_next_launch();
  ROLLED while (loaded < STAGES - 1 && to_load >= 0 && to_load + BLOCK <= p.settled_keys) load_stage();
  wait_for_previous_launch();
  load_rows<ROWS, HEAD>(p, shared, rows, p.head_size, [&](int row) { return p.row_of(p.q, group, first_row + row); });
  commit_copies();
  ROLLED while (loaded < STAGES - 1) load_stage();
  wait_for_copies<0>();

  const int own_row = 16 * warp + lane / 4, seen_by_all = p.keys_seen_by(first_row);
  const int seen[2] = {p.keys_seen_by(first_row + own_row), p.keys_seen_by(first_row + own_row + 8)};
  State total, state;
  for (int key = deal.start(own_lane), used = 0; key >= 0; used++) {
    wait_for_copies<STAGES - 2>();
    sync_block();
    load_stage();
    const int next = deal.next(key);
    if (16 * warp < rows) {
      const u32 stage = shared + RING + used % STAGES * STAGE_BYTES;
      float scores[SCORES] = {};
      score<TYPE>(scores, shared + 16 * warp * K_PITCH, stage, lane);
      UNROLL for (int i = 0; i < SCORES; i++) scores[i] *= p.scale_log2;
      if (key + BLOCK > seen_by_all)
        UNROLL for (int i = 0; i < SCORES; i++)
          if (key + i / 4 * 8 + lane % 4 * 2 + i % 2 >= seen[i / 2 % 2]) scores[i] = minus_infinity();
      state.absorb(scores);
      accumulate<TYPE>(state.sums, scores, stage + BLOCK * K_PITCH, shared + WEIGHTS + 16 * warp * WEIGHT_PITCH, lane);
      if (next < 0 || Deal::lane_of(next) != Deal::lane_of(key)) {
        state.finish();
        if (WALK) total.join(state), state = State();
      }
    }
    key = next;
  }

  UNROLL for (int r = 0; r < 2; r++) {
    if (own_row + 8 * r >= rows) continue;
    const int row = first_row + own_row + 8 * r;
    const u64 slot = (u64(group) * p.rows() + row) * p.lanes + own_lane;
    const u64 out = WALK ? p.row_of(p.out, group, row) : p.lane_sums + slot * p.value_size * 4;
    if (!WALK && first_column == 0 && lane % 4 == 0)
      store_two<F32>(p.lane_weights + 8 * slot, state.maximum[r], state.denominator[r]);
    UNROLL for (int j = 0; j < VALUE / 4; j++) {
      const int column = first_column + j / 2 * 8 + lane % 4 * 2 + j % 2, i = j / 2 * 4 + 2 * r + j % 2;
      if (column >= p.value_size) continue;
      if (WALK)
        store_float(TYPE, out, column, normalize(total.sums[i], total.denominator[r]));
      else
        store_float(F32, out, column, state.sums[i]);
    }
  }
}

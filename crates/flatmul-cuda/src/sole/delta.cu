
// The gated delta rule. A block takes COLUMNS columns of one head of one sequence, and keeps their state in registers.
//
// Eight lanes share two columns, and each holds every eighth group of four rows. So a token costs a thread four operations for each
// element that it holds, and one round of three shuffles, since both sums are over the state before the token:
// `y = decay * Sᵀq + (k · q) * update`. The tokens of a chunk are prepared side by side in shared memory, and the next chunk's loads
// are in flight while this one runs.
//
// Settings: TYPE, KEY_SIZE, VALUE_SIZE, EPSILON, QUERY_SCALE, THREADS (128), COLUMNS (32) and CHUNK.

struct Delta { FIELDS_OF_Delta; };

constexpr int WARPS = THREADS / 32, PER_WARP = CHUNK / WARPS;
// The elements of a key that a lane prepares, which is also the groups of rows that it holds.
constexpr int GROUPS = KEY_SIZE / 32;

// A token in shared memory, in bytes. The numbers are its decay, the strength of its update, and k · q.
constexpr int KEY = 0, QUERY = 4 * KEY_SIZE, VALUES = 2 * QUERY, NUMBERS = VALUES + 4 * COLUMNS, TOKEN = NUMBERS + 16;

DEVICE float sum_of_lanes(float value, int lanes) {
  UNROLL for (int distance = 1; distance < lanes; distance *= 2) value += exchange(value, distance);
  return value;
}

template <int COUNT>
DEVICE void load_floats(float* values, u32 address) {
  u32 words[COUNT];
  load_shared<COUNT>(words, address);
  UNROLL for (int i = 0; i < COUNT; i++) values[i] = as_float(words[i]);
}

struct Strip {
  const Delta& p;
  const Run run;
  const int head, first_column;
  const int lane = thread_index() % 32, warp = thread_index() / 32;
  // The first of the thread's two columns in the strip, and of its first group of rows.
  const int column = thread_index() / 8 * 2, first_row = thread_index() % 8 * 4;
  float state[GROUPS][4][2], key[GROUPS][4];

  // One warp's share of a chunk, as it is stored. Lane i has the gates of token i % PER_WARP.
  u32 raw_q[PER_WARP][GROUPS], raw_k[PER_WARP][GROUPS], raw_v[PER_WARP], raw_a, raw_b;

  DEVICE Strip(const Delta& p, Run run, int head, int first_column) : p(p), run(run), head(head), first_column(first_column) {}

  DEVICE u64 stored(int group, int row) const {
    return p.state.row(run.slot, head) + 4 * (first_row * VALUE_SIZE + first_column + column) + 4 * (32 * group + row) * VALUE_SIZE;
  }

  DEVICE void load_state(bool is_new) {
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int row = 0; row < 4; row++) {
      u32 words[2] = {0, 0};
      if (!is_new) load_global_two(words, stored(group, row));
      UNROLL for (int i = 0; i < 2; i++) state[group][row][i] = as_float(words[i]);
    }
  }

  DEVICE void store_state() const {
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int row = 0; row < 4; row++)
      store_two<F32>(stored(group, row), state[group][row][0], state[group][row][1]);
  }

  DEVICE u64 entry(u32 position) const { return p.log.row(run.slot, position % p.ring, head); }

  DEVICE void load_key(u32 token) {
    UNROLL for (int group = 0; group < GROUPS; group++) load_floats<4>(key[group], token + KEY + 4 * (32 * group + first_row));
  }

  DEVICE void apply(float decay, const float* update) {
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int row = 0; row < 4; row++)
      UNROLL for (int i = 0; i < 2; i++) state[group][row][i] = fused(key[group][row], update[i], decay * state[group][row][i]);
  }

  // Takes in the log's tokens from `before` up to the sequence's position. If the state is due among them, it is stored.
  DEVICE void replay(u32 before, u32 after) {
    for (u32 first = before; first < run.position; first += CHUNK) {
      const int count = least(CHUNK, run.position - first);
      u32 keys[PER_WARP][GROUPS], updates[PER_WARP], decays[PER_WARP];
      UNROLL for (int i = 0; i < PER_WARP; i++) {
        const u64 from = entry(first + least(i * WARPS + warp, count - 1));
        UNROLL for (int j = 0; j < GROUPS; j++) keys[i][j] = load_global<4>(from + 4 * (32 * j + lane));
        updates[i] = load_global<4>(from + 4 * (KEY_SIZE + first_column + lane));
        decays[i] = load_global<4>(from + 4 * (KEY_SIZE + VALUE_SIZE));
      }
      UNROLL for (int i = 0; i < PER_WARP; i++) {
        const u32 token = shared_base() + (i * WARPS + warp) * TOKEN;
        UNROLL for (int j = 0; j < GROUPS; j++) store_shared<4>(token + KEY + 4 * (32 * j + lane), keys[i][j]);
        store_shared<4>(token + VALUES + 4 * lane, updates[i]);
        if (lane == 0) store_shared<4>(token + NUMBERS, decays[i]);
      }
      sync_block();
      ROLLED for (int i = 0; i < count; i++) {
        if (first + i == after) wait_for_previous_launch(), store_state();
        const u32 token = shared_base() + i * TOKEN;
        float decay, update[2];
        load_key(token), load_floats<2>(update, token + VALUES + 4 * column), load_floats<1>(&decay, token + NUMBERS);
        apply(decay, update);
      }
      sync_block();
    }
  }

  // Starts the loads of the chunk from token `first`.
  DEVICE void fetch_chunk(u32 first) {
    const int key_head = head / p.divisor % p.key_heads;
    UNROLL for (int i = 0; i < PER_WARP; i++) {
      if (first + i * WARPS + warp >= run.rows) break;
      const u64 row = run.first_row + first + i * WARPS + warp;
      UNROLL for (int j = 0; j < GROUPS; j++) {
        raw_q[i][j] = load_element(p.q.row(row, key_head), 32 * j + lane);
        raw_k[i][j] = load_element(p.k.row(row, key_head), 32 * j + lane);
      }
      raw_v[i] = load_element(p.v.row(row, head), first_column + lane);
    }
    const u64 row = run.first_row + least(first + lane % PER_WARP * WARPS + warp, run.rows - 1);
    raw_a = load_element(p.a.row(row), head), raw_b = load_element(p.b.row(row), head);
  }

  // Puts that chunk in shared memory, and the keys and decays from position `after` on in the log.
  DEVICE void prepare_chunk(u32 first, u32 after, float rate, float bias) {
    const float step = value_of(raw_a) + bias;
    const float decay = op_exp(-rate * (op_ln1p(op_exp(-op_abs(step))) + larger(step, 0)));
    const float strength = op_sigmoid(value_of(raw_b));
    UNROLL for (int i = 0; i < PER_WARP; i++) {
      if (first + i * WARPS + warp >= run.rows) break;
      const u32 token = shared_base() + (i * WARPS + warp) * TOKEN, position = run.position + first + i * WARPS + warp;
      float q[GROUPS], k[GROUPS], qq = 0, kk = 0, kq = 0;
      UNROLL for (int j = 0; j < GROUPS; j++) {
        q[j] = value_of(raw_q[i][j]), k[j] = value_of(raw_k[i][j]);
        qq = fused(q[j], q[j], qq), kk = fused(k[j], k[j], kk), kq = fused(k[j], q[j], kq);
      }
      qq = sum_of_lanes(qq, 32), kk = sum_of_lanes(kk, 32), kq = sum_of_lanes(kq, 32);
      const float q_scale = reciprocal(square_root(qq + EPSILON)) * QUERY_SCALE, k_scale = reciprocal(square_root(kk + EPSILON));
      UNROLL for (int j = 0; j < GROUPS; j++) {
        k[j] *= k_scale;
        store_shared<4>(token + KEY + 4 * (32 * j + lane), as_bits(k[j]));
        store_shared<4>(token + QUERY + 4 * (32 * j + lane), as_bits(q[j] * q_scale));
      }
      store_shared<4>(token + VALUES + 4 * lane, as_bits(value_of(raw_v[i])));
      const float numbers[4] = {decay, strength, kq * k_scale * q_scale};
      if (lane == i) store_shared_four(token + NUMBERS, numbers);
      if (position >= after && first_column == 0) {
        UNROLL for (int j = 0; j < GROUPS; j++) store_float(F32, entry(position), 32 * j + lane, k[j]);
        store_float(F32, entry(position), KEY_SIZE + VALUE_SIZE, decay, lane == i);
      }
    }
  }

  // Takes in one prepared token. Lanes 0 and 1 of eight store its output at `y`, and lanes 2 and 3 its update at `logged`, if any.
  DEVICE void advance(u32 token, u64 y, u64 logged) {
    float query[GROUPS][4], numbers[4], values[2], recalled[2] = {}, found[2] = {}, update[2];
    load_key(token);
    UNROLL for (int group = 0; group < GROUPS; group++) load_floats<4>(query[group], token + QUERY + 4 * (32 * group + first_row));
    load_floats<4>(numbers, token + NUMBERS), load_floats<2>(values, token + VALUES + 4 * column);
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int row = 0; row < 4; row++)
      UNROLL for (int i = 0; i < 2; i++) {
        recalled[i] = fused(state[group][row][i], key[group][row], recalled[i]);
        found[i] = fused(state[group][row][i], query[group][row], found[i]);
      }
    UNROLL for (int distance = 1; distance < 8; distance *= 2) UNROLL for (int i = 0; i < 2; i++)
      recalled[i] += exchange(recalled[i], distance), found[i] += exchange(found[i], distance);
    const float decay = numbers[0];
    UNROLL for (int i = 0; i < 2; i++) update[i] = numbers[1] * fused(-decay, recalled[i], values[i]);
    const float own = lane % 2 ? update[1] : update[0];
    store_float(TYPE, y, 0, fused(numbers[2], own, decay * (lane % 2 ? found[1] : found[0])), lane % 8 < 2);
    store_float(F32, logged, 0, own, logged != 0 && lane % 8 / 2 == 1);
    apply(decay, update);
  }
};

KERNEL(delta, Delta, THREADS, 1) {
  constexpr int STRIPS = VALUE_SIZE / COLUMNS;
  admit_next_launch();
  const u64 index = block_index() / STRIPS / p.value_heads;
  const Run run = p.sequences.open(index);
  Strip strip(p, run, block_index() / STRIPS % p.value_heads, block_index() % STRIPS * COLUMNS);
  const u32 end = run.position + run.rows;
  const u32 before = p.before ? load_global<4>(p.before + 4 * index) : run.position;
  const u32 after = p.after ? load_global<4>(p.after + 4 * index) : end;
  const float rate = op_exp(load_float(F32, p.decay.row(0), strip.head)), bias = load_float(F32, p.decay.row(1), strip.head);
  const bool is_legal =
      before <= run.position && before <= after && after <= end && (after < end ? end : run.position) - before <= p.ring;
  if (!run.is_placed || !is_legal) {
    wait_for_previous_launch();
    if (run.is_placed) p.sequences.report();
    for (u32 token = strip.warp; token < run.rows; token += WARPS)
      store_float(TYPE, p.y.row(run.first_row + token, strip.head), strip.first_column + strip.lane, 0);
    return;
  }

  strip.load_state(before == 0);
  strip.replay(before, after);
  wait_for_previous_launch();
  if (run.rows > 0) strip.fetch_chunk(0);
  const int own_column = strip.first_column + strip.column + strip.lane % 2;
  u64 y = p.y.row(run.first_row, strip.head) + own_column * size_of(TYPE);
  const u64 log = p.log.row(run.slot, 0, strip.head) + 4 * (KEY_SIZE + own_column);
  // The row of the log that the next token gets, once tokens are logged.
  u32 log_row = p.ring ? most(after, run.position) % p.ring : 0;
  for (u32 first = 0; first < run.rows; first += CHUNK) {
    strip.prepare_chunk(first, after, rate, bias);
    if (first + CHUNK < run.rows) strip.fetch_chunk(first + CHUNK);
    sync_block();
    const int count = least(CHUNK, run.rows - first);
    ROLLED for (int i = 0; i < count; i++, y += p.y.strides[0]) {
      const u32 position = run.position + first + i;
      if (position == after) strip.store_state();
      strip.advance(shared_base() + i * TOKEN, y, position >= after ? log + log_row * p.log.strides[1] : 0);
      if (position >= after) log_row = log_row + 1 == p.ring ? 0 : log_row + 1;
    }
    sync_block();
  }
  if (after == end) strip.store_state();
}

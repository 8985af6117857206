
// The gated delta rule. A block takes COLUMNS columns of one head of one sequence, and keeps their state in registers.
//
// Eight lanes share two columns, and each holds every eighth group of four rows. So a token costs a thread four operations for each
// element that it holds, and one round of three shuffles, since both sums are over the state before the token:
// `y = decay * Sᵀq + (k · q) * update`. The tokens of a chunk are prepared side by side in shared memory, each by a *team* of lanes,
// and the next chunk's loads are in flight while this one runs.
//
// Settings: TYPE, KEY_SIZE, VALUE_SIZE, EPSILON, QUERY_SCALE, COLUMNS (32 or 64), THREADS (four for each column) and CHUNK.

struct Delta { FIELDS_OF_Delta; };

// The lanes of a team, and the elements of a key and of a value that each prepares.
constexpr int TEAM = THREADS / CHUNK, KEY_SHARE = KEY_SIZE / TEAM, VALUE_SHARE = COLUMNS / TEAM;
// The groups of four rows that a thread holds.
constexpr int GROUPS = KEY_SIZE / 32;

// A token in shared memory, in bytes. The numbers are its decay, the strength of its update, k · q, and its row of the log or -1.
// They are padded so that a warp's teams meet different banks.
constexpr int KEY = 0, QUERY = 4 * KEY_SIZE, VALUES = 2 * QUERY, NUMBERS = VALUES + 4 * COLUMNS, TOKEN = NUMBERS + 4 * TEAM;

DEVICE float sum_of_team(float value) {
  UNROLL for (int distance = 1; distance < TEAM; distance *= 2) value += exchange(value, distance);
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
  const int lane = thread_index() % 32u, team = thread_index() / u32(TEAM), member = thread_index() % u32(TEAM);
  // The first of the thread's two columns in the strip, and of its first group of rows. Neighbouring lanes have the same rows, which
  // lets shared memory serve a warp's keys in half the time.
  const int column = thread_index() / 32u * 8 + lane % 4 * 2, first_row = lane / 4 * 4;
  float state[GROUPS][4][2], key[GROUPS][4];

  // The thread's share of its team's token, as it is stored.
  u32 raw_q[KEY_SHARE], raw_k[KEY_SHARE], raw_v[VALUE_SHARE], raw_a, raw_b;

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

  // Whether any team of this warp has one of `count` tokens.
  DEVICE bool is_busy(u32 count) const { return thread_index() / 32u * (32 / TEAM) < count; }

  // Stores the thread's share of a part of its team's token in shared memory.
  template <int COUNT, class Word>
  DEVICE void share(int part, Word word) const {
    UNROLL for (int j = 0; j < COUNT; j++) store_shared<4>(shared_base() + team * TOKEN + part + 4 * (TEAM * j + member), word(j));
  }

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
      const u64 from = p.log.row(run.slot, (first + least(team, count - 1)) % p.ring, head);
      u32 keys[KEY_SHARE], updates[VALUE_SHARE];
      UNROLL for (int j = 0; j < KEY_SHARE; j++) keys[j] = load_global<4>(from + 4 * (TEAM * j + member));
      UNROLL for (int j = 0; j < VALUE_SHARE; j++)
        updates[j] = load_global<4>(from + 4 * (KEY_SIZE + first_column + TEAM * j + member));
      const u32 decay = load_global<4>(from + 4 * (KEY_SIZE + VALUE_SIZE));
      share<KEY_SHARE>(KEY, [&](int j) { return keys[j]; });
      share<VALUE_SHARE>(VALUES, [&](int j) { return updates[j]; });
      share<1>(NUMBERS, [&](int) { return decay; });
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

  // Starts the loads of the chunk from token `first`. A team without a token repeats the last.
  DEVICE void fetch_chunk(u32 first, int key_head) {
    if (!is_busy(run.rows - first)) return;
    const u64 row = run.first_row + least(first + team, run.rows - 1), own = member * size_of(TYPE);
    const u64 q = p.q.row(row, key_head) + own, k = p.k.row(row, key_head) + own;
    const u64 v = p.v.row(row, head) + first_column * size_of(TYPE) + own;
    UNROLL for (int j = 0; j < KEY_SHARE; j++) raw_q[j] = load_element(q, TEAM * j), raw_k[j] = load_element(k, TEAM * j);
    raw_a = load_element(p.a.row(row), head), raw_b = load_element(p.b.row(row), head);
    UNROLL for (int j = 0; j < VALUE_SHARE; j++) raw_v[j] = load_element(v, TEAM * j);
  }

  // Puts that chunk in shared memory, and the keys and decays from position `after` on in the log.
  DEVICE void prepare_chunk(u32 first, u32 after, float rate, float bias) {
    if (!is_busy(run.rows - first)) return;
    const u32 position = run.position + first + team;
    const bool is_logged = position >= after && first + team < run.rows;
    const u32 log_row = is_logged ? position % p.ring : ~0u;
    float q[KEY_SHARE], k[KEY_SHARE], qq = 0, kk = 0, kq = 0;
    UNROLL for (int j = 0; j < KEY_SHARE; j++) {
      q[j] = value_of(raw_q[j]), k[j] = value_of(raw_k[j]);
      qq = fused(q[j], q[j], qq), kk = fused(k[j], k[j], kk), kq = fused(k[j], q[j], kq);
    }
    qq = sum_of_team(qq), kk = sum_of_team(kk), kq = sum_of_team(kq);
    const float step = value_of(raw_a) + bias;
    const float decay = op_exp(-rate * (op_ln1p(op_exp(-op_abs(step))) + larger(step, 0)));
    const float strength = op_sigmoid(value_of(raw_b));
    const float q_scale = reciprocal(square_root(qq + EPSILON)) * QUERY_SCALE, k_scale = reciprocal(square_root(kk + EPSILON));
    share<KEY_SHARE>(KEY, [&](int j) { return as_bits(k[j] * k_scale); });
    share<KEY_SHARE>(QUERY, [&](int j) { return as_bits(q[j] * q_scale); });
    share<VALUE_SHARE>(VALUES, [&](int j) { return as_bits(value_of(raw_v[j])); });
    const float numbers[4] = {decay, strength, kq * k_scale * q_scale, as_float(log_row)};
    if (member == 0) store_shared_four(shared_base() + team * TOKEN + NUMBERS, numbers);
    if (!is_logged || first_column > 0) return;
    const u64 entry = p.log.row(run.slot, log_row, head);
    UNROLL for (int j = 0; j < KEY_SHARE; j++) store_float(F32, entry + 4 * member, TEAM * j, k[j] * k_scale);
    store_float(F32, entry, KEY_SIZE + VALUE_SIZE, decay, member == 0);
  }

  // Which of its two columns the thread may store.
  DEVICE int side() const { return lane / 4 % 2; }

  // Takes in one prepared token. Two lanes of eight store its output at `y`, and two its update in the log, whose first row is at `log`.
  DEVICE void advance(u32 token, u64 y, u64 log) {
    float query[GROUPS][4], numbers[4], values[2], recalled[2] = {}, found[2] = {}, update[2];
    load_key(token);
    UNROLL for (int group = 0; group < GROUPS; group++) load_floats<4>(query[group], token + QUERY + 4 * (32 * group + first_row));
    load_floats<4>(numbers, token + NUMBERS), load_floats<2>(values, token + VALUES + 4 * column);
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int row = 0; row < 4; row++)
      UNROLL for (int i = 0; i < 2; i++) {
        recalled[i] = fused(state[group][row][i], key[group][row], recalled[i]);
        found[i] = fused(state[group][row][i], query[group][row], found[i]);
      }
    // All lanes need both updates, but only one output.
    float output = side() ? found[1] : found[0];
    UNROLL for (int distance = 4; distance < 32; distance *= 2) {
      UNROLL for (int i = 0; i < 2; i++) recalled[i] += exchange(recalled[i], distance);
      output += exchange(distance > 4 ? output : side() ? found[0] : found[1], distance);
    }
    const float decay = numbers[0];
    UNROLL for (int i = 0; i < 2; i++) update[i] = numbers[1] * fused(-decay, recalled[i], values[i]);
    apply(decay, update);
    const float own = side() ? update[1] : update[0];
    const u32 log_row = as_bits(numbers[3]);
    store_float(TYPE, y, 0, fused(numbers[2], own, decay * output), lane < 8);
    store_float(F32, log + log_row * p.log.strides[1], 0, own, log_row != ~0u && lane >= 24);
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
    for (u32 token = thread_index() / COLUMNS; token < run.rows; token += THREADS / COLUMNS)
      store_float(TYPE, p.y.row(run.first_row + token, strip.head), strip.first_column + thread_index() % COLUMNS, 0);
    return;
  }

  const int key_head = strip.head / p.divisor % p.key_heads, own_column = strip.first_column + strip.column + strip.side();
  u64 y = p.y.row(run.first_row, strip.head) + own_column * size_of(TYPE);
  const u64 log = p.log.row(run.slot, 0, strip.head) + 4 * (KEY_SIZE + own_column);
  strip.load_state(before == 0);
  strip.replay(before, after);
  wait_for_previous_launch();
  strip.fetch_chunk(0, key_head);
  if (after == run.position) strip.store_state();
  for (u32 first = 0; first < run.rows; first += CHUNK) {
    strip.prepare_chunk(first, after, rate, bias);
    if (first + CHUNK < run.rows) strip.fetch_chunk(first + CHUNK, key_head);
    sync_block();
    // The state is due after this many of the chunk's tokens, if that is from 1 to `count`.
    const u32 count = least(CHUNK, run.rows - first), due = after - (run.position + first);
    ROLLED for (u32 i = 0; i < count;) {
      const u32 stop = i < due && due < count ? due : count;
      ROLLED for (; i < stop; i++, y += p.y.strides[0]) strip.advance(shared_base() + i * TOKEN, y, log);
      if (i == due) strip.store_state();
    }
    if (first + CHUNK < run.rows) sync_block();
  }
}


// The row-wise operations between products. Each works in f32 and rounds once.
//
// Settings: TYPE, that of the activations.

constexpr int THREADS = 256, NORM_THREADS = 512;

// Mirrors `Array` in mod.rs. Shorter shapes are padded at the front.
struct Array {
  u64 address, strides[4];
  int type;

  DEVICE u64 row(u64 index) const { return address + index * strides[2] * size_of(type); }
};

// Mirrors `Layer` in mod.rs.
struct Layer {
  Array a, b, y;
  u64 status;
  int shape[4];
  int option;  // each kernel says what it means
  int table_rows, rotated;
  float epsilon;
};

DEVICE void start() {
  admit_next_launch();
  wait_for_previous_launch();
}

// Four neighbours in a row, as they are stored. Those from `columns` on are zeros.
struct Four {
  u32 words[4] = {};

  DEVICE void load(int type, u64 row, int column, int columns) {
    const u64 at = row + u64(column) * size_of(type);
    if (column + 4 <= columns && at % 8 == 0) {
      load_global_two(words, at);
      if (type == F32) load_global_two(words + 2, at + 8);
      return;
    }
    UNROLL for (int i = 0; i < 4; i++) {
      if (column + i >= columns) return;
      if (type == F32)
        words[i] = load_global<4>(at + 4 * i);
      else
        words[i / 2] |= load_global<2>(at + 2 * i) << i % 2 * 16;
    }
  }

  DEVICE float get(int type, int i) const {
    return type == F32 ? as_float(words[i]) : widen(type, words[i / 2], i % 2);
  }
};

// Stores `value` of 0 to 3 from `column` on, as far as the row goes.
template <class Value>
DEVICE void store_four(u64 row, int column, int columns, Value value) {
  const u64 at = row + u64(column) * size_of(TYPE);
  const float v[4] = {value(0), value(1), value(2), value(3)};
  if (column + 4 > columns || at % (4 * size_of(TYPE)))
    UNROLL for (int i = 0; i < 4; i++) store_float(TYPE, at, i, v[i], column + i < columns);
  else if constexpr (TYPE == F32)
    store_global_four(at, v[0], v[1], v[2], v[3]);
  else
    store_global<8>(true, at, round_pair<TYPE>(v[0], v[1]), round_pair<TYPE>(v[2], v[3]));
}

// One block a row: a is x, and b the weight. The time is that of the loads' latency, so a batch of them goes out
// together, and stays in registers if it is the only one.
KERNEL(rms_norm, Layer, NORM_THREADS, 2) {
  constexpr int BATCH = 2, STRIDE = 4 * NORM_THREADS;
  const u64 x = p.a.row(block_index()), y = p.y.row(block_index());
  const int columns = p.shape[3];
  Four values[BATCH], weights[BATCH];
  const auto load = [&](Four* fours, int type, u64 row, int first) {
    UNROLL for (int i = 0; i < BATCH; i++) fours[i] = {}, fours[i].load(type, row, first + i * STRIDE, columns);
  };
  start();
  float squares = 0;
  load(weights, p.b.type, p.b.address, 4 * thread_index());
  ROLLED for (int first = 4 * thread_index(); first < columns; first += BATCH * STRIDE) {
    load(values, TYPE, x, first);
    UNROLL for (int i = 0; i < 4 * BATCH; i++)
      squares = fused(values[i / 4].get(TYPE, i % 4), values[i / 4].get(TYPE, i % 4), squares);
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) squares += exchange(squares, distance);
  if (thread_index() % 32 == 0) store_shared<4>(shared_base() + thread_index() / 32 * 4, as_bits(squares));
  sync_block();
  float total[4] = {};
  UNROLL for (int warp = 0; warp < NORM_THREADS / 32; warp += 4) add_from_shared(total, shared_base() + 4 * warp);
  const float factor = 1 / square_root(((total[0] + total[1]) + (total[2] + total[3])) / columns + p.epsilon);
  ROLLED for (int first = 4 * thread_index(); first < columns; first += BATCH * STRIDE) {
    if (columns > BATCH * STRIDE) load(values, TYPE, x, first), load(weights, p.b.type, p.b.address, first);
    UNROLL for (int i = 0; i < BATCH; i++)
      store_four(y, first + i * STRIDE, columns,
                 [&](int j) { return values[i].get(TYPE, j) * factor * weights[i].get(p.b.type, j); });
  }
}

// One warp a head: y is [1, M, H, D], and a the weights.
KERNEL(head_norm, Layer, THREADS, 1) {
  start();
  const int heads = p.shape[2], size = p.shape[3];
  for_each_index<THREADS>(u64(p.shape[1]) * heads * 32, [&](u64 index) {
    const int token = afresh(index / 32 / heads), head = index / 32 - u64(token) * heads, lane = index % 32;
    const u64 x = p.y.row(head) + token * p.y.strides[1] * size_of(TYPE);
    float squares = 0;
    for (int i = lane; i < size; i += 32) {
      const float value = load_float(TYPE, x, i);
      squares = fused(value, value, squares);
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2) squares += exchange(squares, distance);
    const float factor = 1 / square_root(squares / size + p.epsilon);
    for (int i = lane; i < size; i += 32)
      store_float(TYPE, x, i, load_float(TYPE, x, i) * factor * load_float(p.a.type, p.a.row(head), i));
  });
}

// y is [1, M, H, D], a the positions and b the table. The option is whether neighbours turn together.
KERNEL(rope, Layer, THREADS, 1) {
  admit_next_launch();
  const int pairs = p.rotated / 2, in_row = p.shape[2] * pairs;
  for_each_index<THREADS>(u64(p.shape[1]) * in_row, [&](u64 index) {
    const int token = afresh(index / in_row), rest = index - u64(token) * in_row, head = afresh(rest / pairs);
    const int pair = rest - head * pairs, i = p.option ? 2 * pair : pair, j = p.option ? i + 1 : i + pairs;
    const u64 x = p.y.row(head) + token * p.y.strides[1] * size_of(TYPE);
    wait_for_previous_launch();
    const u32 position = load_global<4>(p.a.address + 4 * u64(token));
    float first = load_float(TYPE, x, i), second = load_float(TYPE, x, j), cosine = 0, sine = 0;
    if (position < u32(p.table_rows))
      cosine = load_float(F32, p.b.row(position), pair), sine = load_float(F32, p.b.row(position), pairs + pair);
    else
      first = second = 0, set_bits_global(p.status, BAD_INDEX);
    store_float(TYPE, x, i, fused(first, cosine, -(second * sine)));
    store_float(TYPE, x, j, fused(second, cosine, first * sine));
  });
}

// Sets each element of y [M, C] to `combine` of those of a and b. A thread takes four.
template <class Combine>
DEVICE void elementwise(const Layer& p, Combine combine) {
  admit_next_launch();
  const int columns = p.shape[3], in_row = divide_up(columns, 4);
  for_each_index<THREADS>(u64(p.shape[2]) * in_row, [&](u64 index) {
    const int row = afresh(index / in_row), column = 4 * (index - u64(row) * in_row);
    Four a, b;
    wait_for_previous_launch();
    a.load(TYPE, p.a.row(row), column, columns), b.load(TYPE, p.b.row(row), column, columns);
    store_four(p.y.row(row), column, columns, [&](int i) { return combine(a.get(TYPE, i), b.get(TYPE, i)); });
  });
}

// The option is whether the activation is GELU. Its (1 + tanh(u)) / 2 is the logistic function of 2u.
KERNEL(gate, Layer, THREADS, 1) {
  elementwise(p, [&](float x, float up) {
    const float logit = p.option ? 1.59576912f * fused(0.044715f * x * x, x, x) : x;
    // The product with log2(e) is split, or its rounding would grow with the logit.
    const float exponent = -logit * LOG2_E, rest = fused(-logit, LOG2_E, -exponent) - logit * 1.92596299e-8f;
    const float correction = logit > -100 && logit < 100 ? fused(rest, 0.693147182f, 1) : 1;
    return x / fused(power_of_two(exponent), correction, 1) * up;
  });
}

KERNEL(add, Layer, THREADS, 1) {
  elementwise(p, [](float x, float y) { return y + x; });
}

// The largest of some elements, the first index that has it, and the sum of e^(element - largest).
struct Peak {
  float top, sum;
  u32 index;

  DEVICE void join(const Peak& other) {
    const float both = larger(top, other.top), base = both == minus_infinity() ? 0 : both;
    sum = sum * power_of_two((top - base) * LOG2_E) + other.sum * power_of_two((other.top - base) * LOG2_E);
    if (other.top > top || (other.top == top && other.index < index)) index = other.index;
    top = both;
  }

  DEVICE void join_warp() {
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
      join({exchange(top, distance), exchange(sum, distance), as_bits(exchange(as_float(index), distance))});
  }
};

// One block of 32 warps a row: a is x, y the indices and b the log-probabilities.
KERNEL(argmax, Layer, 1024, 1) {
  start();
  constexpr int BATCH = 16;
  Peak peak = {minus_infinity(), 0, 0};
  for (int first = thread_index(); first < p.shape[3]; first += BATCH * 1024) {
    float values[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++)
      values[i] = first + i * 1024 < p.shape[3] ? load_float(p.a.type, p.a.row(block_index()), first + i * 1024)
                                                : minus_infinity();
    Peak own = {minus_infinity(), 0, 0};
    UNROLL for (int i = 0; i < BATCH; i++)
      if (values[i] > own.top) own.top = values[i], own.index = first + i * 1024;
    UNROLL for (int i = 0; i < BATCH; i++)
      own.sum += power_of_two((values[i] - (own.top == minus_infinity() ? 0 : own.top)) * LOG2_E);
    peak.join(own);
  }
  peak.join_warp();
  float words[4] = {peak.top, peak.sum, as_float(peak.index)};
  if (thread_index() % 32 == 0) store_shared_four(shared_base() + thread_index() / 32 * 16, words);
  sync_block();
  u32 bits[4];
  load_shared<4>(bits, shared_base() + thread_index() % 32 * 16);
  peak = {as_float(bits[0]), as_float(bits[1]), bits[2]};
  peak.join_warp();
  store_global<4>(thread_index() == 0, p.y.address + 4 * u64(block_index()), peak.index);
  // The difference is NaN for an infinite maximum, and otherwise 0.
  store_float(F32, p.b.address, block_index(), (peak.top - peak.top) - logarithm(peak.sum) * 0.693147182f,
              thread_index() == 0);
}

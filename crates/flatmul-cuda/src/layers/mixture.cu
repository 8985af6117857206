
// Choosing each token's experts, and joining their outputs. It follows layers.cu.

// An element's rank, which no other has: the larger ranks higher, and then the earlier. NaN is the largest.
DEVICE u64 rank_of(float value, u32 index) {
  const u32 bits = value != value ? 0x7FC00000 : value == 0 ? 0 : as_bits(value);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

DEVICE float value_of(u64 rank) { return as_float(rank >> 63 ? u32(rank >> 32) ^ 0x80000000 : ~u32(rank >> 32)); }

// One warp a row: a is x, whose shape is the parameter's, y the indices and b the probabilities. The option is how
// many to pick, negated if the softmax is over those alone. Each pick takes a pass, so the row's start stays in registers.
KERNEL(top_k, Layer, THREADS, 1) {
  constexpr int HELD = 8;
  start();
  const int columns = p.shape[3], count = p.option < 0 ? -p.option : p.option;
  for_each_index<THREADS>(u64(p.shape[2]) * 32, [&](u64 index) {
    const int row = index / 32, lane = index % 32;
    const auto load = [&](int i) { return i < columns ? rank_of(load_float(p.a.type, p.a.row(row), i), i) : 0; };
    u64 held[HELD];
    UNROLL for (int i = 0; i < HELD; i++) held[i] = load(32 * i + lane);
    const auto for_each_rank = [&](auto work) {
      UNROLL for (int i = 0; i < HELD; i++) work(held[i]);
      ROLLED for (int i = 32 * HELD + lane; i < columns; i += 32) work(load(i));
    };
    const auto highest_below = [&](u64 bound) {
      u64 best = 0;
      for_each_rank([&](u64 rank) { best = rank < bound && rank > best ? rank : best; });
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const auto half = [&](u32 bits) { return u64(as_bits(exchange(as_float(bits), distance))); };
        const u64 high = half(best >> 32), other = high << 32 | half(best);
        if (other > best) best = other;
      }
      return best;
    };
    u64 rank = highest_below(~u64(0)), lowest = p.option < 0 ? rank : 1;
    ROLLED for (int i = 1; i < -p.option; i++) lowest = highest_below(lowest);
    const float top = value_of(rank);
    const auto power = [&](u64 rank) { return power_of_two((value_of(rank) - top) * LOG2_E); };
    float sum = 0;
    for_each_rank([&](u64 rank) { sum += rank >= lowest ? power(rank) : 0; });
    UNROLL for (int distance = 1; distance < 32; distance *= 2) sum += exchange(sum, distance);
    ROLLED for (int i = 0; i < count; i++) {
      if (i > 0) rank = highest_below(rank);
      store_global<4>(lane == 0, p.y.row(row) + 4 * i, ~u32(rank));
      store_float(F32, p.b.row(row), i, power(rank) / sum, lane == 0);
    }
  });
}

// a is [1, M, T, C], b the weights and the option T. A thread takes four columns.
KERNEL(weighted_sum, Layer, THREADS, 1) {
  start();
  const int columns = p.shape[3], in_row = divide_up(columns, 4);
  for_each_index<THREADS>(u64(p.shape[2]) * in_row, [&](u64 index) {
    const int row = afresh(index / in_row), column = 4 * (index - u64(row) * in_row);
    float sums[4] = {};
    for (int term = 0; term < p.option; term++) {
      Four x;
      x.load(TYPE, p.a.row(term) + row * p.a.strides[1] * size_of(TYPE), column, columns);
      const float weight = load_float(F32, p.b.row(row), term);
      UNROLL for (int i = 0; i < 4; i++) sums[i] = fused(x.get(TYPE, i), weight, sums[i]);
    }
    store_four(p.y.row(row), column, columns, [&](int i) { return sums[i]; });
  });
}

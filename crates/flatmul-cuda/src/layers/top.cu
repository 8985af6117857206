
// The largest elements of each row, with their softmax. The parameters are in top.rs.
//
// Settings: THREADS and ARGMAX_THREADS.

struct Matrix {
  FIELDS_OF_Matrix;

  DEVICE u64 row(u64 index) const { return address + index * row_bytes; }
};
struct Argmax { FIELDS_OF_Argmax; };
struct TopK { FIELDS_OF_TopK; };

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

// One block of 32 warps a row.
KERNEL(argmax, Argmax, ARGMAX_THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  constexpr int BATCH = 16;
  Peak peak = {minus_infinity(), 0, 0};
  for (int first = thread_index(); first < p.columns; first += BATCH * ARGMAX_THREADS) {
    float values[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++)
      values[i] = first + i * ARGMAX_THREADS < p.columns
                      ? load_float(p.x.dtype, p.x.row(block_index()), first + i * ARGMAX_THREADS)
                      : minus_infinity();
    Peak own = {minus_infinity(), 0, 0};
    UNROLL for (int i = 0; i < BATCH; i++)
      if (values[i] > own.top) own.top = values[i], own.index = first + i * ARGMAX_THREADS;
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
  store_global<4>(thread_index() == 0, p.indices + 4 * u64(block_index()), peak.index);
  // The difference is NaN for an infinite maximum, and otherwise 0.
  store_float(F32, p.log_probabilities, block_index(), (peak.top - peak.top) - logarithm(peak.sum) * 0.693147182f,
              thread_index() == 0);
}

// An element's rank, which no other has: the larger ranks higher, and then the earlier. NaN is the largest.
DEVICE u64 rank_of(float value, u32 index) {
  const u32 bits = value != value ? 0x7FC00000 : value == 0 ? 0 : as_bits(value);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

DEVICE float value_of(u64 rank) { return as_float(rank >> 63 ? u32(rank >> 32) ^ 0x80000000 : ~u32(rank >> 32)); }

// One warp a row. Each pick takes a pass, so the row's start stays in registers.
KERNEL(top_k, TopK, THREADS, 1) {
  constexpr int HELD = 8;
  admit_next_launch();
  wait_for_previous_launch();
  const int columns = p.columns, count = p.picks;
  for_each_index<THREADS>(u64(p.rows) * 32, [&](u64 index) {
    const int row = index / 32, lane = index % 32;
    const auto load = [&](int i) { return i < columns ? rank_of(load_float(p.x.dtype, p.x.row(row), i), i) : 0; };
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
    u64 rank = highest_below(~u64(0)), lowest = p.renormalize ? rank : 1;
    ROLLED for (int i = 1; p.renormalize && i < count; i++) lowest = highest_below(lowest);
    const float top = value_of(rank);
    const auto power = [&](u64 rank) { return power_of_two((value_of(rank) - top) * LOG2_E); };
    float sum = 0;
    for_each_rank([&](u64 rank) { sum += rank >= lowest ? power(rank) : 0; });
    UNROLL for (int distance = 1; distance < 32; distance *= 2) sum += exchange(sum, distance);
    ROLLED for (int i = 0; i < count; i++) {
      if (i > 0) rank = highest_below(rank);
      store_global<4>(lane == 0, p.indices.row(row) + 4 * i, ~u32(rank));
      store_float(F32, p.probabilities.row(row), i, power(rank) / sum, lane == 0);
    }
  });
}

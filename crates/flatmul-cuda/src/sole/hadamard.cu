
// The Walsh-Hadamard transform of one block of a row. Thread t holds elements t, t + THREADS and so on. So the high bits of an index
// are transformed in registers, the low five by shuffles, and those between through shared memory.
//
// Settings: TYPE, BLOCK, THREADS and INVERSE.

struct Rotate { FIELDS_OF_Rotate; };

constexpr int HELD = BLOCK / THREADS, WARPS = THREADS / 32;

// Of the whole row, in this warp's share. Each block of the row finds the same sum.
DEVICE float squares_of(const Rotate& p, u64 x) {
  constexpr int BATCH = 24;
  float sum = 0;
  for (int first = thread_index(); first < p.columns; first += BATCH * THREADS) {
    u32 bits[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++)
      bits[i] = first + i * THREADS < p.columns ? load_global<size_of(TYPE)>(x + u64(first + i * THREADS) * size_of(TYPE)) : 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float value = TYPE == F32 ? as_float(bits[i]) : widen(TYPE, bits[i]);
      sum = fused(value, value, sum);
    }
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) sum += exchange(sum, distance);
  return sum;
}

DEVICE float shared_float(int index) {
  u32 word;
  load_shared<1>(&word, shared_base() + 4 * index);
  return as_float(word);
}

KERNEL(hadamard, Rotate, THREADS, 1) {
  admit_next_launch();
  const int blocks = p.columns / BLOCK, first = block_index() % blocks * BLOCK + thread_index();
  const int lane = thread_index() % 32, warp = thread_index() / 32;
  const u64 row = block_index() / blocks, x = p.x + row * p.x_row_bytes;
  // The factors were last read a step ago, so they come from memory.
  UNROLL for (int i = 0; i < HELD; i++) prefetch_line(p.factors + 4 * u64(first + i * THREADS));
  wait_for_previous_launch();
  float values[HELD], factors[HELD];
  UNROLL for (int i = 0; i < HELD; i++) {
    values[i] = load_float(TYPE, x, first + i * THREADS);
    factors[i] = load_float(F32, p.factors, first + i * THREADS);
  }
  const float squares = p.epsilon < 0 ? 0 : squares_of(p, x);
  if (lane == 0) store_shared<4>(shared_base() + 4 * (BLOCK + warp), as_bits(squares));

  UNROLL for (int i = 0; i < HELD && !INVERSE; i++) values[i] *= factors[i];
  UNROLL for (int distance = 1; distance < HELD; distance *= 2) UNROLL for (int i = 0; i < HELD; i++) {
    if (i & distance) continue;
    const float low = values[i], high = values[i + distance];
    values[i] = low + high, values[i + distance] = low - high;
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) UNROLL for (int i = 0; i < HELD; i++)
    values[i] = exchange(values[i], distance) + (lane & distance ? -values[i] : values[i]);
  UNROLL for (int i = 0; i < HELD; i++) store_shared<4>(shared_base() + 4 * (i * THREADS + thread_index()), as_bits(values[i]));
  sync_block();

  float scale = p.scale, all_squares = 0;
  UNROLL for (int other = 0; other < WARPS; other++) all_squares += shared_float(BLOCK + other);
  if (p.epsilon >= 0) scale *= reciprocal(square_root(fused(all_squares, reciprocal(p.columns), p.epsilon)));
  UNROLL for (int i = 0; i < HELD; i++) {
    float sum = 0;
    UNROLL for (int other = 0; other < WARPS; other++)
      sum = fused(count_bits(other & warp) % 2 ? -1.f : 1.f, shared_float(i * THREADS + 32 * other + lane), sum);
    store_float(TYPE, p.y + row * p.y_row_bytes, first + i * THREADS, (INVERSE ? sum * factors[i] : sum) * scale);
  }
}

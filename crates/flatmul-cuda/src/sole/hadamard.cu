
// The Walsh-Hadamard transform, with its factors and its norm. A block of threads takes a block of a row.
//
// Settings: INVERSE, and those of transform.cuh.

struct Rotate { FIELDS_OF_Rotate; };

// A thread's elements of one block, as they are stored. Widening them later lets the loads stay in flight.
template <Type KIND, bool ALIGNED>
struct Stored {
  u32 words[HELD] = {};

  DEVICE void load(u64 row, int first) {
    const u64 from = row + u64(first) * size_of(KIND);
    if constexpr (ALIGNED) {
      UNROLL for (int i = 0; i < size_of(KIND); i += 2) load_global_two(words + i, from + 4 * i);
    } else {
      UNROLL for (int i = 0; i < HELD; i++) words[i] = load_global<size_of(KIND)>(from + i * size_of(KIND));
    }
  }

  DEVICE float operator[](int i) const {
    return KIND == F32 ? as_float(words[i]) : widen(KIND, words[ALIGNED ? i / 2 : i], ALIGNED && i % 2);
  }
};

// Of the whole row, in this warp's share. Each block of the row finds the same sum.
template <bool ALIGNED>
DEVICE float squares_of(const Rotate& p, u64 x) {
  constexpr int BATCH = 6;
  float sum = 0;
  ROLLED for (int first = 0; first < p.columns; first += BATCH * BLOCK) {
    Stored<TYPE, ALIGNED> batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (first + i * BLOCK < p.columns) batch[i].load(x, first + i * BLOCK + HELD * thread_index());
    UNROLL for (int i = 0; i < BATCH; i++) UNROLL for (int j = 0; j < HELD; j++) sum = fused(batch[i][j], batch[i][j], sum);
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) sum += exchange(sum, distance);
  return sum;
}

// Both forms have the same arithmetic. The ALIGNED one loads four elements at once.
template <bool ALIGNED>
DEVICE void rotate(const Rotate& p, u64 x, u64 y, int first) {
  Stored<TYPE, ALIGNED> own;
  Stored<F32, ALIGNED> factors;
  own.load(x, first + HELD * thread_index());
  if (!INVERSE) factors.load(p.factors, first + HELD * thread_index());
  const float squares = p.epsilon < 0 ? 0 : squares_of<ALIGNED>(p, x);
  if (thread_index() % 32 == 0) store_shared<4>(shared_base() + 4 * (BLOCK + thread_index() / 32), as_bits(squares));
  float values[HELD];
  UNROLL for (int i = 0; i < HELD; i++) values[i] = INVERSE ? own[i] : own[i] * factors[i];
  transform_warps(values);

  float scale = p.scale, all_squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) all_squares += shared_float(BLOCK + warp);
  if (p.epsilon >= 0) scale *= reciprocal(square_root(fused(all_squares, reciprocal(p.columns), p.epsilon)));
  transform_across([&](int column, float value) {
    store_float(TYPE, y, first + column, (INVERSE ? value * load_float(F32, p.factors, first + column) : value) * scale);
  });
}

KERNEL(hadamard, Rotate, THREADS, 1) {
  admit_next_launch();
  const u32 blocks = p.columns / BLOCK, row = block_index() / blocks, first = block_index() % blocks * BLOCK;
  const u64 x = p.x + row * p.x_row_bytes, y = p.y + row * p.y_row_bytes;
  // The factors were last read a step ago, so they come from memory.
  prefetch_line(p.factors + 4 * u64(first + HELD * thread_index()));
  if constexpr (HELD == 4)
    if ((x | p.factors) % 8 == 0) return wait_for_previous_launch(), rotate<true>(p, x, y, first);
  wait_for_previous_launch(), rotate<false>(p, x, y, first);
}


// The Walsh-Hadamard transform of one block of a row. A thread holds HELD neighbouring elements. So the low bits of an index are
// transformed in registers, the next five by shuffles, and the high ones in registers again, after a pass through shared memory.
//
// Settings: TYPE, BLOCK and THREADS.

constexpr int HELD = BLOCK / THREADS, WARPS = THREADS / 32;

DEVICE float shared_float(int index) {
  u32 word;
  load_shared<1>(&word, shared_base() + 4 * index);
  return as_float(word);
}

template <int COUNT>
DEVICE void transform_held(float (&values)[COUNT]) {
  UNROLL for (int distance = 1; distance < COUNT; distance *= 2) UNROLL for (int i = 0; i < COUNT; i++) {
    if (i & distance) continue;
    const float low = values[i], high = values[i + distance];
    values[i] = low + high, values[i + distance] = low - high;
  }
}

// Leaves each warp's transform in the first BLOCK floats of shared memory, where all threads can see it.
DEVICE void transform_warps(float (&values)[HELD]) {
  transform_held(values);
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float sign = thread_index() & distance ? -1 : 1;
    UNROLL for (int i = 0; i < HELD; i++) values[i] = fused(sign, values[i], exchange(values[i], distance));
  }
  const u32 own = shared_base() + 4 * HELD * thread_index();
  if constexpr (HELD == 4)
    store_shared_four(own, values);
  else
    UNROLL for (int i = 0; i < HELD; i++) store_shared<4>(own + 4 * i, as_bits(values[i]));
  sync_block();
}

// Joins those, and calls `take` with each column of the block and its value, which is not yet scaled.
template <class Take>
DEVICE void transform_across(Take take) {
  constexpr int SPAN = 32 * HELD;
  UNROLL for (int first = 0; first < SPAN; first += THREADS) {
    const int column = first + thread_index();
    if (column >= SPAN) return;
    float values[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; warp++) values[warp] = shared_float(warp * SPAN + column);
    transform_held(values);
    UNROLL for (int warp = 0; warp < WARPS; warp++) take(warp * SPAN + column, values[warp]);
  }
}

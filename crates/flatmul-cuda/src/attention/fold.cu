
// Folds the lanes that attend.cu left in scratch memory. One block a row.

constexpr int THREADS = 128;

KERNEL(fold, Attention, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  const u64 first = u64(block_index()) * p.lanes;
  for (int column = thread_index(); column < p.value_size; column += THREADS) {
    float total = 0, maximum = minus_infinity(), denominator = 0;
    // Loads go out BATCH lanes at a time, all ahead of their first use.
    constexpr int BATCH = 8;
    for (int start = 0; start < p.lanes; start += BATCH) {
      float maxima[BATCH], denominators[BATCH], sums[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const u64 slot = first + least(start + i, p.lanes - 1);
        maxima[i] = load_float(F32, p.lane_weights, 2 * slot), denominators[i] = load_float(F32, p.lane_weights, 2 * slot + 1);
        sums[i] = load_float(F32, p.lane_sums, slot * p.value_size + column);
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (start + i >= p.lanes) continue;
        const Fold fold(maximum, maxima[i]);
        maximum = fold.maximum, denominator = fold(denominator, denominators[i]), total = fold(total, sums[i]);
      }
    }
    const u64 out = p.row_of(p.out, block_index() / p.rows(), block_index() % p.rows());
    store_float(TYPE, out, column, normalize(total, denominator));
  }
}


// Folds the seats that attend.cu left in scratch memory. One block a row, and one thread a column.

constexpr int THREADS = 128;
static_assert(LANES == 32, "a warp works out the factors of all seats at once");

KERNEL(fold, Attention, THREADS, 8) {
  const int lane = thread_index() % 32, group = block_index() / p.rows(), row = block_index() % p.rows();
  const u64 first = u64(block_index()) * p.seats;
  admit_next_launch();
  wait_for_previous_launch();
  ROLLED for (int start = 0; start < p.width; start += THREADS) {
    const int index = least(start + thread_index(), p.width - 1);
    // All loads go out ahead of the first use.
    float sums[LANES];
    u64 at = p.seat_sums + (first * p.width + index) * 4;
    UNROLL for (int i = 0; i < LANES; i++, at += 4 * p.width) sums[i] = i < p.seats ? load_float(F32, at, 0) : 0;
    const float own = lane < p.seats ? load_float(F32, p.seat_weights, 2 * (first + lane)) : minus_infinity();
    const float share = lane < p.seats ? load_float(F32, p.seat_weights, 2 * (first + lane) + 1) : 0;

    float before = from_lane(own, most(lane - 1, 0));
    if (lane == 0) before = minus_infinity();
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
      before = larger(before, from_lane(before, most(lane - distance, 0)));
    const Fold seat(before, own);
    const u32 used = lanes_with(own != minus_infinity());  // an empty seat has written no sums
    float total = 0, denominator = 0;
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i % 8 == 0 && i >= p.seats) break;
      Fold fold = seat;
      fold.keep = from_lane(seat.keep, i), fold.take = from_lane(seat.take, i);
      total = fold(total, used >> i & 1 ? sums[i] : 0), denominator = fold(denominator, from_lane(share, i));
    }
    const Ending ending(p, p.head_of(group, row), from_lane(seat.maximum, LANES - 1), denominator,
                        lanes_with(share == SPOILED));
    const bool present = start + thread_index() < p.width && column_at(index) < p.value_size;
    store_float(TYPE, p.row_of(p.out, group, row), column_at(index), ending(total), present);
    if (index == 0) ending.store_log_sum_exp(p, group, row);
  }
}

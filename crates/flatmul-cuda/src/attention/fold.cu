
// Folds the seats that attend.cu left in scratch memory. A block is one warp, and takes one patch. It brings all seats
// into shared memory at once, since the blocks of attend.cu beside it leave few registers.
//
// With 64 queries and 24 heads of 128, the 32 partitions leave 25 MB of sums, whose fold takes 7.5 us on an H100. Fewer
// partitions would change the bits.

// Where a band of the scratch lies among the rows of its sequence and KV head. A packed one may be spare, and has none.
struct Band {
  int group, first_row, rows;

  DEVICE Band(const Attention& p, int band) : group(band / p.bands()), first_row(band % p.bands() * 8), rows(p.rows()) {
    if constexpr (PACKED) {
      if (p.settled_keys == 0) wait_for_previous_launch();
      const Piece piece(p, first_row / 8, 8, false);
      group = piece.group(p, group), first_row = piece.index * 8, rows = piece.rows(p);
    }
  }
};

KERNEL(fold, Attention, 32, 24) {
  admit_next_launch();
  const int lane = thread_index(), band = block_index() / p.patches;
  const Band own(p, band);
  if (PACKED && own.rows == 0) return wait_for_previous_launch();
  const int row = own.first_row + lane / 4;
  const bool present = row < own.rows;
  const u32 sums = shared_base() + 16 * lane, weights = shared_base() + p.seats * PATCH_BYTES;
  const u64 own_sums = p.seat_sums + u64(block_index()) * p.seats * PATCH_BYTES + 16 * lane;
  const u64 own_weights = p.seat_weights + u64(band) * p.seats * 64;
  Output output(p, own.group, least(row, own.rows - 1));
  wait_for_previous_launch();
  ROLLED for (int byte = 16 * lane; byte < 64 * p.seats; byte += 512) copy_async(weights + byte, own_weights + byte);
  UNROLL_BY_4 for (int seat = 0; seat < p.seats; seat++)
    copy_async(sums + seat * PATCH_BYTES, own_sums + seat * PATCH_BYTES, present);
  commit_copies();
  output.load_sink();
  wait_for_copies<0>();
  sync_warp();
  fold_patch(output, sums, weights + lane / 4 * 8, 64, block_index() % p.patches * 16 + lane % 4 * 2,
             present ? p.value_size : 0);
}


// Puts the columns of x in the order of weights that have act-order. Elements have 16 bits, and a thread writes eight.
//
// A scattered load of one element would move a whole sector of 32 bytes. So each block copies its row to shared memory, and
// picks its columns from there.
//
// Settings: THREADS.

struct Gathering { FIELDS_OF_Gathering; };

KERNEL(gather, Gathering, THREADS, 1) {
  admit_next_launch();
  const int row = u32(block_index()) / p.sharers, first = (u32(block_index()) % p.sharers * THREADS + thread_index()) * 8;
  // The places never change, so they are loaded while the launch before this one ends.
  u32 places[8] = {};
  if (first < p.k)
    UNROLL for (int i = 0; i < 8; i += 2) load_global_two(places + i, p.places + 4 * (first + i));
  u32 words_at[8], orders[4];
  UNROLL for (int i = 0; i < 8; i++) places[i] = as_float(places[i]), words_at[i] = afresh(shared_base() + places[i] / 2 * 4);
  UNROLL for (int i = 0; i < 4; i++) orders[i] = afresh(0x5410 + places[2 * i] % 2 * 0x22 + places[2 * i + 1] % 2 * 0x2200);
  const u64 x = p.x + 2 * p.x_stride * row, y = p.y + 2 * (u64(row) * p.k + first);

  wait_for_previous_launch();
  ROLLED for (int column = 8 * thread_index(); column < p.k; column += 8 * THREADS)
    fetch(shared_base() + 2 * column, x + 2 * column, true);
  commit_copies();
  wait_for_copies<0>();
  sync_block();
  u32 words[8];
  UNROLL for (int i = 0; i < 8; i++) load_shared<1>(words + i, words_at[i]);
  const auto pair = [&](int i) { return as_float(pick_bytes(words[2 * i], words[2 * i + 1], orders[i])); };
  if (first < p.k) store_global_four(y, pair(0), pair(1), pair(2), pair(3));
}

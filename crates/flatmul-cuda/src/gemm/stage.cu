
// Copies rows of x into the form that the matmul kernels load: their operands' type, aligned, and padded with
// zeros to whole slabs. A thread takes four elements.

constexpr int THREADS = 256;

struct Staging { FIELDS_OF_Staging; };

KERNEL(stage, Staging, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  const u32 in_row = p.padded_k / 4;
  for_each_index<THREADS>(u64(p.m) * in_row, [&](u64 four) {
    const u64 row = four / in_row, column = 4 * (four - row * in_row);
    const u64 x = p.sources ? load_address(p.sources + 8 * row) : p.x + row * p.x_stride * size_of(p.from);
    if (p.from == p.to && p.to != F32 && x && x % 8 == 0 && column + 4 <= p.k) {
      u32 words[2];
      load_global_two(words, x + 2 * column);
      return store_global<8>(true, p.staged + 8 * four, words[0], words[1]);
    }
    float values[4];
    UNROLL for (int i = 0; i < 4; i++) values[i] = x && column + i < p.k ? load_float(p.from, x, column + i) : 0;
    UNROLL for (int i = 0; i < 4; i++) store_float(p.to, p.staged, 4 * four + i, values[i]);
  });
}


// Copies rows of x into the form that the matmul kernels load: their operands' type, aligned, and padded with
// zeros to whole slabs.

constexpr int THREADS = 256;

// Mirrors `Staging` in launch.rs.
struct Staging {
  u64 x, x_stride;
  u64 sources;  // if not 0, the table of route.rs, which replaces those two
  u64 staged;
  int m, k, padded_k, from, to;
};

KERNEL(stage, Staging, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  for_each_index<THREADS>(u64(p.m) * p.padded_k, [&](u64 i) {
    const u64 row = i / p.padded_k, column = i % p.padded_k;
    const u64 x = p.sources ? load_address(p.sources + 8 * row) : p.x + row * p.x_stride * size_of(p.from);
    store_float(p.to, p.staged, i, x && column < p.k ? load_float(p.from, x, column) : 0);
  });
}

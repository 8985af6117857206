
// Activations onto a format's grid of values.
//
// Settings: THREADS.

struct Requantize { FIELDS_OF_Requantize; };

// MLX's quantizer and its inverse. The lanes of a group are neighbours.
KERNEL(requantize, Requantize, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  const float largest = p.global_scale ? load_float(F32, p.global_scale, 0) : 2688;
  const float boost = largest > 0 ? 2688 / largest : 1, factor = largest / 2688;
  for_each_index<THREADS>((p.count + 31) / 32 * 32, [&](u64 index) {
    const u64 own = index < p.count ? index : 0, row = own / p.columns, column = own - row * p.columns;
    const u64 source = row * p.x_stride + column, target = row * p.y_stride + column;
    const float value = load_float(p.dtype, p.x, source);
    const SmallFloat small(p.code);
    const Quotients rule(p.dtype, p.scale, largest_in(p.group, larger(magnitude_of(value), 0)) / small.top, boost);
    const float unit = p.scale == E4M3 ? rule.scale * factor : p.dtype == F16 ? rounded(F16, rule.scale) : rule.scale;
    store_float(p.dtype, p.y, target, small.decode(small.encode(rule.element(value))) * unit, index < p.count);
  });
}


// Activations from one type, order or grid of values to another.

constexpr int THREADS = 256, RANK = 6;

// Mirrors `Conversion` in convert.rs. Strides count elements, and shorter shapes are padded at the front.
struct Conversion {
  u64 x, y, x_strides[RANK], y_strides[RANK], count;
  u64 global_scale;
  u32 shape[RANK];
  int from, to;
  int group, code, scale;

  DEVICE void offsets(u64 index, u64& source, u64& target) const {
    source = target = 0;
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {
      if (shape[axis] == 1) continue;
      const u64 position = index % shape[axis];
      source += position * x_strides[axis], target += position * y_strides[axis], index /= shape[axis];
    }
  }
};

KERNEL(copy, Conversion, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  for_each_index<THREADS>(p.count, [&](u64 index) {
    u64 source, target;
    p.offsets(index, source, target);
    store_float(p.to, p.y, target, load_float(p.from, p.x, source));
  });
}

// MLX's quantizer and its inverse. The lanes of a group are neighbours.
KERNEL(requantize, Conversion, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  const float largest = p.global_scale ? load_float(F32, p.global_scale, 0) : 2688;
  const float boost = largest > 0 ? 2688 / largest : 1, factor = largest / 2688;
  for_each_index<THREADS>((p.count + 31) / 32 * 32, [&](u64 index) {
    u64 source, target;
    p.offsets(index < p.count ? index : 0, source, target);
    const float value = load_float(p.from, p.x, source);
    const SmallFloat small(p.code);
    const Quotients rule(p.from, p.scale, largest_in(p.group, larger(magnitude_of(value), 0)) / small.top, boost);
    const float unit = p.scale == E4M3 ? rule.scale * factor : p.to == F16 ? rounded(F16, rule.scale) : rule.scale;
    store_float(p.to, p.y, target, small.decode(small.encode(rule.element(value))) * unit, index < p.count);
  });
}

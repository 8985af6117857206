
// Activations from one type, order or grid of values to another.

constexpr int THREADS = 256, RANK = 6;

// Mirrors `Conversion` in convert.rs. Strides count elements, and shorter shapes are padded at the front.
struct Conversion {
  u64 x, y, x_strides[RANK], y_strides[RANK], count;
  u64 global_scale;
  u32 shape[RANK];
  int from, to;
  int group, mantissa, least_exponent, has_global;
  float top;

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

DEVICE float rounded(int type, float value) {
  return type == F32 ? value : widen(type, type == F16 ? round_pair<F16>(value, 0) : round_pair<BF16>(value, 0));
}

// The nearest small float to a magnitude, as in small.rs in the core.
DEVICE float nearest_small(float magnitude, int mantissa, int least_exponent, float top) {
  magnitude = magnitude < top ? magnitude : top;
  const int exponent = most(int(as_bits(magnitude) >> 23) - 127, least_exponent);
  return nearest(magnitude * as_float((127 + mantissa - exponent) << 23)) * as_float((127 + exponent - mantissa) << 23);
}

// MLX's quantizer and its inverse, as in quantize.rs in the core. The lanes of a group are neighbours.
KERNEL(requantize, Conversion, THREADS, 1) {
  admit_next_launch();
  wait_for_previous_launch();
  const float largest = p.global_scale ? load_float(F32, p.global_scale, 0) : 2688;
  const float boost = largest > 0 ? 2688 / largest : 1, factor = largest / 2688;
  for_each_index<THREADS>((p.count + 31) / 32 * 32, [&](u64 index) {
    u64 source, target;
    p.offsets(index < p.count ? index : 0, source, target);
    const float value = load_float(p.from, p.x, source);
    float peak = larger(larger(value, -value), 0);
    for (int distance = 1; distance < p.group; distance *= 2) peak = larger(peak, exchange(peak, distance));
    const float ratio = rounded(p.from, as_float(as_bits(peak) << 1 >> 1) / p.top);
    const u32 power = as_bits(ratio) <= 1 << 22 ? 1 << 22 : least((as_bits(ratio) + 0x7FFFFF) >> 23, 254) << 23;
    const float scale = p.has_global ? nearest_small(ratio * boost, 3, -6, 448) : as_float(power);
    const float element = scale == 0 ? 0 : ratio == 0 ? value : rounded(p.from, value / scale) * boost;
    // Only E2M1 drops the sign of a zero.
    const u32 sign = p.mantissa == 1 && element == 0 ? 0 : as_bits(element) & 0x80000000;
    const float magnitude = nearest_small(as_float(as_bits(element) << 1 >> 1), p.mantissa, p.least_exponent, p.top);
    const float unit = p.has_global ? scale * factor : p.to == F16 ? rounded(F16, scale) : scale;
    store_float(p.to, p.y, target, as_float(as_bits(magnitude) | sign) * unit, index < p.count);
  });
}

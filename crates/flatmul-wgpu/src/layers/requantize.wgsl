
// MLX's quantizer for small floats and its inverse, step for step as in the core's quantize.rs. A thread takes two elements.

#input x
#input global_scale
#output y

// The nearest finite small float. Only E2M1 drops the sign of a zero, and has no NaN.
fn nearest_small(value: f32, mantissa: i32, least_exponent: i32, top: f32) -> f32 {
  if mantissa > 1 && magnitude(value) > INFINITY { return value; }
  let size = min(magnitude(value), magnitude(top));
  let step = max(i32(size >> 23) - 127, least_exponent) - mantissa;
  let nearest = round(from_bits(size) * power_of_two(-step)) * power_of_two(step);
  let signless = mantissa == 1 && (size == 0 || magnitude(value) > INFINITY);
  return from_bits(magnitude(nearest) | select(bitcast<u32>(value) & SIGN, 0u, signless));
}

// E8M0 rounds up.
fn stored_scale(scale: f32) -> f32 {
  if p.e4m3_scales == 1 { return nearest_small(scale, 3, -6, 448.0); }
  return from_bits(select(min((magnitude(scale) + 0x7FFFFF) >> 23, 254u) << 23, 0x400000u, magnitude(scale) <= 0x400000));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let row = thread_number(thread) / (p.columns / 2);
  let column = thread_number(thread) % (p.columns / 2) * 2;
  if row >= p.rows { return; }
  var boost = 1.0;
  var factor = 1.0;
  if global_scale_kind() != 0 {
    let largest = global_scale_load(global_scale_row(0, 0, 0));
    boost = select(1.0, quotient(2688.0, largest), largest > 0);
    factor = quotient(largest, 2688.0);
  }
  var largest = 0u;
  for (var i = 0u; i < p.group; i++) {
    let size = magnitude(x_load(x_row(0, 0, row) + column / p.group * p.group + i));
    if size <= INFINITY { largest = max(largest, size); }
  }
  let ratio = rounded(x_kind(), quotient(from_bits(largest), p.top));
  var scale = stored_scale(product(ratio, boost));
  var divisor = scale;
  // An infinity overflows the exponent of E8M0.
  if p.e4m3_scales == 0 && largest == INFINITY {
    scale = stored_scale(select(0.0, 2.0, x_kind() == F32));
    divisor = 0.0;
  }
  var unit = product(scale, factor);
  if p.e4m3_scales == 0 && x_kind() == F16 { unit = rounded(F16, unit); }
  var pair = vec2(0.0);
  for (var i = 0u; i < 2; i++) {
    var element = x_load(x_row(0, 0, row) + column + i);
    if magnitude(ratio) != 0 { element = product(rounded(x_kind(), quotient(element, divisor)), boost); }
    if magnitude(scale) == 0 { element = 0.0; }
    pair[i] = product(nearest_small(element, p.mantissa, p.least_exponent, p.top), unit);
  }
  y_store_pair(y_row(0, 0, row) + column, pair, true);
}

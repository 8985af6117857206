
// Products and quotients with the host's bits, in integers. WGSL's own division may be off by 2.5 in the last place, its
// products may be fused with a sum, and subnormals may be lost.

// `digits * 2^exponent`
struct Parts {
  digits: u32,
  exponent: i32,
}

// Of a finite magnitude that is not 0. There are 24 digits.
fn parts_of(size: u32) -> Parts {
  let digits = (size & 0x7FFFFF) | select(0u, 0x800000u, size >= 0x800000);
  let lift = 23 - firstLeadingBit(digits);
  return Parts(digits << lift, i32(max(size >> 23, 1u)) - 150 - i32(lift));
}

// The nearest magnitude, for 27 or 28 digits of which the last is set if any was cut off.
fn nearest_to(parts: Parts) -> u32 {
  let biased = max(i32(firstLeadingBit(parts.digits)) + parts.exponent + 127, 1);
  let steps = shift_to_even(parts.digits, u32(min(biased - 150 - parts.exponent, 31)));
  return min((u32(min(biased, 256) - 1) << 23) + steps, INFINITY);
}

// Gives a result its sign, or replaces it if an operand was zero or not finite.
fn completed(a: f32, b: f32, vanishes: bool, explodes: bool, size: u32) -> f32 {
  let sign = (bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN;
  let undefined = (vanishes && explodes) || max(magnitude(a), magnitude(b)) > INFINITY;
  return from_bits(select(sign | select(select(size, 0u, vanishes), INFINITY, explodes), opaque(NAN), undefined));
}

fn product(a: f32, b: f32) -> f32 {
  let sizes = vec2(magnitude(a), magnitude(b));
  let x = parts_of(max(sizes.x, 1u));
  let y = parts_of(max(sizes.y, 1u));
  let upper = vec2(x.digits, y.digits) >> vec2(12u);
  let lower = vec2(x.digits, y.digits) & vec2(0xFFFu);
  let middle = dot(upper, lower.yx) + ((lower.x * lower.y) >> 12);
  let cut = ((lower.x * lower.y) & 0xFFF) | (middle & 0xFF);
  let digits = (((upper.x * upper.y) << 4) + (middle >> 8)) | u32(cut != 0);
  let size = nearest_to(Parts(digits, x.exponent + y.exponent + 20));
  return completed(a, b, any(sizes == vec2(0u)), any(sizes == vec2(INFINITY)), size);
}

fn quotient(a: f32, b: f32) -> f32 {
  let sizes = vec2(magnitude(a), magnitude(b));
  let x = parts_of(max(sizes.x, 1u));
  let y = parts_of(max(sizes.y, 1u));
  var digits = 0u;
  var rest = x.digits;
  // Seven digits at a time, which is what 32 bits have room for.
  for (var i = 0; i < 4; i++) {
    rest <<= select(7u, 6u, i == 0);
    digits = (digits << 7) + rest / y.digits;
    rest %= y.digits;
  }
  let size = nearest_to(Parts(digits | u32(rest != 0), x.exponent - y.exponent - 27));
  return completed(a, b, sizes.x == 0 || sizes.y == INFINITY, sizes.x == INFINITY || sizes.y == 0, size);
}

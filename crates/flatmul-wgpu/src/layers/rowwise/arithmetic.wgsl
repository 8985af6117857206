
// The operations of row-wise functions. `Op` in the core says what each means.
//
// Metal compiles with fast math, under which it may reorder or join operations, and assume that no value is a NaN or
// infinite. So every result is `pinned`, which keeps the order that was written. Comparisons and
// special values go by the bits.

fn float_of(bits: u32) -> f32 { return from_bits(opaque(bits)); }
fn integer_of(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn bool_of(bits: u32) -> bool { return bits != 0; }

fn is_nan(a: f32) -> bool { return magnitude(a) > INFINITY; }
fn is_negative(a: f32) -> bool { return bitcast<u32>(a) >= opaque(SIGN); }
// Integers in the order of the floats. Both zeros give 0.
fn order_of(a: f32) -> i32 { return select(i32(magnitude(a)), -i32(magnitude(a)), is_negative(a)); }

fn op_neg(a: f32) -> f32 { return float_of(bitcast<u32>(a) ^ SIGN); }
fn op_abs(a: f32) -> f32 { return float_of(magnitude(a)); }
fn op_round(a: f32) -> f32 { return pinned(round(a)); }
fn op_add(a: f32, b: f32) -> f32 { return pinned(a + b); }
fn op_sub(a: f32, b: f32) -> f32 { return pinned(a - b); }
fn op_mul(a: f32, b: f32) -> f32 { return pinned(a * b); }
fn op_mul_add(a: f32, b: f32, c: f32) -> f32 { return pinned(fma(a, b, c)); }
fn op_less(a: f32, b: f32) -> bool { return !is_nan(a) && !is_nan(b) && order_of(a) < order_of(b); }
fn op_equal(a: f32, b: f32) -> bool { return !is_nan(a) && order_of(a) == order_of(b); }
fn op_min(a: f32, b: f32) -> f32 { return select(a, b, is_nan(a) || op_less(b, a)); }
fn op_max(a: f32, b: f32) -> f32 { return select(a, b, is_nan(a) || op_less(a, b)); }

// A driver may multiply by the reciprocal, which it flushes to zero if the divisor is above 2^126.
fn op_div(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, magnitude(b) > 0x7E800000);
  return pinned(op_mul(a, scale) / op_mul(b, scale));
}

// A driver may multiply by the reciprocal root, which gives a NaN for zero and for infinity.
fn op_sqrt(a: f32) -> f32 {
  if magnitude(a) < 0x800000 { return float_of(bitcast<u32>(a) & SIGN); }
  if is_negative(a) { return float_of(NAN); }
  return select(pinned(sqrt(a)), a, magnitude(a) >= INFINITY);
}

fn op_integer_add(a: i32, b: i32) -> i32 { return a + b; }
fn op_integer_sub(a: i32, b: i32) -> i32 { return a - b; }
fn op_integer_mul(a: i32, b: i32) -> i32 { return a * b; }
fn op_integer_div(a: i32, b: i32) -> i32 { return select(a / b, 0, b == 0); }
fn op_integer_and(a: i32, b: i32) -> i32 { return a & b; }
fn op_integer_xor(a: i32, b: i32) -> i32 { return a ^ b; }
fn op_integer_less(a: i32, b: i32) -> bool { return a < b; }
fn op_integer_equal(a: i32, b: i32) -> bool { return a == b; }
fn op_to_float(a: i32) -> f32 { return pinned(f32(a)); }
fn op_to_integer(a: f32) -> i32 {
  if is_nan(a) { return 0; }
  return select(i32(a), bitcast<i32>(select(~SIGN, SIGN, is_negative(a))), magnitude(a) >= 0x4F000000);
}

fn op_and(a: bool, b: bool) -> bool { return a && b; }
fn op_or(a: bool, b: bool) -> bool { return a || b; }
fn op_not(a: bool) -> bool { return !a; }

// A power of two times the exponential of a small rest. The first part of ln 2 is short enough for its
// multiples to be exact.
fn op_exp(a: f32) -> f32 {
  if is_nan(a) { return a; }
  if op_less(88.7228, a) { return float_of(INFINITY); }
  if op_less(a, -87.3365) { return float_of(0u); }
  let twos = op_round(a * LOG2_E);
  let rest = op_mul_add(twos, 2.12194440e-4, op_mul_add(twos, -0.693359375, a));
  let half = i32(twos) >> 1;
  return op_mul(op_mul(pinned(exp2(rest * LOG2_E)), power_of_two(half)), power_of_two(i32(twos) - half));
}

// The exponential of a negative number cannot overflow.
fn op_sigmoid(a: f32) -> f32 {
  let small = op_exp(op_neg(op_abs(a)));
  return pinned(select(1.0, small, is_negative(a)) / op_add(1.0, small));
}

// Near zero the quotient would cancel, so the Taylor series takes over.
fn op_tanh(a: f32) -> f32 {
  if op_less(op_abs(a), 0.25) {
    let z = op_mul(a, a);
    return op_mul(a, pinned(fma(fma(fma(fma(62.0 / 2835, z, -17.0 / 315), z, 2.0 / 15), z, -1.0 / 3), z, 1.0)));
  }
  let power = op_exp(op_mul(op_abs(a), -2.0));
  return float_of(bitcast<u32>(op_sub(1.0, power) / op_add(1.0, power)) | (bitcast<u32>(a) & SIGN));
}

// ln(1 + a) for a from -0.3 to 0.42, as twice the area hyperbolic tangent of a / (2 + a).
fn ln_near_one(a: f32) -> f32 {
  let s = pinned(a / op_add(2.0, a));
  let z = op_mul(s, s);
  return op_mul(s, pinned(fma(fma(fma(fma(2.0 / 9, z, 2.0 / 7), z, 2.0 / 5), z, 2.0 / 3), z, 2.0)));
}

fn op_ln(a: f32) -> f32 {
  let size = magnitude(a);
  if size == 0 { return float_of(SIGN | INFINITY); }
  if is_negative(a) { return float_of(NAN); }
  if size >= INFINITY { return a; }
  // A subnormal's bits count units of 2^-149. The power of two leaves a factor between the roots of 1/2 and of 2.
  let bits = select(i32(size), bitcast<i32>(f32(size)), size < 0x800000);
  let twos = (bits - 0x3F3504F3) >> 23;
  let factor = float_of(u32(bits - twos * 0x800000));
  return op_mul_add(f32(twos - select(0, 149, size < 0x800000)), LN_2, ln_near_one(op_sub(factor, 1.0)));
}

fn op_ln1p(a: f32) -> f32 {
  if op_less(op_abs(a), 0.29) { return ln_near_one(a); }
  return op_ln(op_add(1.0, a));
}

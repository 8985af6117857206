
// The operations of row-wise functions. `Op` in the core says what each means.

constexpr float LN_2 = 0.693147182f;

DEVICE float float_of(u32 bits) { return as_float(bits); }
DEVICE int integer_of(u32 bits) { return bits; }
DEVICE bool bool_of(u32 bits) { return bits; }
template <class Value>
DEVICE Value select(Value no, Value yes, bool condition) {
  return condition ? yes : no;
}

DEVICE float op_neg(float a) { return -a; }
DEVICE float op_abs(float a) { return as_float(as_bits(a) & 0x7FFFFFFF); }
DEVICE float op_sqrt(float a) { return square_root(a); }
DEVICE float op_round(float a) { return nearest(a); }
DEVICE float op_add(float a, float b) { return a + b; }
DEVICE float op_sub(float a, float b) { return a - b; }
DEVICE float op_mul(float a, float b) { return a * b; }
DEVICE float op_div(float a, float b) { return a / b; }
DEVICE float op_min(float a, float b) { return smaller(a, b); }
DEVICE float op_max(float a, float b) { return larger(a, b); }
DEVICE float op_mul_add(float a, float b, float c) { return fused(a, b, c); }
DEVICE bool op_less(float a, float b) { return a < b; }
DEVICE bool op_equal(float a, float b) { return a == b; }

DEVICE int op_integer_add(u32 a, u32 b) { return a + b; }
DEVICE int op_integer_sub(u32 a, u32 b) { return a - b; }
DEVICE int op_integer_mul(u32 a, u32 b) { return a * b; }
DEVICE int op_integer_div(int a, int b) { return b == 0 ? 0 : b == -1 ? op_integer_sub(0, a) : a / b; }
DEVICE int op_integer_and(int a, int b) { return a & b; }
DEVICE int op_integer_xor(int a, int b) { return a ^ b; }
DEVICE bool op_integer_less(int a, int b) { return a < b; }
DEVICE bool op_integer_equal(int a, int b) { return a == b; }
DEVICE float op_to_float(int a) { return a; }
DEVICE int op_to_integer(float a) { return a != a ? 0 : a >= 0x1p31f ? 0x7FFFFFFF : int(larger(a, -0x1p31f)); }

DEVICE bool op_and(bool a, bool b) { return a & b; }
DEVICE bool op_or(bool a, bool b) { return a | b; }
DEVICE bool op_not(bool a) { return !a; }

// The product with log2(e) is split, or its rounding would grow with the argument.
DEVICE float op_exp(float a) {
  const float exponent = a * LOG2_E, rest = fused(a, 1.92596299e-8f, fused(a, LOG2_E, -exponent));
  return power_of_two(exponent) * (a > -100 && a < 100 ? fused(rest, LN_2, 1) : 1);
}

DEVICE float op_sigmoid(float a) { return reciprocal(1 + op_exp(-a)); }

// Near zero the quotient would cancel, so the Taylor series takes over.
DEVICE float op_tanh(float a) {
  const float z = a * a, power = op_exp(-2 * op_abs(a)), far = (1 - power) * reciprocal(1 + power);
  const float series = fused(fused(fused(fused(62.f / 2835, z, -17.f / 315), z, 2.f / 15), z, -1.f / 3), z, 1);
  return op_abs(a) < 0.25f ? a * series : a < 0 ? -far : far;
}

// ln(1 + a) for a from -0.3 to 0.42, as twice the area hyperbolic tangent of a / (2 + a). The hardware's logarithm has
// an absolute error, which is too large near 1.
DEVICE float ln_near_one(float a) {
  const float s = a * reciprocal(2 + a), z = s * s;
  return s * fused(fused(fused(fused(2.f / 9, z, 2.f / 7), z, 2.f / 5), z, 2.f / 3), z, 2);
}

DEVICE float op_ln(float a) {
  const bool subnormal = op_abs(a) < 0x1p-126f;
  const float far = (logarithm(subnormal ? a * 0x1p23f : a) - (subnormal ? 23 : 0)) * LN_2;
  return a > 0.7f && a < 1.42f ? ln_near_one(a - 1) : far;
}

DEVICE float op_ln1p(float a) { return op_abs(a) < 0.29f ? ln_near_one(a) : op_ln(1 + a); }

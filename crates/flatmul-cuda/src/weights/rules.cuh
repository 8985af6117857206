
// The quantizers' arithmetic, step for step as in the core's affine.rs, quantize.rs and small.rs.

DEVICE float magnitude_of(float value) { return as_float(as_bits(value) << 1 >> 1); }

DEVICE float rounded(int type, float value) {
  return type == F32 ? value : widen(type, type == F16 ? round_pair<F16>(value, 0) : round_pair<BF16>(value, 0));
}

// The largest value of `lanes` neighbouring lanes.
DEVICE float largest_in(int lanes, float value) {
  for (int distance = 1; distance < lanes; distance *= 2) value = larger(value, exchange(value, distance));
  return value;
}

struct SmallFloat {
  int bits, mantissa, least_exponent;
  float top;

  DEVICE SmallFloat(int kind)
      : bits(kind == E2M1 ? 4 : 8),
        mantissa(kind == E2M1 ? 1 : kind == E4M3 ? 3 : 2),
        least_exponent(kind == E2M1 ? 0 : kind == E4M3 ? -6 : -14),
        top(kind == E2M1 ? 6 : kind == E4M3 ? 448 : 57344) {}

  DEVICE u32 encode(float value) const {
    if (bits == 8 && value != value) return 0x7F;
    const float magnitude = magnitude_of(value) < top ? magnitude_of(value) : top;
    const int exponent = most(int(as_bits(magnitude) >> 23) - 127, least_exponent);
    const int steps = nearest(magnitude * as_float((127 + mantissa - exponent) << 23));
    // Only E2M1 drops the sign of a zero.
    const u32 negative = bits == 4 ? value < 0 : as_bits(value) >> 31;
    return (((exponent - least_exponent) << mantissa) + steps) | negative << (bits - 1);
  }

  DEVICE float decode(u32 code) const {
    if (mantissa == 2) return f16_to_float(code << 8);
    const int rest = code & ((1 << (bits - 1)) - 1), raised = most(rest >> mantissa, 1) - 1;
    const float magnitude = (rest - (raised << mantissa)) * as_float((127 + raised + least_exponent - mantissa) << 23);
    return as_float((rest == 0x7F ? 0x7FC00000 : as_bits(magnitude)) | code >> (bits - 1) << 31);
  }
};

// A scale of E8M0 or of E4M3. E8M0 rounds up.
DEVICE u32 encode_scale(int kind, float scale) {
  if (kind == E4M3) return SmallFloat(E4M3).encode(scale);
  const u32 bits = as_bits(magnitude_of(scale));
  return bits <= 1 << 22 ? 0 : least((bits + 0x7FFFFF) >> 23, 254);
}

DEVICE float decode_scale(int kind, u32 byte) {
  return kind == E4M3 ? SmallFloat(E4M3).decode(byte) : as_float(byte << 23 | ((byte + 1) & 0xFE ? 0 : 1 << 22));
}

// MLX's rule for scales of one byte, from the ratio of a group's largest magnitude to the largest code.
struct Quotients {
  int type;
  float ratio, boost, scale;
  bool overflows;  // whether an infinity has overflowed the exponent of E8M0
  u32 byte;

  DEVICE Quotients(int type, int kind, float ratio, float boost) : type(type), ratio(rounded(type, ratio)), boost(boost) {
    overflows = kind == E8M0 && ratio == -minus_infinity();
    byte = overflows ? (type == F32 ? 128 : 0) : encode_scale(kind, this->ratio * boost);
    scale = decode_scale(kind, byte);
  }

  DEVICE float element(float value) const {
    return scale == 0 ? 0 : ratio == 0 ? value : rounded(type, value / (overflows ? 0 : scale)) * boost;
  }
};

// Stores a scale. A NaN keeps its sign, and has the bits to which MLX rounds it.
DEVICE void store_scale(int type, u64 array, u64 index, float scale, bool present) {
  const bool is_narrow_nan = type != F32 && scale != scale;
  store_float(type, array, index, scale, present && !is_narrow_nan);
  store_global<2>(present && is_narrow_nan, array + 2 * index, type == F16 ? as_bits(scale) >> 31 << 15 | 0x7D00 : 0x7FC0);
}

// MLX's affine rule. Each of `lanes` neighbouring lanes has eight elements of a group. Returns their codes.
DEVICE u64 quantize_affine(const float (&values)[8], int bits, int lanes, float& scale, float& bias) {
  float high = minus_infinity(), depth = minus_infinity();
  UNROLL for (int i = 0; i < 8; i++) high = larger(high, values[i]), depth = larger(depth, -values[i]);
  high = largest_in(lanes, high), depth = largest_in(lanes, depth);
  const float levels = (1 << bits) - 1, size = larger((high + depth) / levels, 1e-7f);
  const bool from_below = magnitude_of(depth) > magnitude_of(high);
  const float anchor = from_below ? -depth : high, step = from_below ? size : -size, steps = nearest(anchor / step);
  scale = steps == 0 ? step : anchor / steps, bias = steps == 0 ? 0 : anchor;
  if (bits == 1) {
    // The bias is the least element. Between 0.0 and -0.0 that is the earlier, which has the higher rank.
    int rank = 0;
    UNROLL for (int i = 7; i >= 0; i--)
      if (values[i] == 0) rank = 2 * (256 - 8 * (thread_index() % 32) - i) + (as_bits(values[i]) >> 31);
    rank = largest_in(lanes, rank);
    scale = size, bias = depth == 0 ? as_float(u32(rank) << 31) : -depth;
  }
  const bool is_constant = high == -depth;
  if (magnitude_of(anchor) == -minus_infinity() && (bits > 1 || is_constant))
    scale = as_float(bits > 1 && is_constant ? 0x7FC00000 : 0xFFC00000);
  u64 codes = 0;
  UNROLL for (int i = 0; i < 8; i++) {
    const float level = larger((values[i] - bias) / scale, 0);
    codes |= u64(u32(nearest(level < levels ? level : levels))) << i * bits;
  }
  return codes;
}

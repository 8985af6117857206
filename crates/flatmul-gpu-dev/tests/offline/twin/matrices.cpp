
// 16-bit floats, and a warp's matrix instructions.

#include <cmath>

float half_to_float(Type type, u32 bits) {
  if (type == BF16) return as_float(bits << 16);
  const u32 sign = (bits & 0x8000) << 16, rest = (bits & 0x7FFF) << 13;
  return (bits & 0x7C00) == 0x7C00 ? as_float(sign | 0x7F800000 | rest) : as_float(sign | rest) * 0x1p112f;
}

u32 round_to_half(Type type, double value) {
  if (std::isnan(value)) return 0x7FFF;
  const int mantissa = type == F16 ? 10 : 7, lowest = type == F16 ? -14 : -126, infinity = type == F16 ? 0x7C00 : 0x7F80;
  const double size = std::min(std::fabs(value), 0x1p128);
  const int exponent = std::max(std::ilogb(size), lowest);
  const int bits = ((exponent - lowest) << mantissa) + int(std::nearbyint(std::ldexp(size, mantissa - exponent)));
  return std::min(bits, infinity) | std::signbit(value) << 15;
}

void load_matrices(u32* w, u32 address, bool transposed) {
  const Offer* rows = share({address});
  const int lane = self->index % 32;
  const auto element = [&](int tile, int row, int column) {
    if (transposed) std::swap(row, column);
    return u32(static_cast<u16*>(shared_bytes(rows[8 * tile + row][0], 16, 16))[column]);
  };
  for (int i = 0; i < 4; i++) w[i] = element(i, lane / 4, lane % 4 * 2) | element(i, lane / 4, lane % 4 * 2 + 1) << 16;
}

// Sixteen elements along K.
using Line = std::array<float, 16>;

// The line that four lanes hold in two of their registers.
static Line line_of(Type type, const Offer* lanes, int first_half, int second_half) {
  Line line;
  for (int k = 0; k < 16; k++) line[k] = half_to_float(type, lanes[k % 8 / 2][k < 8 ? first_half : second_half] >> k % 2 * 16);
  return line;
}

static void add_product(float& sum, const Line& a, const Line& b) {
  double exact = sum;
  for (int k = 0; k < 16; k++) exact += double(a[k]) * b[k];
  sum = exact;
}

void warp_mma(Type type, float* d, const u32* a, const u32* b) {
  const Offer* lanes = share({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int lane = self->index % 32;
  const Line rows[2] = {line_of(type, lanes + lane / 4 * 4, 0, 2), line_of(type, lanes + lane / 4 * 4, 1, 3)};
  for (int i = 0; i < 2; i++) {
    const Line column = line_of(type, lanes + (lane % 4 * 2 + i) * 4, 4, 5);
    for (int row = 0; row < 2; row++) add_product(d[2 * row + i], rows[row], column);
  }
}

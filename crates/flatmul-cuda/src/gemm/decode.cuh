
// Reads prepared weights. layout.rs draws the layout, and arithmetic.rs chooses the FORM.
//
// Settings: BITS, GROUP (0 for dense weights), STORED (the type of the scales, or of dense weights).

constexpr int TILE_ROWS = 64, UNIT_K = 128, SLAB_K = 64;
constexpr int SLAB_CODE_BYTES = 512 * BITS;
constexpr int UNIT_GROUPS = GROUP ? UNIT_K / most(GROUP, 1) : 0, SLAB_GROUPS = divide_up(UNIT_GROUPS, 2);
constexpr int AFFINE_WORDS = size_of(STORED);  // two scales and two biases
constexpr int UNIT_BYTES = 2 * SLAB_CODE_BYTES + UNIT_GROUPS * 32 * AFFINE_WORDS * 4;

// How a pair of weights becomes a pair of 16-bit operands.
enum Form {
  STORED_AS_IS,  // dense weights of the operands' type
  SUBNORMAL,     // a masked code is read as a subnormal, and one multiply-add makes the weight
  OFFSET,        // a code is set into the mantissa of 1024, which one more multiply-add removes
  THROUGH_F32,   // any weights: computed in f32, then rounded
};

// Weights are decoded in units of a power of two. Mirrors `Unit` in arithmetic.rs.
struct Unit {
  float size, inverse;
  u32 halves;  // in f16: 512 times the inverse, and the inverse
};

// One thread's share of 64 rows by 64 columns: sixteen pairs of neighbours in two rows. Pair `i` is register
// i % 4 of the matrix instruction's fragment for step i / 4, and lies in the thread's row i % 2.
struct Slab {
  u32 codes[BITS];
  u32 affine[most(SLAB_GROUPS, 1)][AFFINE_WORDS];

  // `read(words, offset, count)` loads 1, 2 or 4 words of the unit.
  template <class Read>
  DEVICE void load(int slab, int thread, Read read) {
    const int base = slab * SLAB_CODE_BYTES;
    UNROLL for (int i = 0; i < BITS / 4; i++) read(codes + 4 * i, base + i * 2048 + thread * 16, 4);
    if constexpr (BITS & 2) read(codes + BITS / 4 * 4, base + BITS / 4 * 2048 + thread * 8, 2);
    if constexpr (BITS & 1) read(codes + BITS - 1, base + (BITS - 1) * 512 + thread * 4, 1);
    UNROLL for (int i = 0; i < SLAB_GROUPS; i++) {
      const int group = slab * UNIT_GROUPS / 2 + i;
      read(affine[i], 2 * SLAB_CODE_BYTES + (group * 32 + thread / 4) * AFFINE_WORDS * 4, AFFINE_WORDS);
    }
  }

  DEVICE void load_from_shared(u32 unit, int slab, int thread) {
    load(slab, thread, [&](u32* words, int offset, int count) {
      count == 4   ? load_shared<4>(words, unit + offset)
      : count == 2 ? load_shared<2>(words, unit + offset)
                   : load_shared<1>(words, unit + offset);
    });
  }

  // Codes of up to four bits come down two pairs to a shift; the second then lies this many bits up.
  static constexpr int SHIFTED_BITS = BITS <= 4 ? 2 * BITS : BITS;
  static DEVICE constexpr int lift(int pair) { return BITS <= 4 ? pair % 2 * BITS : 0; }
  static DEVICE constexpr u32 mask(int pair) { return ((1u << least(BITS, 8)) - 1) * 0x10001 << lift(pair); }

  // A word that has the pair's codes `raise` bits above `mask`, and other codes around them.
  DEVICE u32 aligned(int pair, int raise = 0) const {
    const int start = pair * BITS - lift(pair), word = start / 16, shift = start % 16 - raise;
    if (shift < 0) return codes[word] << -shift;
    if (start % 16 + SHIFTED_BITS <= 16) return codes[word] >> shift;
    return select_bits((0xFFFF >> shift) * 0x10001u, codes[word] >> shift, codes[word + 1] << (16 - shift));
  }

  DEVICE u32 masked(int pair, int raise = 0) const {
    return BITS == 8 && pair % 2 ? pick_bytes(codes[pair / 2], 0, 0x4341) : aligned(pair, raise) & mask(pair) << raise;
  }

  DEVICE const u32* group_of(int pair) const { return affine[pair * SLAB_GROUPS / 16]; }

  // The scale (0) or the bias (1) of a pair.
  DEVICE float parameter(int pair, int which) const {
    if constexpr (STORED == F32) return as_float(group_of(pair)[2 * which + pair % 2]);
    return widen(STORED, group_of(pair)[which], pair % 2);
  }

  // The code, or the dense value, of one weight.
  DEVICE float element(int pair, bool high) const {
    if constexpr (BITS == 32) {
      return as_float(pick_bytes(codes[2 * pair], codes[2 * pair + 1], high ? 0x7632 : 0x5410));
    } else if constexpr (BITS == 16) {
      return widen(STORED, codes[pair], high);
    } else {
      // Set into the mantissa of a power of two at which the code's lowest bit is worth 1.
      const u32 power = (127 + 23 - lift(pair)) << 23;
      return as_float(pick_bytes(masked(pair), power, high ? 0x7632 : 0x7610)) - as_float(power);
    }
  }

  DEVICE float weight(int pair, bool high) const {
    return GROUP ? fused(element(pair, high), parameter(pair, 0), parameter(pair, 1)) : element(pair, high);
  }

  // A pair of weights over `unit`, rounded once to KIND. In bf16, the form decides the unit.
  template <Type KIND, Form HOW>
  DEVICE u32 operands(int pair, const Unit& unit) const {
    constexpr u32 MINUS_ZEROS = 0x80008000;
    if constexpr (HOW == STORED_AS_IS) {
      return codes[pair];
    } else if constexpr (HOW == SUBNORMAL && KIND == F16) {
      // The lowest eleven bits of an f16 count in steps of 2^-24. Codes at the top of those leave scales most room.
      constexpr int RAISE = BITS < 8 ? 11 - SHIFTED_BITS : 0;
      const u32 scaled = fused_pair<F16>(group_of(pair)[0], splat(unit.halves, false), MINUS_ZEROS);
      const u32 scales = fused_pair<F16>(scaled, (30 - RAISE - lift(1)) << 26 | (30 - RAISE) << 10, MINUS_ZEROS);
      const u32 biases = fused_pair<F16>(group_of(pair)[1], splat(unit.halves, true), MINUS_ZEROS);
      return fused_pair<F16>(masked(pair, RAISE), splat(scales, pair % 2), splat(biases, pair % 2));
    } else if constexpr (HOW == SUBNORMAL) {
      // The masked code q is the bf16 q * 2^(lift - 133). So scales go up by 2^(127 - lift), for a unit of 64.
      const u32 scales = fused_pair<BF16>(group_of(pair)[0], (254 - lift(1)) << 23 | 254 << 7, MINUS_ZEROS);
      const u32 biases = fused_pair<BF16>(group_of(pair)[1], ((127 - 6) << 7) * 0x10001, MINUS_ZEROS);
      return fused_pair<BF16>(masked(pair), splat(scales, pair % 2), splat(biases, pair % 2));
    } else if constexpr (HOW == OFFSET) {
      const u32 raised = select_bits(mask(pair), aligned(pair), 0x64006400);
      const u32 down = ((15 - lift(pair)) << 10) * 0x10001u, back = (0x8000 | (25 - lift(pair)) << 10) * 0x10001u;
      const u32 levels = fused_pair<F16>(raised, down, back);
      return fused_pair<F16>(levels, splat(group_of(pair)[0], pair % 2), splat(group_of(pair)[1], pair % 2));
    } else if constexpr (KIND == F16) {
      return round_pair<F16>(weight(pair, false) * unit.inverse, weight(pair, true) * unit.inverse);
    } else {
      return round_pair<BF16>(weight(pair, false), weight(pair, true));
    }
  }
};

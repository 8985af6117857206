
// Reads prepared weights. layout.rs draws the layout, and arithmetic.rs chooses the FORM.
//
// Settings:
//   BITS, CODE   the width and the kind of an element
//   TABLE_WORDS  the bytes that TABLED codes index: distances up from PIVOT, or down for the first eight if it FALLS
//   ZERO         the integer, or the table's byte, that stands for zero: 0 or a power of two
//   GROUP        0 for dense weights
//   SCALE        the kind of the scales and biases. Those of E4M3 come with a factor for each row
//   STORED       the type of dense weights, or of scales that are FLOATS
//   IN_ITEM      how many integers of NESTED scales share a byte, and NESTED_STEP what 1 is worth in them
//   SIDES        1 with scales, and 2 with biases too
//   POINTS       whether zero points lie in the place of biases
//   ACROSS       whether groups run along N
//   SPAN         otherwise, the columns of a record
//   BY_QUADS     whether the four lanes that have the same two rows share out the work on NESTED scales in groups of 32

constexpr int TILE_ROWS = 64, UNIT_K = 128, SLAB_K = 64, RUN = most(GROUP, 1);
constexpr int SLAB_CODE_BYTES = 512 * BITS, CODE_BYTES = 2 * SLAB_CODE_BYTES;
constexpr int SCALE_SIZE = SCALE == FLOATS ? size_of(STORED) : 1, LEAD_WORDS = SCALE == NESTED;
// Of one side in a record, and of the part of that which one slab needs.
constexpr int SIDE_WORDS = ACROSS ? SCALE_SIZE : LEAD_WORDS + SPAN / RUN / IN_ITEM * SCALE_SIZE / 2;
constexpr int HELD_WORDS = SCALE == NESTED ? 1 + SLAB_K / RUN / IN_ITEM / 2 : SIDE_WORDS;
constexpr int RECORD_BYTES = 4 * SIDES * SIDE_WORDS, SLAB_RECORDS = ACROSS ? 1 : divide_up(SLAB_K, SPAN);
constexpr int SIDE_BYTES = (ACROSS ? divide_up(TILE_ROWS, RUN) : UNIT_K / SPAN) * 32 * RECORD_BYTES;
constexpr int UNIT_BYTES = CODE_BYTES + SIDE_BYTES;
constexpr u32 MINUS_ZEROS = 0x80008000;
// Once a table's bytes are looked up, they are decoded as codes of eight bits are.
constexpr int WIDTH = CODE == TABLED ? 8 : BITS;
constexpr bool WHOLE_CODES = CODE == INTEGER || CODE == TABLED;
constexpr bool PAIRS_IN_BYTES = CODE == TABLED && BITS == 4;
constexpr int ZERO_POWER = ZERO > 1 ? WIDTH - 1 : 0;
// Whether two tiles share their records. Those then follow the first's codes, and precede the second's.
constexpr bool TWINS = ACROSS && GROUP > TILE_ROWS;

DEVICE u64 unit_offset(int tile, int units, int unit) {
  if (TWINS) return (u64(tile / 2) * units + unit) * (CODE_BYTES + UNIT_BYTES) + tile % 2 * CODE_BYTES;
  return (u64(tile) * units + unit) * UNIT_BYTES;
}

// Moves the small floats at bit `lift` of each half into the same fields of a KIND, whose exponent is wider.
template <Type KIND, Number SMALL>
DEVICE u32 spread(u32 codes, int lift = 0) {
  constexpr int MANTISSA = SMALL == E2M1 ? 1 : SMALL == E4M3 ? 3 : 2, SHIFT = (KIND == F16 ? 10 : 7) - MANTISSA;
  constexpr u32 SIGN = 1 << (SHIFT + (SMALL == E2M1 ? 3 : 7));
  // The addition carries a sign up to the top.
  return ((codes << (SHIFT - lift)) + (0x8000 - SIGN) * 0x10001) & (0x8000 + SIGN - 1) * 0x10001;
}

template <Number SMALL>
DEVICE float small_float(u32 codes, int lift, bool high) {
  u32 halves = spread<F16, SMALL>(codes, lift);
  if (SMALL == E4M3) halves |= ((halves & 0x3F803F80) + 0x00800080) & 0x40004000;  // a NaN fills the exponent
  return widen(F16, halves, high) * (SMALL == E2M1 ? 16384 : SMALL == E4M3 ? 256 : 1);
}

struct Unit { FIELDS_OF_Unit; };

// One thread's share of 64 rows by 64 columns: sixteen pairs of neighbours in two rows. Pair `i` is register
// i % 4 of the matrix instruction's fragment for step i / 4, and lies in the thread's row i % 2.
// The unit lies in shared memory if an Address is a u32.
template <class Address>
struct Slab {
  u32 codes[BITS];
  u32 records[SLAB_RECORDS][most(SIDES * HELD_WORDS, 1)];
  Address first_record;
  u32 from_quads[4][SIDES == 2 ? 2 : 1];  // what `share_out` found for each group and row

  template <int COUNT>
  static DEVICE void read(u32* words, Address from) {
    if constexpr (sizeof(Address) == 8) {
      UNROLL for (int i = 0; i < COUNT; i++) words[i] = load_global<4>(from + 4 * i);
    } else {
      UNROLL for (int i = 0; i < COUNT; i += 4) load_shared<least(COUNT, 4)>(words + i, from + 4 * i);
    }
  }

  // With several PARTS, the unit has only one part of the threads, and each of its planes is that much shorter.
  template <int PARTS = 1>
  DEVICE void load(Address unit, int tile, int slab, int thread) {
    static_assert(PARTS == 1 || !ACROSS, "records along N serve the threads of every part");
    constexpr int PLANE = 512 / PARTS, RECORDS = 32 / PARTS;
    const bool second = TWINS && tile % 2;
    const Address base = unit + (second ? SIDE_BYTES : 0) + slab * BITS * PLANE;
    UNROLL for (int i = 0; i < BITS / 4; i++) read<4>(codes + 4 * i, base + i * 4 * PLANE + thread * 16);
    if constexpr (BITS & 2) read<2>(codes + BITS / 4 * 4, base + BITS / 4 * 4 * PLANE + thread * 8);
    if constexpr (BITS & 1) read<1>(codes + BITS - 1, base + (BITS - 1) * PLANE + thread * 4);
    const int record =
        ACROSS ? thread / 2 / RUN * 32 + slab * 16 + thread % 4 : slab * SLAB_K / SPAN * RECORDS + thread / 4;
    first_record = unit + (second ? 0 : CODE_BYTES / PARTS) + record * RECORD_BYTES;
    if constexpr (SCALE == NESTED) {
      UNROLL for (int i = 0; i < SIDES * HELD_WORDS; i++) {
        const int word = i % HELD_WORDS, skipped = word ? slab * (HELD_WORDS - 1) : 0;
        read<1>(records[0] + i, first_record + 4 * (i / HELD_WORDS * SIDE_WORDS + word + skipped));
      }
    } else if constexpr (SIDES > 0 && !ACROSS) {
      UNROLL for (int i = 0; i < SLAB_RECORDS; i++)
        read<SIDES * SIDE_WORDS>(records[i], first_record + i * RECORDS * RECORD_BYTES);
    }
  }

  // Comes before the use of a pair. Scales for every column would take too many registers to be loaded at once.
  DEVICE void reach(int pair) {
    if constexpr (ACROSS)
      if (pair % 4 == 0) read<SIDES * SIDE_WORDS>(records[0], first_record + pair * RECORD_BYTES);
  }

  // Word `i` of the codes at their WIDTH.
  DEVICE u32 widened(int i) const {
    constexpr u32 TABLE[4] = {TABLE_WORDS}, PIVOTS = (ZERO + PIVOT) * 0x01010101u;
    if constexpr (CODE != TABLED) {
      return codes[i];
    } else if constexpr (BITS == 1) {
      // The product moves the second bit of each half up by seven.
      const u32 bits = (codes[0] >> 2 * i & 0x00030003) * 0x81 & 0x01010101;
      return PIVOTS + (TABLE[0] & 0xFF) * 0x01010101 + bits * ((TABLE[0] >> 8 & 0xFF) - (TABLE[0] & 0xFF));
    } else {
      // A pick reaches eight bytes. So each half of the table has its own, which gives zeros for the other half's codes.
      // The zero hides that the table is constant, or the assembler would copy a word of it to a register for every pick.
      const u32 four = codes[i / 2] >> i % 2 * 16, zero = afresh(thread_index()) >> 16;
      const u32 low = pick_bytes_or_zeros(TABLE[0] + zero, TABLE[1], four);
      const u32 high = pick_bytes_or_zeros(TABLE[2] + zero, TABLE[3], four ^ 0x8888);
      return FALLS ? PIVOTS + high - low : PIVOTS + high + low;
    }
  }

  // A pair's bytes from the table, each below a byte of `filler`.
  DEVICE u32 looked_up(int pair, u32 filler) const { return pick_bytes(widened(pair / 2), filler, 0x4140 + pair % 2 * 0x202); }

  // Codes of up to four bits come down two pairs to a shift; the second then lies this many bits up.
  static constexpr int SHIFTED_BITS = WIDTH <= 4 ? 2 * WIDTH : WIDTH;
  static DEVICE constexpr int lift(int pair) { return WIDTH <= 4 ? pair % 2 * WIDTH : 0; }
  static DEVICE constexpr u32 mask(int pair) { return ((1u << least(WIDTH, 8)) - 1) * 0x10001 << lift(pair); }

  // A word that has the pair's codes `raise` bits above `mask`, and other codes around them.
  DEVICE u32 aligned(int pair, int raise = 0) const {
    const int start = pair * WIDTH - lift(pair), word = start / 16, shift = start % 16 - raise;
    if (shift < 0) return widened(word) << -shift;
    if (start % 16 + SHIFTED_BITS <= 16) return widened(word) >> shift;
    return select_bits((0xFFFF >> shift) * 0x10001u, widened(word) >> shift, widened(word + 1) << (16 - shift));
  }

  DEVICE u32 masked(int pair, int raise = 0) const {
    if constexpr (PAIRS_IN_BYTES) return looked_up(pair, 0);
    return WIDTH == 8 && pair % 2 ? pick_bytes(widened(pair / 2), 0, 0x4341) : aligned(pair, raise) & mask(pair) << raise;
  }

  DEVICE const u32* side(int pair, int which) const { return records[pair * SLAB_RECORDS / 16] + which * HELD_WORDS; }

  static DEVICE float nested(float lead, signed char integer) { return (NESTED_STEP == 1 ? lead : lead * NESTED_STEP) * integer; }

  // The scale (0), or the bias or zero point (1), of one weight.
  DEVICE float parameter(int pair, bool high, int which) const {
    const int group = pair / 2 * 8 % least(SPAN, SLAB_K) / RUN;
    const int index = ACROSS ? pair % 4 / 2 * 2 + high : group / IN_ITEM * 2 + pair % 2;
    const u32* words = side(pair, which);
    if constexpr (SCALE == FLOATS)
      return STORED == F32 ? as_float(words[index]) : widen(STORED, words[index / 2], index % 2);
    const u32 byte = pick_bytes(words[LEAD_WORDS + index / 4], 0, 0x4440 + index % 4);
    // Byte 0 of E8M0 is a subnormal, and byte 255 a NaN.
    if constexpr (SCALE == E8M0) return as_float(byte << 23 | ((byte + 1) & 0xFE ? 0 : 1 << 22));
    if constexpr (SCALE == E4M3) return small_float<E4M3>(byte, 0, false);
    const float lead = widen(F16, words[0], pair % 2);
    if constexpr (IN_ITEM == 2) return lead * (as_float((byte >> group % 2 * 4 & 15) | 0x4B000000) - 8388608);
    return nested(lead, words[LEAD_WORDS + index / 4] >> index % 4 * 8);
  }

  // The code less its zero, or the dense value, of one weight.
  DEVICE float element(int pair, bool high) const {
    if constexpr (BITS == 32) {
      return as_float(pick_bytes(codes[2 * pair], codes[2 * pair + 1], high ? 0x7632 : 0x5410));
    } else if constexpr (BITS == 16) {
      return widen(STORED, codes[pair], high);
    } else if constexpr (!WHOLE_CODES) {
      return small_float<CODE>(masked(pair), lift(pair), high);
    } else {
      // Set into the mantissa of a power of two at which the code's lowest bit is worth 1.
      const u32 power = (127 + 23 - lift(pair)) << 23;
      const float raised = as_float(pick_bytes(masked(pair), power, high ? 0x7632 : 0x7610));
      if constexpr (POINTS) return raised - (as_float(power) + parameter(pair, high, 1));
      else return raised - (as_float(power) + ZERO);
    }
  }

  DEVICE float weight(int pair, bool high) const {
    if constexpr (SIDES == 2 && !POINTS) return fused(element(pair, high), parameter(pair, high, 0), parameter(pair, high, 1));
    return SIDES ? element(pair, high) * parameter(pair, high, 0) : element(pair, high);
  }

  // The word that has a pair's 16-bit scales (0) or biases (1): those of both columns, or else of both rows.
  DEVICE u32 word(int pair, int which) const { return side(pair, which)[ACROSS ? pair % 4 / 2 : 0]; }

  // Such a word as KIND.
  template <Type KIND>
  static DEVICE u32 recast(u32 two) {
    return STORED == KIND ? two : round_pair<KIND>(widen(STORED, two, false), widen(STORED, two, true));
  }

  // Such a word, from f32. `value` takes a pair and one of its halves.
  template <Type KIND, class Value>
  static DEVICE u32 rounded_word(int pair, Value value) {
    if (ACROSS) return round_pair<KIND>(value(pair & ~1, false), value(pair & ~1, true));
    return round_pair<KIND>(value(pair & ~1, false), value(pair | 1, false));
  }

  // Such a word of scales, as bf16. They are finite, and the least E8M0 counts as zero.
  DEVICE u32 bf16_scales(int pair) const {
    if constexpr (SCALE == FLOATS || SCALE == NESTED)
      return rounded_word<BF16>(pair, [&](int pair, bool high) { return parameter(pair, high, 0); });
    const int half = ACROSS ? pair % 4 / 2 : pair / 2 * 8 % SPAN / RUN;
    const u32 bytes = pick_bytes(*side(pair, 0), 0, 0x4140 + 0x202 * half);
    if constexpr (SCALE == E8M0) return bytes << 7;
    return fused_pair<BF16>(spread<BF16, E4M3>(bytes), ((127 + 120) << 7) * 0x10001, MINUS_ZEROS);
  }

  // From such a word to the pair's own two numbers, times the factor of its row.
  template <Type KIND>
  static DEVICE u32 scaled(int pair, u32 two, u32 factors) {
    if (ACROSS) return fused_pair<KIND>(two, splat(factors, pair % 2), MINUS_ZEROS);
    return splat(fused_pair<KIND>(two, factors, MINUS_ZEROS), pair % 2);
  }

  // A pair's integer codes plus `offsets`, exactly. In bf16 the codes count over 64. In f16 they count from 1024 >> lift.
  template <Type KIND>
  DEVICE u32 shifted(int pair, u32 offsets) const {
    if constexpr (KIND == BF16) return fused_pair<BF16>(masked(pair), ((254 - lift(pair)) << 7) * 0x10001u, offsets);
    const u32 raised = PAIRS_IN_BYTES ? looked_up(pair, 0x64) : select_bits(mask(pair), aligned(pair), 0x64006400);
    return fused_pair<F16>(raised, ((15 - lift(pair)) << 10) * 0x10001, offsets);
  }

  // The code whose weight is nearest to zero, where a row's group has a bias or a zero point.
  DEVICE float zero_code(int pair) const {
    if constexpr (POINTS) return parameter(pair, false, 1);
    return zero_code(parameter(pair, false, 0), parameter(pair, false, 1));
  }

  static DEVICE float zero_code(float scale, float bias) {
    // Adding 2^23 rounds to an integer. Clamping and rounding in multiply-adds spares the slower units, which decode.
    constexpr float TOP = (1 << least(BITS, 8)) - 1, WHOLE = 8388608;
    return fused(saturate(bias * reciprocal(scale * -TOP)), TOP, WHOLE) - WHOLE;
  }

  // What `shifted` takes in order to count a pair's codes from `zero`.
  template <Type KIND>
  static DEVICE float offset_for(int pair, float zero) {
    return KIND == F16 ? -(1024 >> lift(pair)) - zero : zero * (-1.0f / 64);
  }

  // A slab has two groups of two rows. Each lane of a quad works out one of those four as `operands` would, and tells the
  // others: the two factors of the last multiply-add, and with a bias the offset before it.
  template <Type KIND>
  DEVICE void share_out(const Unit& unit) {
    const u32 lane = thread_index() % 4u;
    const auto own = [&](int which) {
      const u32 both = pick_bytes(side(0, which)[0], side(0, which)[1], 0x4010 + lane % 2 * 0x22 + lane * 0x1000);
      return nested(widen(F16, both), both >> 24);
    };
    const auto tell = [&](int word, u32 value) {
      UNROLL for (int i = 0; i < 4; i++) from_quads[i][word] = from_quad(value, i);
    };
    const float scale = own(0);
    if constexpr (SIDES == 2) {
      const float bias = own(1), zero = zero_code(scale, bias), middle = fused(scale, zero, bias);
      tell(0, KIND == F16 ? round_pair<F16>(scale * unit.inverse, middle * unit.inverse) : round_pair<BF16>(scale * 64, middle));
      tell(1, round_pair<KIND>(offset_for<KIND>(lane, zero), 0));
    } else {
      constexpr u32 FACTORS = (0x8000 | (127 + ZERO_POWER - 8) << 7) << 16 | (127 + 133 - 8) << 7;
      tell(0, fused_pair<BF16>(round_pair<BF16>(scale, scale), FACTORS, MINUS_ZEROS));
    }
  }

  // A pair's codes less MIDDLE, exactly. bf16 has integers only, and over 64.
  template <Type KIND, int MIDDLE>
  DEVICE u32 centred(int pair) const {
    if constexpr (KIND == BF16) {
      return shifted<BF16>(pair, (0x8000 | (127 + ZERO_POWER - 6) << 7) * 0x10001u);
    } else if constexpr (!WHOLE_CODES) {
      constexpr int DROP = CODE == E2M1 ? 14 : CODE == E4M3 ? 8 : 0;
      return fused_pair<F16>(spread<F16, CODE>(masked(pair), lift(pair)), ((15 + DROP) << 10) * 0x10001u, MINUS_ZEROS);
    } else {
      return shifted<F16>(pair, (0x8000 | (25 - lift(pair)) << 10 | MIDDLE << lift(pair)) * 0x10001u);
    }
  }

  // A pair of weights over `unit`, rounded once to KIND. In bf16, the form decides the unit. A whole warp asks for its pairs in order.
  template <Type KIND, Form HOW>
  DEVICE u32 operands(int pair, const Unit& unit) {
    if constexpr (BY_QUADS) {
      if (pair == 0) share_out<KIND>(unit);
      const u32* own = from_quads[pair / 8 * 2 + pair % 2];
      const u32 counted = SIDES == 2 ? shifted<KIND>(pair, splat(own[SIDES == 2], false)) : masked(pair);
      return fused_pair<KIND>(counted, splat(own[0], false), splat(own[0], true));
    } else if constexpr (HOW == STORED_AS_IS) {
      return codes[pair];
    } else if constexpr (HOW == SUBNORMAL && KIND == F16) {
      // The lowest eleven bits of an f16 count in steps of 2^-24. Codes at the top of those leave scales most room.
      constexpr int RAISE = BITS < 8 ? 11 - SHIFTED_BITS : 0;
      const u32 raised = fused_pair<F16>(word(pair, 0), splat(unit.halves, false), MINUS_ZEROS);
      const u32 scales = scaled<F16>(pair, raised, (30 - RAISE - lift(1)) << 26 | (30 - RAISE) << 10);
      return fused_pair<F16>(masked(pair, RAISE), scales, scaled<F16>(pair, word(pair, 1), splat(unit.halves, true)));
    } else if constexpr (HOW == SUBNORMAL) {
      // The masked code q is the bf16 q * 2^(lift - 133). So scales go up by 2^(127 - lift), for a unit of 64.
      const u32 scales = scaled<BF16>(pair, word(pair, 0), (254 - lift(1)) << 23 | 254 << 7);
      return fused_pair<BF16>(masked(pair), scales, scaled<BF16>(pair, word(pair, 1), ((127 - 6) << 7) * 0x10001));
    } else if constexpr (HOW == UNBIASED) {
      // A code is read as its value times 2^-DROP, as in arithmetic.rs. The unit is 256.
      constexpr int DROP = WHOLE_CODES ? 133 : CODE == E2M1 ? 126 : CODE == E4M3 ? 120 : 112;
      const u32 two = bf16_scales(pair), power = 127 + DROP - 8;
      const u32 scales = scaled<BF16>(pair, two, (power - (WHOLE_CODES ? lift(1) : 0)) << 23 | power << 7);
      constexpr u32 LESS_ZERO = (0x8000 | (127 + ZERO_POWER - 8) << 7) * 0x10001u;
      if constexpr (WHOLE_CODES) return fused_pair<BF16>(masked(pair), scales, scaled<BF16>(pair, two, LESS_ZERO));
      else return fused_pair<BF16>(spread<BF16, CODE>(masked(pair), lift(pair)), scales, MINUS_ZEROS);
    } else if constexpr (HOW == CENTRED) {
      // Rounding a bias would cost too much: it is several times as large as the weights that it makes.
      // The weights that meet an outlier among the activations are often near zero, and must keep their relative precision.
      // So the centre is each group's own zero.
      const auto own = [&](auto value) {
        const auto in_units = [&](int pair, bool high) { return value(pair, high) * (KIND == F16 ? unit.inverse : 1); };
        const u32 two = rounded_word<KIND>(pair, in_units);
        return ACROSS ? two : splat(two, pair % 2);
      };
      const u32 middles = SIDES < 2 || POINTS ? MINUS_ZEROS : own([&](int pair, bool high) {
        return fused(parameter(pair, high, 0), zero_code(pair), parameter(pair, high, 1));
      });
      const u32 scales = own([&](int pair, bool high) { return parameter(pair, high, 0) * (KIND == F16 ? 1 : 64); });
      if constexpr (SIDES == 2) {
        const u32 offsets = rounded_word<KIND>(pair, [&](int pair, bool) { return offset_for<KIND>(pair, zero_code(pair)); });
        return fused_pair<KIND>(shifted<KIND>(pair, splat(offsets, pair % 2)), scales, middles);
      } else {
        return fused_pair<KIND>(centred<KIND, ZERO>(pair), scales, middles);
      }
    } else if constexpr (HOW == POINTED) {
      // In bf16 the codes count over 64, which is the unit.
      constexpr u32 FACTORS = KIND == F16 ? 0xBC00BC00 : (0x8000 | (127 - 6) << 7) * 0x10001u;
      constexpr u32 BASES = KIND == F16 ? 0x80008000 | (25 - lift(1)) << 26 | 25 << 10 : MINUS_ZEROS;
      const u32 offsets = splat(fused_pair<KIND>(recast<KIND>(word(pair, 1)), FACTORS, BASES), pair % 2);
      return fused_pair<KIND>(shifted<KIND>(pair, offsets), splat(recast<KIND>(word(pair, 0)), pair % 2), MINUS_ZEROS);
    } else if constexpr (HOW == OFFSET) {
      const auto own = [&](int which) { return ACROSS ? word(pair, which) : splat(word(pair, which), pair % 2); };
      return fused_pair<F16>(centred<F16, 0>(pair), own(0), own(1));
    } else if constexpr (KIND == F16) {
      return round_pair<F16>(weight(pair, false) * unit.inverse, weight(pair, true) * unit.inverse);
    } else {
      return round_pair<BF16>(weight(pair, false), weight(pair, true));
    }
  }
};


// From stored weights to the layout of gemm/layout.rs, one sibling at a time.

struct Sizes { FIELDS_OF_Sizes; };
struct Preparing {
  FIELDS_OF_Preparing;

  DEVICE u64 unit(u32 row, u32 column) const {
    const auto [units, unit_bytes, code_bytes, twins, span] = sizes;
    return packed + (u64(row / 64 / twins) * units + column / 128) * (unit_bytes + (twins - 1) * code_bytes);
  }

  DEVICE void note(int set, float value) const {
    const u32 exponent = as_bits(value) << 1 >> 24;
    const u64 word = exponents + 32 * set + exponent / 32 * 4;
    if (value != 0 && !(load_global<4>(word) >> exponent % 32 & 1)) set_bits_global(word, 1u << exponent % 32);
  }
};

KERNEL(clear, Preparing, THREADS, 1) {
  wait_for_previous_launch();
  for_each_index<THREADS>(p.packed_bytes / 8, [&](u64 index) { store_global<8>(true, p.packed + 8 * index, 0, 0); });
}

// A thread gathers what one row gives to one word. The word's other row may be another sibling's.
DEVICE void weave(const Preparing& p, u64 index) {
  const Stored& from = p.stored;
  const int bits = from.bits, slabs = divide_up(from.columns, 64), word = index % bits, quarter = index / bits % 4;
  const u32 slab = index / bits / 4 % slabs, own = index / bits / 4 / slabs, row = p.first + own;
  u32 woven = 0;
  ROLLED for (int i = 0; i < 16; i++) {
    const int column = 64 * slab + i / 2 * 8 + 2 * quarter + i % 2, shift = (i / 2 * 2 + row % 2) * bits - 16 * word;
    if (shift <= -bits || shift >= 16 || column / 8 * 8 >= from.columns) continue;
    // As on the host, zeros fill the last eight columns.
    const u32 code = column < from.columns ? from.code_at(own, column) : from.zero;
    if (from.code == TABLED && bits == 4)
      woven |= code << (2 * shift + i % 2 * 4);
    else
      woven |= ((shift < 0 ? code >> -shift : code << shift) & 0xFFFF) << i % 2 * 16;
    if (from.code == E4M3 || from.code == E5M2) {
      const float value = SmallFloat(from.code).decode(code);
      if (value - value != 0) p.note(0, value);
    }
  }
  const int plane = word / 4 * 4, width = bits - plane >= 4 ? 4 : bits - plane >= 2 && word < plane + 2 ? 2 : 1;
  const int start = width > 1 ? plane : word, thread = row % 64 / 2 * 4 + quarter;
  const u64 codes = p.unit(row, 64 * slab) + row / 64 % p.sizes.twins * p.sizes.unit_bytes +
                    slab % 2 * p.sizes.code_bytes / 2;
  set_bits_global(codes + start * 512 + (thread * width + word - start) * 4, woven);
}

// A thread takes one group.
DEVICE void place_numbers(const Preparing& p, u64 index) {
  const Stored& from = p.stored;
  const bool across = from.container == TRANSPOSED;
  const u32 in_row = across ? from.columns : from.columns / from.group, size = from.scale_size();
  const u32 own = index / in_row * (across ? from.group : 1), column = index % in_row * (across ? 1 : from.group);
  const u32 row = p.first + own, lead = from.scale == NESTED ? 2 : 0;
  const u64 records = p.unit(row, column) + p.sizes.code_bytes;
  ROLLED for (int side = 0; side < from.sides; side++) {
    u32 at;
    if (across) {
      const u32 record = row % 64 / from.group * 32 + column % 128 / 16 * 4 + column % 8 / 2;
      at = ((record * from.sides + side) * 4 + column % 16 / 8 * 2 + column % 2) * size;
    } else {
      const u32 record = column % 128 / p.sizes.span * 32 + row % 64 / 2;
      const u32 start = (record * from.sides + side) * (lead + p.sizes.span / from.group / from.in_item * size);
      if (lead && column % 128 == 0) store_bytes(records + 2 * start + row % 2 * 2, 2, from.lead_at(own, column, side));
      at = 2 * (start + lead + column % p.sizes.span / from.group / from.in_item * size) + row % 2 * size;
    }
    // The first of two nibbles stores both.
    if (!across && column / from.group % from.in_item) continue;
    const u32 second = from.in_item == 2 ? from.number_at(own, column + from.group, side) << 4 : 0;
    store_bytes(records + at, size, from.number_at(own, column, side) | second);
  }
  // As `Magnitudes::of` in the core.
  float scale = from.parameter_at(own, column, 0);
  if (from.scale == E8M0 && as_bits(scale) == 1 << 22) scale = 0;
  const float bias = from.sides > 1 ? from.parameter_at(own, column, 1) * (from.points ? -scale : 1) : 0;
  p.note(0, bias), p.note(0, larger(from.top, from.zero) * scale + bias), p.note(1, scale == 0 ? bias : scale);
}

// A dense row's scale is its largest element. A warp takes one row.
DEVICE void measure_row(const Preparing& p, u64 index) {
  int exponent = -1;
  for (int column = index % 32; column < p.stored.columns; column += 32) {
    const float value = p.stored.element_at(index / 32, column);
    if (value != 0) exponent = most(exponent, as_bits(value) << 1 >> 24);
  }
  exponent = largest_in(32, exponent);
  if (exponent >= 0) p.note(0, as_float(exponent << 23 | 1)), p.note(1, as_float(exponent << 23 | 1));
}

KERNEL(prepare, Preparing, THREADS, 1) {
  wait_for_previous_launch();
  const Stored& from = p.stored;
  const u64 rows = from.rows;
  for_each_index<THREADS>(rows * divide_up(from.columns, 64) * 4 * from.bits, [&](u64 index) { weave(p, index); });
  if (from.sides > 0)
    for_each_index<THREADS>(rows * from.columns / from.group, [&](u64 index) { place_numbers(p, index); });
  else if (p.exponents)
    for_each_index<THREADS>(32 * rows, [&](u64 index) { measure_row(p, index); });
  for_each_index<THREADS>(p.factors ? rows : 0, [&](u64 row) { store_float(F32, p.factors, row, from.factor); });
}

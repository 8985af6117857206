
// New keys or values into a cache. A thread takes eight elements.
//
// Settings: TYPE and THREADS.

struct Append { FIELDS_OF_Append; };

KERNEL(append, Append, THREADS, 1) {
  admit_next_launch();
  // Whole warps take part, for the exchanges.
  for_each_index<THREADS>((p.pieces + 31) / 32 * 32, [&](u64 piece) {
    const u32 in_row = divide_up(p.width, 8);
    const u64 line = (piece < p.pieces ? piece : 0) / in_row, plane = line / p.batch.queries;
    const int column = afresh(piece % in_row * 8), row = afresh(line % p.batch.queries);
    const int index = afresh(plane / p.heads);
    const int head = plane - u64(index) * p.heads;
    const u64 x = p.x.row(index, head, row);
    wait_for_previous_launch();
    float values[8], scale, bias;
    UNROLL for (int i = 0; i < 8; i++) values[i] = load_float(TYPE, x, least(column + i, p.width - 1));
    const Sequence sequence(p.batch, index);
    const u64 codes = p.bits ? quantize_affine(values, p.bits, p.group / 8, scale, bias) : 0;

    const int key = sequence.key_of(row);
    if (sequence.bad) set_bits_global(p.batch.status, BAD_INDEX);
    if (piece >= p.pieces || row >= sequence.queries || (key >= 0 && key < sequence.start())) return;
    const Place place = key < 0 ? Place{0, 0, false} : sequence.place(p.batch, key, sequence.page(p.batch, key));
    if (!place.found) return set_bits_global(p.batch.status, BAD_INDEX);
    const auto own = [&](const Heads& array) { return array.row(place.outer, head, place.slot); };
    if (p.bits) {
      UNROLL for (int i = 0; i < 2; i++)
        store_global<4>(4 * i < p.bits, own(p.cache.elements) + column * p.bits / 8 + 4 * i, codes >> 32 * i);
      store_scale(TYPE, own(p.cache.scales), column / p.group, scale, column % p.group == 0);
      store_float(TYPE, own(p.cache.biases), column / p.group, bias, column % p.group == 0);
    } else {
      UNROLL for (int i = 0; i < 8; i++)
        store_float(TYPE, own(p.cache.elements), column + i, values[i], column + i < p.width);
    }
  });
}

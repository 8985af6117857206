
// From a block's number to its packed rows.
//
// Each sequence is cut into pieces of its own, which are tiles or bands, and the pieces of all sequences are numbered
// in a row. The grid has room for the most pieces that any mix can have, unless its blocks are persistent. The blocks
// past the last piece end at once.

// The sum of `own` over the lanes before this one, on top of `total`, which then grows by that of all lanes.
DEVICE u32 sum_before(u32 own, u32& total) {
  const int lane = thread_index() % 32u;
  u32 sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = from_lane(sum, most(lane - distance, 0));
    sum += lane >= distance ? other : 0;
  }
  const u32 before = total + sum - own;
  total += from_lane(sum, 31);
  return before;
}

// Piece `number` of one KV head, for a whole warp. Only the sequences that this launch takes have pieces.
struct Piece {
  u32 sequence = 0, first_token = 0;
  u32 queries = 0;  // of the sequence, or 0 if there is no such piece
  u32 index = 0;  // among the sequence's pieces
  u32 first_band = 0;  // of the sequence, if bands are counted
  u32 all_pieces = 0;
  Owners owners;

  template <class Height>
  DEVICE Piece(const Attention& p, u32 number, const Height& height, bool counts_bands) {
    u32 all_bands = 0;
    owners = p.packed.starts.survey([&](int first, const u32* starts, const u32* counts) {
      u32 pieces[PER_LANE], bands[PER_LANE], own_pieces = 0, own_bands = 0;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const bool taken = counts[i] >= u32(p.packed.fewest_queries) && counts[i] <= u32(p.batch.queries);
        const u32 rows = taken ? counts[i] * int(p.ratio) : 0;
        own_pieces += pieces[i] = (rows + int(height) - 1) / height, own_bands += bands[i] = (rows + 7) / 8;
      }
      u32 piece = sum_before(own_pieces, all_pieces), band = counts_bands ? sum_before(own_bands, all_bands) : 0;
      UNROLL for (int i = 0; i < PER_LANE; piece += pieces[i], band += bands[i], i++)
        if (number - piece < pieces[i])
          sequence = first + i, first_token = starts[i], queries = counts[i], index = number - piece, first_band = band;
    });
    const u32 finders = lanes_with(queries > 0);
    const int finder = count_bits(~finders & (finders - 1)) % 32;
    const auto spread = [&](u32& value) { value = from_lane(value, finder); };
    spread(sequence), spread(first_token), spread(queries), spread(index), spread(first_band);
  }

  DEVICE int rows(const Attention& p) const { return queries * int(p.ratio); }
  // Packed arrays step by a token along their first axis, so a sequence's first token stands in for its number.
  DEVICE int group(const Attention& p, int kv_head) const { return first_token * int(p.kv_heads) + kv_head; }
};

// For one warp of every block. Reports bad starts, and gives the rows that no sequence owns zeros, with a log-sum-exp
// of minus infinity. The last blocks go first, since they are the ones to have no tile.
DEVICE void clear_unowned(const Attention& p, const Owners& owners) {
  const u32 lane = thread_index() % 32u, owned = owners.end_token - owners.first_token;
  const u32 rows = (p.packed.starts.tokens - owned) * int(p.kv_heads) * int(p.ratio);
  if (owners.bad && block_index() == 0) p.wait(), set_bits_global(p.batch.status, BAD_INDEX);
  ROLLED for (u32 row = block_count() - 1 - block_index(); row < rows; row += block_count()) {
    p.wait();
    const int nth = row / p.ratio, group = nth + (nth / p.kv_heads < owners.first_token ? 0 : owned * int(p.kv_heads));
    const u64 out = p.row_of(p.out, group, row % p.ratio);
    ROLLED for (int column = lane; column < p.value_size; column += 32) store_float(TYPE, out, column, 0);
    store_float(F32, p.row_of(p.log_sum_exp, group, row % p.ratio), 0, minus_infinity(),
                lane == 0 && p.log_sum_exp.address);
  }
}


// The largest elements of a row, with their softmax. A workgroup takes a row, and a pass over it for each pick.

#input x
#output indices
#output probabilities

// Larger floats rank higher, and NaN highest. No rank is 0.
fn rank_of(value: f32) -> u32 {
  if magnitude(value) > INFINITY { return opaque(SIGN | NAN); }
  return select(SIGN | magnitude(value), ~bitcast<u32>(value), bitcast<u32>(value) > SIGN);
}

fn share_of(value: f32, top: f32) -> f32 { return select(share(value, top), 0.0, is_minus_infinity(value)); }

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let row = group_number(thread);
  if row >= p.rows { return; }
  let start = x_row(0, 0, row);
  var top = 0.0;
  // Thread i keeps pick i.
  var own = 0u;
  // The rank and the column of the last pick.
  var last = vec2(0xFFFFFFFFu, 0);
  for (var pick = 0u; pick < p.picks; pick++) {
    var best = vec2(0u);
    for (var column = thread.index; column < p.columns; column += THREADS) {
      let rank = rank_of(x_load(start + column));
      if rank > best.x && (rank < last.x || (rank == last.x && column > last.y)) { best = vec2(rank, column); }
    }
    last.x = largest_of_all(thread, best.x);
    last.y = ~largest_of_all(thread, select(0u, ~best.y, best.x == last.x));
    if pick == 0 { top = x_load(start + last.y); }
    if pick == thread.index { own = last.y; }
  }

  let own_share = select(0.0, share_of(x_load(start + own), top), thread.index < p.picks);
  var sum = select(0.0, own_share, p.softmax == OVER_PICKS);
  for (var column = thread.index; column < p.columns && p.softmax != OVER_PICKS; column += THREADS) {
    sum = plus(share_of(x_load(start + column), top), sum);
  }
  sum = sum_of_all(thread, sum);
  if thread.index >= p.picks { return; }
  let result = select(own_share / sum, -log2(sum) * LN_2, p.softmax == LOGARITHM);
  indices_store_word(indices_row(0, 0, row) + thread.index, own);
  let at = probabilities_row(0, 0, row) + thread.index;
  probabilities_store_word(at, select(bitcast<u32>(result), NAN, magnitude(top) >= INFINITY));
}

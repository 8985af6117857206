
// One lane of one tile, a block of keys at a time through an online softmax. matrix.wgsl or plain.wgsl has the products.
//
// Eight threads share a row. Of its keys and of its quads of columns, each takes every eighth. For loading, LOADERS
// threads share a key.

const BLOCK = 32u;
const PARTS = 8u;
const LOADERS = ROWS * PARTS / BLOCK;

#input q
// The keys, and then the values.
#for s 2
#input elements_$s
#input scales_$s
#input biases_$s

// Two neighbours in a head, or zeros where there is none.
fn pair_$s(place: Place, kv_head: u32, column: u32) -> vec2f {
  if !place.found || column >= p.widths[$s] { return vec2(0.0); }
  let start = elements_$s_row(place.outer, kv_head, place.slot);
#if BITS
  let word = elements_$s_word(start + column * BITS / 32) >> (column * BITS % 32);
  let group = column >> firstTrailingBit(p.group);
  let scale = scales_$s_load_as(TYPE, scales_$s_row(place.outer, kv_head, place.slot) + group);
  let bias = biases_$s_load_as(TYPE, biases_$s_row(place.outer, kv_head, place.slot) + group);
  let pair = fma(vec2f(vec2(word, word >> BITS) & vec2((1u << BITS) - 1)), vec2(scale), vec2(bias));
  return vec2(rounded(TYPE, pair.x), rounded(TYPE, pair.y));
#else
  let at = start + column;
  let halves = u32(TYPE != F32);
  let both = column + 1 < p.widths[$s];
  var bits = vec2(elements_$s_word(at >> halves)) >> vec2((at & halves) * 16, 16);
  if both && (at & halves) == halves { bits.y = elements_$s_word((at >> halves) + 1); }
  return vec2(widen(TYPE, bits.x), widen(TYPE, select(0u, bits.y, both)));
#end
}
#end
#write lanes array<vec4f>

var<private> row: Row;
var<private> in_tile: u32;
var<private> part: u32;
var<private> totals: array<vec4f, QUADS>;

var<workgroup> placed: array<u32, BLOCK>;
// Of each thread's keys that its row sees: the largest score, and the least shift of their values.
var<workgroup> peaks: array<vec2f, ROWS * PARTS>;

fn query_element(column: u32) -> f32 {
  if !row.exists || column >= p.widths.x { return 0.0; }
  return q_load_as(TYPE, q_row(row.sequence, row.head, row.query) + column);
}

// The positions that the tile's rows see between them.
fn hull(tile: u32) -> vec2u {
  let first = select(i32(row_of(tile, 0u).query), 0, p.mask == TREE);
  let last = min(i32(row_of(tile, p.height - 1).query), sequence.queries - 1);
  let keys = keys_seen(first, last);
  return select(vec2(0u), vec2u(keys + sequence.first), first <= last && keys.x < keys.y);
}

@compute @workgroup_size(ROWS * PARTS)
fn main(thread: Thread) {
  in_tile = thread.index / PARTS;
  part = thread.index % PARTS;
  row = row_of(thread.group.y, in_tile);
  open_sequence(row.sequence);
  let sight = sight_of(row);
  let span = hull(thread.group.y);
  let first_run = span.x / RUN + thread.group.x;
  let own_entry = entry(thread.group.y, in_tile, thread.group.x);
  let first_lane = f32(span.x / RUN % LANES);
  if first_run * RUN >= span.y {
    if row.exists && part == 0 { lanes[own_entry] = vec4(LOWEST, 0, first_lane, 0); }
    return;
  }

  take_queries(thread);
  var top = LOWEST;
  var sum = 0.0;
  var lost = false;
  var position = max(first_run * RUN, span.x / BLOCK * BLOCK);
  while position < span.y {
    let key = i32(position) - sequence.first;
    let loaded = thread.index / LOADERS;
    var place = Place(0, 0, false);
    if position + loaded >= span.x && position + loaded < span.y { place = place_of(key + i32(loaded)); }
    placed[loaded] = u32(place.found);
    let products = multiply_keys(thread, place);

    var scores = vec4(0.0);
    var seen = vec4(false);
    var peak = vec2(LOWEST, 126);
    for (var i = 0u; i < unrolled(4); i++) {
      let own = part + PARTS * i;
      let score = score_of(sight, key + i32(own), products[i]);
      scores[i] = score.value;
      seen[i] = score.seen;
      if score.seen {
        peak = vec2(max(peak.x, score.value), min(peak.y, f32(value_shift(own))));
        lost |= placed[own] == 0;
      }
    }
    peaks[thread.index] = peak;
    workgroupBarrier();
    for (var i = 0u; i < unrolled(PARTS); i++) {
      let other = peaks[in_tile * PARTS + i];
      peak = vec2(max(peak.x, other.x), min(peak.y, other.y));
    }

    // Shares are taken against the block's own peak. A block in which the row sees nothing changes no bit.
    var shares = vec4(0.0);
    for (var i = 0u; i < unrolled(4); i++) { shares[i] = select(0.0, share_of_score(scores[i], peak.x), seen[i]); }
    let new_top = max(top, peak.x);
    let factors = vec2(share(top, new_top), share(peak.x, new_top));
    top = new_top;
    sum = fma((shares.x + shares.y) + (shares.z + shares.w), factors.y, sum * factors.x);
    add_values(thread, place, shares, i32(peak.y), factors);

    position += BLOCK;
    if position % RUN == 0 { position += (LANES - 1) * RUN; }
  }

  peaks[thread.index] = vec2(sum, f32(lost));
  workgroupBarrier();
  if !row.exists { return; }
  for (var i = 0u; i < unrolled(QUADS); i++) {
    if part + PARTS * i < quads() { lanes[own_entry + 1 + part + PARTS * i] = totals[i]; }
  }
  if part == 0 {
    var all = vec2(0.0);
    for (var i = 0u; i < unrolled(PARTS); i++) { all += peaks[thread.index + i]; }
    if all.y > 0 { atomicOr(&status, BAD_INDEX); }
    lanes[own_entry] = vec4(top, select(all.x, -1.0, all.y > 0), first_lane, 0);
  }
}

// A score that is NaN or infinite gives NaN, which `max` alone would drop.
fn share_of_score(score: f32, top: f32) -> f32 {
  return from_bits(select(bitcast<u32>(share(score, top)), NAN, magnitude(score) >= INFINITY));
}


// One partition of one tile, a block of keys at a time through an online softmax. matrix.wgsl or plain.wgsl has the products.
//
// Of a workgroup's CREW threads, PARTS share a row and take OWN of its keys each. For loading, LOADERS share a key.

const BLOCK = 32u;

#write partials array<vec4f>

var<private> index: u32;
var<private> in_tile: u32;
var<private> part: u32;
var<private> sight: Sight;
// The positions that the tile's rows see between them.
var<private> span: vec2u;

// Of the thread's keys in a block. A product becomes a score in place.
var<private> scores: array<f32, OWN>;
var<private> shares: array<f32, OWN>;
// A bit for each of those that the row does not see.
var<private> hidden: u32;
// The score whose share is 1, and the sum of the thread's shares so far.
var<private> top = LOWEST;
var<private> sum: f32;

var<workgroup> lost_page: atomic<u32>;
var<workgroup> exchanged: array<f32, CREW>;

// Over `count` neighbouring threads. NVIDIA's subgroup shuffles take longer than this where control flow may diverge.
// The driver surrounds each of them with votes there, so the loop over the keys has none.
fn largest_among(count: u32, own: f32) -> f32 {
  workgroupBarrier();
  exchanged[index] = own;
  workgroupBarrier();
  var all = own;
  for (var i = 0u; i < count; i++) { all = max(all, exchanged[index / count * count + i]); }
  return all;
}

// A row of the workgroup's tile. `listed` is a packed tile's entry of tiles.wgsl.
fn row_of(group: vec3u, listed: vec4u, nth: u32) -> Row {
  if !is_packed() { return padded_row(group.y, nth); }
  let query = (listed.w + nth) / p.ratio;
  let head = group.z * p.ratio + (listed.w + nth) % p.ratio;
  let token = listed.y + query;
  let exists = nth < p.height && query < listed.z && token < p.pass_tokens.y;
  return Row(exists, listed.x, group.z, head, query, 0, token, packed_number(token, head));
}

fn hull(group: vec3u, listed: vec4u) -> vec2u {
  let first = select(i32(row_of(group, listed, 0u).query), 0, p.mask == TREE);
  let last = min(i32(row_of(group, listed, p.height - 1).query), sequence.queries - 1);
  let keys = keys_seen(first, last);
  return select(vec2(0u), vec2u(keys + sequence.first), first <= last && keys.x < keys.y);
}

// Of the key that the thread loads of the block at this position. Rings and pages are SCATTERED.
fn place_in(block: u32) -> Place {
  let position = block + index / LOADERS;
  if index >= BLOCK * LOADERS || position < span.x || position >= span.y { return Place(0, 0, false); }
  if SCATTERED == 0 { return Place(sequence.index, position - u32(sequence.first), true); }
  let place = place_of(i32(position) - sequence.first);
  if !place.found { atomicStore(&lost_page, 1u); }
  return place;
}

// The partition's next block.
fn after(block: u32) -> u32 { return block + BLOCK + select(0u, (PARTITIONS - 1) * RUN, (block + BLOCK) % RUN == 0); }

fn sees_all(block: u32) -> bool {
  let key = i32(block) - sequence.first;
  return (key >= sight.start) & (key + i32(BLOCK) <= sight.end);
}

// Makes scaled products into scores.
fn mask_scores(block: u32) {
  hidden = 0;
  if INTRICATE == 1 || !sees_all(block) {
#each i OWN
    let score = score_of(sight, i32(block + own_key($i)) - sequence.first, scores[$i]);
    scores[$i] = score.value;
    hidden |= u32(!score.seen) << $i;
#end
  }
}

fn own_peak() -> f32 {
  var peak = LOWEST;
#each i OWN
  peak = max(peak, scores[$i]);
#end
  return peak;
}

// Returns the factor for all that came before, which is 1 unless the peak is a new one.
fn raise_top(peak: f32) -> f32 {
  let keep = share(top, max(top, peak));
  top = max(top, peak);
  return keep;
}

// Makes the shares, and returns their sum.
fn weigh() -> f32 {
  if INTRICATE == 1 && p.mask == ADDITIVE {
#each i OWN
    // A score that is NaN or infinite gives NaN, which `max` alone would drop.
    shares[$i] = from_bits(select(bitcast<u32>(share(scores[$i], top)), opaque(NAN), !is_finite(scores[$i])));
#end
  } else {
#each i OWN
    shares[$i] = exp2(times(scores[$i] - top, LOG2_E));
#end
  }
  if hidden != 0 {
#each i OWN
    shares[$i] = select(0.0, shares[$i], ((hidden >> $i) & 1) == 0);
#end
  }
  var own = 0.0;
#each i OWN
  own = plus(shares[$i], own);
#end
  return own;
}

@compute @workgroup_size(CREW)
fn main(thread: Thread) {
  index = thread.index;
  in_tile = index / PARTS;
  part = index % PARTS;
  var listed = vec4(0u);
  if is_packed() {
    listed = from_list(partials[1 + thread.group.y]);
    if listed.z == 0 { return; }
  }
  row = row_of(thread.group, listed, in_tile);
  var queries = listed.z;
  if !is_packed() { queries = padded_queries(row.sequence); }
  open_sequence(row.sequence, queries);
  sight = sight_of(row);
  span = hull(thread.group, listed);
  let first_run = span.x / RUN + thread.group.x;
  let own_entry = entry(row, thread.group.x);
  let first_partition = f32(span.x / RUN % PARTITIONS);
  if first_run * RUN >= span.y {
    if row.exists && part == 0 { partials[own_entry] = vec4(LOWEST, 0, first_partition, 0); }
    return;
  }
  if index == 0 {
    atomicStore(&lost_page, 0u);
    atomicStore(&first_spoiled, span.y);
    atomicStore(&last_spoiled, 0u);
  }
  workgroupBarrier();

  var block = max(first_run * RUN, span.x / BLOCK * BLOCK);
  begin(thread, block);
  while block < span.y { block = after(take_blocks(block)); }
  leave_totals(own_entry + 1);

  workgroupBarrier();
  mark_spoiled_columns(own_entry + 1);
  exchanged[index] = sum;
  workgroupBarrier();
  if row.exists && part == 0 {
    var all = 0.0;
    for (var i = 0u; i < PARTS; i++) { all = plus(exchanged[index + i], all); }
    let lost = atomicLoad(&lost_page) != 0;
    if lost { atomicOr(&status, BAD_INDEX); }
    partials[own_entry] = vec4(top, select(all, -1.0, lost), first_partition, 0);
  }
}


// Attention's two products in f32, with no optional feature. Heads go through the workgroup's memory in SLICES. Of a row's
// keys and of its quads of columns, a thread takes every eighth.

const SLICE = 64u;
const PITCH = SLICE / 4 + 1;

var<workgroup> cached: array<vec4f, BLOCK * PITCH>;
// A slice of the queries, and later the shares.
var<workgroup> left: array<vec4f, ROWS * PITCH>;

var<private> totals: array<vec4f, 2 * SLICES>;

fn own_key(i: u32) -> u32 { return part + PARTS * i; }
fn owner_of(quad: u32) -> u32 { return quad % PARTS; }
fn begin(thread: Thread, block: u32) {}

#for s 2
fn load_slice_$s(block: u32, place: Place, first: u32) {
#each i 2
  let eighth = $i * LOADERS + index % LOADERS;
  var loaded = eight_$s(place, first + 8 * eighth);
  if must_gather() { loaded = gathered_$s(place, first + 8 * eighth); }
  var eight = widened(loaded);
  if $s == 1 && !is_finite(probe(eight, 0.0)) {
    note_spoiled(block);
    eight = finite_part(eight);
  }
  cached[index / LOADERS * PITCH + 2 * eighth] = eight[0];
  cached[index / LOADERS * PITCH + 2 * eighth + 1] = eight[1];
#end
}
#end

fn multiply_keys(block: u32, place: Place) {
  var sums: array<vec4f, OWN>;
  for (var first = 0u; first < p.widths.x; first += SLICE) {
    load_slice_0(block, place, first);
    let eight = floats_of(queries_at(first + 8 * part));
    left[in_tile * PITCH + 2 * part] = eight[0];
    left[in_tile * PITCH + 2 * part + 1] = eight[1];
    workgroupBarrier();
    if row.exists {
#each quad 16
      let query = left[in_tile * PITCH + $quad];
#for i OWN
      sums[$i] = fma(query, cached[own_key($iu) * PITCH + $quad], sums[$i]);
#end
#end
    }
    workgroupBarrier();
  }
#for i OWN
  scores[$i] = times(sum_of(sums[$i]), p.scale);
#end
}

fn add_values(block: u32, place: Place, keep: f32) {
  left[in_tile * PITCH + part] = vec4(shares[0], shares[1], shares[2], shares[3]);
#each slice SLICES
  load_slice_1(block, place, $slice * SLICE);
  workgroupBarrier();
  var sums = mat2x4f();
  for (var owner = 0u; row.exists && owner < PARTS; owner++) {
    let theirs = left[in_tile * PITCH + owner];
#for i OWN
#for h 2
    sums[$h] = fma(vec4(theirs[$i]), cached[(owner + PARTS * $i) * PITCH + part + PARTS * $h], sums[$h]);
#end
#end
  }
#for h 2
  totals[2 * $slice + $h] = fma(totals[2 * $slice + $h], vec4(keep), sums[$h]);
#end
  workgroupBarrier();
#end
}

fn take_blocks(block: u32) -> u32 {
  let place = place_in(block);
  multiply_keys(block, place);
  mask_scores(block);
  let keep = raise_top(largest_among(PARTS, own_peak()));
  sum = fma(sum, keep, weigh());
  add_values(block, place, keep);
  return block;
}

fn leave_totals(at: u32) {
#each slice SLICES
#for h 2
  let quad_$h = part + PARTS * (2 * $slice + $h);
  if row.exists && quad_$h < quads() { partials[at + quad_$h] = totals[2 * $slice + $h]; }
#end
#end
}

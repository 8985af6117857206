
// Values that hold an infinity or a NaN. A share of zero does not cancel those, so they would reach the rows that do not see
// them. The products therefore take zeros in their place, and the rows that do see them get their NaNs at the end.

// The first and the last block that may have such a value.
var<workgroup> first_spoiled: atomic<u32>;
var<workgroup> last_spoiled: atomic<u32>;

// Adds products of the elements to `so_far`. The sum is not finite if an element is not, and otherwise only if some are huge.
// That takes one instruction for two elements.
fn probe(eight: mat2x4f, so_far: f32) -> f32 {
  var all = so_far;
#for i 4
  all = fma(eight[0][$i], eight[1][$i], all);
#end
  return all;
}

fn note_spoiled(block: u32) {
  atomicMin(&first_spoiled, block);
  atomicMax(&last_spoiled, block);
}

fn are_spoiled(four: vec4f) -> vec4<bool> { return (bitcast<vec4u>(four) & vec4(opaque(INFINITY))) == vec4(INFINITY); }

fn finite_part(eight: mat2x4f) -> mat2x4f {
  return mat2x4f(select(eight[0], vec4(0.0), are_spoiled(eight[0])), select(eight[1], vec4(0.0), are_spoiled(eight[1])));
}

// Which of four columns are spoiled in a value that the row sees.
fn spoiled_in(quad: u32) -> vec4<bool> {
  var found = vec4(false);
  let last = atomicLoad(&last_spoiled);
  for (var block = atomicLoad(&first_spoiled); block <= last && !all(found); block = after(block)) {
    for (var position = block; position < block + opaque(BLOCK); position++) {
      let key = i32(position) - sequence.first;
      if !score_of(sight, key, 0.0).seen { continue; }
      var loaded = eight_1(place_of(key), quad / 2 * 8);
      if must_gather() { loaded = gathered_1(place_of(key), quad / 2 * 8); }
      let eight = widened(loaded);
      found |= are_spoiled(select(eight[0], eight[1], quad % 2 == 1));
    }
  }
  return found;
}

// Turns those of the row's totals at `at` into NaN. Each thread takes the quads that it has written.
fn mark_spoiled_columns(at: u32) {
  if !row.exists || atomicLoad(&first_spoiled) > atomicLoad(&last_spoiled) { return; }
  for (var quad = 0u; quad < quads(); quad++) {
    if owner_of(quad) != part { continue; }
    let found = spoiled_in(quad);
    partials[at + quad] = select(partials[at + quad], vec4(from_bits(opaque(NAN))), found);
    // The fold passes over a partition whose shares are all zero.
    if any(found) && magnitude(sum) == 0 { sum = 0x1p-126f; }
  }
}


// Attention's two products in f32, with no optional feature. Heads go through the workgroup's memory in slices.

const SLICE = 64u;
const PITCH = SLICE / 4 + 1;

var<workgroup> cached: array<vec4f, BLOCK * PITCH>;
// A slice of the queries, and later the shares.
var<workgroup> left: array<vec4f, ROWS * PITCH>;

fn take_queries(thread: Thread) {}
fn value_shift(key: u32) -> i32 { return 0; }

#for s 2
fn load_slice_$s(thread: Thread, place: Place, first: u32) {
  for (var quad = thread.index % LOADERS; quad < unrolled(SLICE / 4); quad += LOADERS) {
    let column = first + 4 * quad;
    cached[thread.index / LOADERS * PITCH + quad] =
      vec4(pair_$s(place, row.kv_head, column), pair_$s(place, row.kv_head, column + 2));
  }
}
#end

fn multiply_keys(thread: Thread, place: Place) -> vec4f {
  var sums: array<vec4f, 4>;
  for (var first = 0u; first < p.widths.x; first += SLICE) {
    load_slice_0(thread, place, first);
    for (var i = part; i < unrolled(SLICE / 4); i += PARTS) {
      let at = first + 4 * i;
      left[in_tile * PITCH + i] = vec4(query_element(at), query_element(at + 1), query_element(at + 2), query_element(at + 3));
    }
    workgroupBarrier();
    for (var quad = 0u; row.exists && quad < unrolled(SLICE / 4); quad++) {
      let query = left[in_tile * PITCH + quad];
#for i 4
      sums[$i] = fma(query, cached[(part + PARTS * $i) * PITCH + quad], sums[$i]);
#end
    }
    workgroupBarrier();
  }
  let columns = transpose(mat4x4f(sums[0], sums[1], sums[2], sums[3]));
  return (columns[0] + columns[1]) + (columns[2] + columns[3]);
}

fn add_values(thread: Thread, place: Place, shares: vec4f, least_shift: i32, factors: vec2f) {
  left[in_tile * PITCH + part] = shares;
  for (var slice = 0u; slice < unrolled(QUADS / 2); slice++) {
    load_slice_1(thread, place, slice * SLICE);
    workgroupBarrier();
    var sums: array<vec4f, 2>;
    sums[0] = vec4(0.0);
    sums[1] = vec4(0.0);
    for (var owner = 0u; row.exists && owner < unrolled(PARTS); owner++) {
      let theirs = left[in_tile * PITCH + owner];
#for i 4
#for h 2
      sums[$h] = fma(vec4(theirs[$i]), cached[(owner + PARTS * $i) * PITCH + part + PARTS * $h], sums[$h]);
#end
#end
    }
#for h 2
    totals[2 * slice + $h] = fma(sums[$h], vec4(factors.y), totals[2 * slice + $h] * factors.x);
#end
    workgroupBarrier();
  }
}

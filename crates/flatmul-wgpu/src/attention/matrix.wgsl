
// Attention's two products in cooperative matrices. Heads are padded to WIDTH_0 and WIDTH_1.
//
// Each query, key and value becomes f16 times a power of two of its own. A value's is undone in its share, relative to the
// largest value that the row sees in the block. So no key that a row does not see can change its bits.

#read zeros array<f32>

const PITCH = max(WIDTH_0, WIDTH_1) + 8;
const QUERY_PITCH = WIDTH_0 + 8;
const SHARE_PITCH = BLOCK + 8;
const RESULT_PITCH = WIDTH_1 + 4;

// `shared_bytes` in mod.rs counts these.
var<workgroup> queries: array<f16, ROWS * QUERY_PITCH>;
var<workgroup> cached: array<f16, BLOCK * PITCH>;
var<workgroup> shares_of_keys: array<f16, ROWS * SHARE_PITCH>;
var<workgroup> results: array<f32, ROWS * RESULT_PITCH>;
var<workgroup> largest: array<vec2u, ROWS * PARTS>;
var<workgroup> shifts: array<vec2i, BLOCK>;

var<private> query_shift: i32;

fn value_shift(key: u32) -> i32 { return shifts[key].y; }

// Over `count` neighbouring threads.
fn shifts_among(thread: Thread, count: u32, own: vec2u) -> vec2i {
  largest[thread.index] = own;
  workgroupBarrier();
  var all = own;
  for (var i = 0u; i < unrolled(count); i++) { all = max(all, largest[thread.index / count * count + i]); }
  return vec2(shift_for_f16(all.x), shift_for_f16(all.y));
}

fn take_queries(thread: Thread) {
  var own = 0u;
  for (var column = part; column < unrolled(WIDTH_0); column += PARTS) { own = max(own, magnitude(query_element(column))); }
  query_shift = shifts_among(thread, PARTS, vec2(own)).x;
  for (var column = part; column < unrolled(WIDTH_0); column += PARTS) {
    queries[in_tile * QUERY_PITCH + column] = f16(query_element(column) * power_of_two(query_shift));
  }
  workgroupBarrier();
}

#for s 2
const PAIRS_$s = WIDTH_$s / 2 / LOADERS;
var<private> held_$s: array<vec2f, PAIRS_$s>;

fn hold_$s(thread: Thread, place: Place) -> u32 {
  var most = 0u;
  for (var i = 0u; i < unrolled(PAIRS_$s); i++) {
    let pair = pair_$s(place, row.kv_head, 2 * (i * LOADERS + thread.index % LOADERS));
    held_$s[i] = pair;
    most = max(most, max(magnitude(pair.x), magnitude(pair.y)));
  }
  return most;
}

fn put_$s(thread: Thread, shift: i32) {
  for (var i = 0u; i < unrolled(PAIRS_$s); i++) {
    let at = thread.index / LOADERS * PITCH + 2 * (i * LOADERS + thread.index % LOADERS);
    let pair = vec2h(held_$s[i] * power_of_two(shift));
    cached[at] = pair.x;
    cached[at + 1] = pair.y;
  }
}
#end

// In both products, subgroups take the matrices of the result in turn. Extra ones repeat the work of others.
fn multiply_keys(thread: Thread, place: Place) -> vec4f {
  let own = shifts_among(thread, LOADERS, vec2(hold_0(thread, place), hold_1(thread, place)));
  shifts[thread.index / LOADERS] = own;
  put_0(thread, own.x);
  workgroupBarrier();
  for (var tile = thread.subgroup % TEAMS; tile < ROWS / SIDE * BLOCK / SIDE; tile += TEAMS) {
    let corner = vec2(tile / (BLOCK / SIDE), tile % (BLOCK / SIDE)) * SIDE;
    if corner.x >= p.height { break; }
    var sums = coopLoadT<Sums>(&zeros[0], SIDE);
    for (var column = 0u; column < unrolled(WIDTH_0); column += SIDE) {
      let at = vec2(corner.x * QUERY_PITCH, corner.y * PITCH) + column;
      let left = coopLoadT<Left>(&queries[at.x], QUERY_PITCH);
      let right = coopLoad<Right>(&cached[at.y], PITCH);
      sums = coopMultiplyAdd(left, right, sums);
    }
    let at = corner.x * RESULT_PITCH + corner.y;
    coopStoreT(sums, &results[at], RESULT_PITCH);
  }
  workgroupBarrier();
  put_1(thread, own.y);
  var products: vec4f;
  for (var i = 0u; i < unrolled(4); i++) {
    let key = part + PARTS * i;
    products[i] = times_power_of_two(vec4(results[in_tile * RESULT_PITCH + key]), -query_shift - shifts[key].x).x;
  }
  return products;
}

fn add_values(thread: Thread, place: Place, shares: vec4f, least_shift: i32, factors: vec2f) {
  for (var i = 0u; i < unrolled(4); i++) {
    let key = part + PARTS * i;
    let factor = power_of_two(clamp(14 + least_shift - value_shift(key), -126, 14));
    shares_of_keys[in_tile * SHARE_PITCH + key] = f16(shares[i] * factor);
  }
  workgroupBarrier();
  for (var tile = thread.subgroup % TEAMS; tile < ROWS / SIDE * WIDTH_1 / SIDE; tile += TEAMS) {
    let corner = vec2(tile / (WIDTH_1 / SIDE), tile % (WIDTH_1 / SIDE)) * SIDE;
    if corner.x >= p.height { break; }
    var sums = coopLoadT<Sums>(&zeros[0], SIDE);
    for (var key = 0u; key < unrolled(BLOCK); key += SIDE) {
      let at = vec2(corner.x * SHARE_PITCH + key, key * PITCH + corner.y);
      let left = coopLoadT<Left>(&shares_of_keys[at.x], SHARE_PITCH);
      let right = coopLoadT<Right>(&cached[at.y], PITCH);
      sums = coopMultiplyAdd(left, right, sums);
    }
    let at = corner.x * RESULT_PITCH + corner.y;
    coopStoreT(sums, &results[at], RESULT_PITCH);
  }
  workgroupBarrier();
  for (var i = 0u; row.exists && i < unrolled(QUADS); i++) {
    let at = in_tile * RESULT_PITCH + 4 * (part + PARTS * i);
    let sums = vec4(results[at], results[at + 1], results[at + 2], results[at + 3]);
    totals[i] = fma(times_power_of_two(sums, -14 - least_shift), vec4(factors.y), totals[i] * factors.x);
  }
}

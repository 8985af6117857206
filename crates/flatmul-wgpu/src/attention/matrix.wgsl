
// Attention's two products in cooperative matrices.
//
// A thread has eight neighbouring keys of its row. A *strip* of SIDE rows belongs to SHARERS subgroups, which keep its queries
// and its totals in matrices. Of every 32 keys or columns, each takes TILES matrices.
//
// Totals can be rescaled only through memory. So a row keeps its top and its unit until a share outgrows f16. A thread that sees
// this, or the end of a range of keys, tells the workgroup, which then weighs the block again. A row that had no need of that
// comes out as before.
//
// On an H100 there are registers for one workgroup on a multiprocessor, which waits on its own chain of instructions. So two
// barriers for a block of keys, in place of three, gain nothing.

const SHARE_PITCH = BLOCK / 8 + 1;
const TABLE_PITCH = BLOCK / 4 + 1;

// `shared_bytes` in mod.rs counts all of this.
const SHARES = VALUES + BLOCK * PITCH_1;
const EIGHTS = SHARES + ROWS * SHARE_PITCH;
// The end of the last block that must be weighed again.
var<workgroup> doubted_at: atomic<u32>;

// 32 products or totals of each row, in quads.
#if VECTORS
const IN_QUAD = 1u;
var<workgroup> table: array<vec4f, ROWS * TABLE_PITCH>;
fn quad_at(at: u32) -> vec4f { return table[at]; }
fn put_quad(at: u32, quad: vec4f) { table[at] = quad; }
#else
const IN_QUAD = 4u;
var<workgroup> table: array<f32, ROWS * TABLE_PITCH * IN_QUAD>;
fn quad_at(at: u32) -> vec4f { return vec4(table[4 * at], table[4 * at + 1], table[4 * at + 2], table[4 * at + 3]); }
fn put_quad(at: u32, quad: vec4f) {
  for (var i = 0u; i < 4; i++) { table[4 * at + i] = quad[i]; }
}
#end

const LEAST_UNIT = 0x1p-110f;

// The subgroup's first row and first column, and whether it has any. If subgroups are narrower than was planned
// for, the extra ones repeat the work of others.
var<private> strip: u32;
var<private> first_column: u32;
var<private> multiplies: bool;
var<private> query_size: f32;
// A share times the size of its value, which counts as 256 in the matrices.
var<private> unit = LEAST_UNIT;
var<private> boost = 256 / LEAST_UNIT;
var<private> first_block: u32;
var<private> queries: array<Left, SIDES>;
var<private> totals: array<Sums, CHUNKS * TILES>;

fn own_key(i: u32) -> u32 { return part * OWN + i; }
fn own_quad(i: u32) -> u32 { return in_tile * TABLE_PITCH + 2 * part + i; }
fn owner_of(quad: u32) -> u32 { return quad / 2 % PARTS; }
fn corner(tile: u32) -> u32 { return (strip * TABLE_PITCH + (first_column + tile * SIDE) / 4) * IN_QUAD; }

// The queries go through the keys' memory, 32 at a time.
fn begin(thread: Thread, block: u32) {
  request(block);
  strip = thread.subgroup % TEAMS / SHARERS * SIDE;
  first_column = thread.subgroup % SHARERS * TILES * SIDE;
  // Without the branch, a tall tile is faster though some of its rows may be spare.
  multiplies = (ROWS > 16 && ROWS / SIDE * SHARERS == TEAMS) || strip < p.height;
  first_block = block;
  if index == 0 {
    atomicStore(&unusual_at, 0u);
    atomicStore(&doubted_at, 0u);
  }
  var eights: array<Eight, QUERY_EIGHTS>;
#each i QUERY_EIGHTS
  eights[$i] = queries_at(8 * ($i * PARTS + part));
#end
  var most = 0.0;
#each i QUERY_EIGHTS
  most = max(most, largest_of(floats_of(eights[$i])));
#end
  let shift = shift_for_f16(bitcast<u32>(largest_among(PARTS, most)));
  query_size = pinned(power_of_two(-shift) * p.scale);
  var halves: array<vec4u, QUERY_EIGHTS>;
#each i QUERY_EIGHTS
  halves[$i] = halves_of(floats_of(eights[$i]) * power_of_two(shift));
#end
  for (var turn = 0u; turn * BLOCK < p.height; turn++) {
    if in_tile / BLOCK == turn {
#each i QUERY_EIGHTS
      put_eight(in_tile % BLOCK * PITCH_0 + $i * PARTS + part, halves[$i]);
#end
    }
    workgroupBarrier();
    if strip / BLOCK == turn {
#each k SIDES
      queries[$k] = left_at(strip % BLOCK * PITCH_0 + $k * STRIDE, PITCH_0);
#end
    }
    workgroupBarrier();
  }
#each c CHUNKS
#each t TILES
  totals[$c * TILES + $t] = no_sums();
#end
#end
}

fn multiply_keys() {
#each t TILES
  var sums = no_sums();
#each k SIDES
  sums = coopMultiplyAdd(queries[$k], transposed_right_at((first_column + $t * SIDE) * PITCH_0 + $k * STRIDE, PITCH_0), sums);
#end
  let at = corner($t);
  coopStoreT(sums, &table[at], TABLE_PITCH * IN_QUAD);
#end
}

fn read_scores(unusual: bool) {
#each i 2
  let quad = quad_at(own_quad($i));
#for j 4
  scores[4 * $i + $j] = quad[$j];
#end
#end
  if unusual {
#each i OWN
    scores[$i] = times(scores[$i], times(sizes[own_key($i)].x, query_size));
#end
  } else {
#each i OWN
    scores[$i] = times(scores[$i], times(sizes_of(USUAL_SHIFTS).x, query_size));
#end
  }
}

// Returns the sum of the thread's shares, and the largest of them once each is times the size of its value.
fn weigh_values(unusual: bool) -> vec2f {
  let own = weigh();
  if unusual {
#each i OWN
    shares[$i] = times(shares[$i], sizes[own_key($i)].y);
#end
  } else {
#each i OWN
    shares[$i] = times(shares[$i], sizes_of(USUAL_SHIFTS).y);
#end
  }
  var most = 0.0;
#each i OWN
  most = max(most, shares[$i]);
#end
  return vec2(own, most);
}

// The sum is infinite in a row's first block, so its bits are compared.
fn has_outgrown(weighed: vec2f) -> bool { return (magnitude(weighed.x) > bitcast<u32>(256.0f)) | (weighed.y * 0x1p-7f > unit); }

fn put_shares() {
  var eight: mat2x4f;
#for i 8
  eight[$i / 4][$i % 4] = shares[$i] * boost;
#end
  put_eight(SHARES + in_tile * SHARE_PITCH + part, halves_of(eight));
}

// Brings 32 columns of the totals into the table.
fn show(chunk: u32) {
  workgroupBarrier();
  if multiplies {
#each t TILES
    let at = corner($t);
    coopStoreT(totals[chunk * TILES + $t], &table[at], TABLE_PITCH * IN_QUAD);
#end
  }
  workgroupBarrier();
}

fn rescale(factor: f32) {
#each c CHUNKS
  show($c);
  if row.exists {
#each i 2
    put_quad(own_quad($i), quad_at(own_quad($i)) * factor);
#end
  }
  workgroupBarrier();
  if multiplies {
#each t TILES
    let at = corner($t);
    totals[$c * TILES + $t] = coopLoadT<Sums>(&table[at], TABLE_PITCH * IN_QUAD);
#end
  }
#end
}

fn add_values() {
#each k KEY_SIDES
  let shares = left_at(SHARES + strip * SHARE_PITCH + $k * STRIDE, SHARE_PITCH);
  let at = VALUES + $k * SIDE * PITCH_1 + first_column / 8;
#each c CHUNKS
#each t TILES
  totals[$c * TILES + $t] = coopMultiplyAdd(shares, right_at(at + 4 * $c + $t * STRIDE, PITCH_1), totals[$c * TILES + $t]);
#end
#end
#end
}

// Gives the rows that have outgrown them a new top and unit, and adds the thread's shares to its sum.
fn weigh_again(block: u32, unusual: bool) {
  if row.exists { read_scores(unusual); }
  mask_scores(block);
  let outgrown = largest_among(PARTS, f32(has_outgrown(weigh_values(unusual)) && row.exists)) > 0;
  let keep = raise_top(select(top, largest_among(PARTS, own_peak()), outgrown));
  let weighed = weigh_values(unusual);
  sum = fma(sum, keep, weighed.x);
  let heaviest = max(largest_among(PARTS, weighed.y), LEAST_UNIT);
  var factor = 1.0;
  if outgrown {
    let kept = times(unit, keep);
    unit = max(kept, heaviest);
    boost = pinned(256 / unit);
    factor = pinned(kept / unit);
  }
  if row.exists { put_shares(); }
  if block != first_block { rescale(factor); }
  workgroupBarrier();
}

// Puts the shares of a block as if nothing were unusual, and returns their sum.
fn weigh_first(block: u32) -> f32 {
  if sight.start >= sight.end { return 0; }
  read_scores(false);
  hidden = 0;
  if INTRICATE == 1 { mask_scores(block); }
  let weighed = weigh_values(false);
  if has_outgrown(weighed) | (INTRICATE == 0 && !sees_all(block)) { atomicStore(&doubted_at, block + BLOCK); }
  put_shares();
  return weighed.x;
}

// Goes on to a block that must be weighed again, or to the last, and returns it. With the rescaling inside its loop, NVIDIA's
// driver copies all totals twice in each turn.
fn take_blocks(first: u32) -> u32 {
  var block = first;
  var unusual: bool;
  var again: bool;
  loop {
    let next = after(block);
    unusual = put_keys(block + BLOCK);
    request(next);
    if multiplies { multiply_keys(); }
    workgroupBarrier();
    put_1();
    let own = weigh_first(block);
    workgroupBarrier();
    again = unusual | (atomicLoad(&doubted_at) == block + BLOCK);
    if !again { sum = plus(own, sum); }
    if again | (next >= span.y) { break; }
    if multiplies { add_values(); }
    block = next;
  }
  if again { weigh_again(block, unusual); }
  if multiplies { add_values(); }
  return block;
}

fn leave_totals(at: u32) {
#each c CHUNKS
  show($c);
#each i 2
  let quad = 8 * $c + 2 * part + $i;
  if row.exists && quad < quads() {
    // Joined into one factor, the two could vanish.
    let small = quad_at(own_quad($i)) * 0x1p-20f;
    partials[at + quad] = vec4(pinned(small.x), pinned(small.y), pinned(small.z), pinned(small.w)) * unit;
  }
#end
#end
}

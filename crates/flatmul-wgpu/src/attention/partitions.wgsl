
// What attend.wgsl and fold.wgsl share.
//
// Runs of keys are dealt to partitions by position, which is split-KV (flash-decoding). A row is one query of one head, and
// a tile is up to `height` rows of one KV head, so the heads of grouped-query attention (GQA) share their keys. A tile has a
// workgroup for each of `turns` partitions, from that of its first key on.
//
// A pass over packed queries takes a range of tokens. tiles.wgsl first lists its tiles at the start of the scratch.

const PARTITIONS = 64u;
const RUN = 128u;

struct Row {
  exists: bool,
  sequence: u32,
  kv_head: u32,
  head: u32,
  query: u32,
  // Along the first and the third axis of q, the mask and the outputs. Packed arrays are a batch of one.
  outer: u32,
  line: u32,
  // Among the rows of this pass, in the scratch.
  number: u32,
}

// One program may serve both kinds of queries.
fn is_packed() -> bool { return PACKED == 1 && p.cache.tokens > 0; }

// `tile` counts from the first of this pass.
fn padded_row(tile: u32, in_tile: u32) -> Row {
  let plane = (p.first_tile + tile) / p.tiles;
  let row = (p.first_tile + tile) % p.tiles * p.height + in_tile;
  let kv_head = plane % p.kv_heads;
  let exists = in_tile < p.height && row < p.cache.queries * p.ratio;
  let index = plane / p.kv_heads;
  let query = row / p.ratio;
  return Row(exists, index, kv_head, kv_head * p.ratio + row % p.ratio, query, index, query, tile * p.height + in_tile);
}

fn packed_number(token: u32, head: u32) -> u32 { return (token - p.pass_tokens.x) * p.kv_heads * p.ratio + head; }

// The scratch holds floats, so the list's numbers are moved out of the subnormals, which a driver may flush.
const SMALLEST_NORMAL = vec4(0x800000u);
fn to_list(numbers: vec4u) -> vec4f { return bitcast<vec4f>(numbers + SMALLEST_NORMAL); }
fn from_list(floats: vec4f) -> vec4u { return bitcast<vec4u>(floats) - SMALLEST_NORMAL; }

fn quads() -> u32 { return (p.widths.y + 3) / 4; }

// Where one partition of one row lies in the scratch. It starts with the largest score, the sum of the shares, and the
// partition of turn 0. The sum is 0 if the partition has no key, and negative if a page is missing. The weighted values
// follow.
fn entry(row: Row, turn: u32) -> u32 { return PACKED * p.list + (row.number * p.turns + turn) * (1 + quads()); }


// What attend.wgsl and fold.wgsl share.
//
// Runs of keys are dealt to partitions by position, which is split-KV (flash-decoding). A row is one query of one head, and
// a tile is up to `height` rows of one KV head, so the heads of grouped-query attention (GQA) share their keys. A tile has a
// workgroup for each of `turns` partitions, from that of its first key on.

const PARTITIONS = 64u;
const RUN = 128u;

struct Row {
  exists: bool,
  sequence: u32,
  kv_head: u32,
  head: u32,
  query: u32,
}

// `tile` counts from the first of this pass.
fn row_of(tile: u32, in_tile: u32) -> Row {
  let plane = (p.first_tile + tile) / p.tiles;
  let row = (p.first_tile + tile) % p.tiles * p.height + in_tile;
  let kv_head = plane % p.kv_heads;
  let exists = in_tile < p.height && row < p.cache.queries * p.ratio;
  return Row(exists, plane / p.kv_heads, kv_head, kv_head * p.ratio + row % p.ratio, row / p.ratio);
}

fn quads() -> u32 { return (p.widths.y + 3) / 4; }

// Where one partition of one row lies in the scratch. It starts with the largest score, the sum of the shares, and the
// partition of turn 0. The sum is 0 if the partition has no key, and negative if a page is missing. The weighted values
// follow.
fn entry(tile: u32, in_tile: u32, turn: u32) -> u32 {
  return ((tile * p.height + in_tile) * p.turns + turn) * (1 + quads());
}

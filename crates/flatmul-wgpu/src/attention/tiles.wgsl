
// Lists the tiles of a pass over packed queries. Each sequence has tiles of its own, for its tokens within the pass.
//
// Entry 0 has the range of the tokens that sequences own. Each other is a tile: its sequence, that sequence's first token
// and its queries, and the tile's first row there. A spare tile has no queries. A thread makes one entry.

#write partials array<vec4f>

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let own = thread_number(thread);
  if own >= p.list { return; }
  let first_token = min(query_number(0u), p.cache.tokens);
  var start = query_number(0u);
  var next_entry = 1u;
  var found = vec4(0u);
  for (var index = 0u; index < p.cache.sequences; index++) {
    let end = query_number(index + 1);
    if !are_good_starts(start, end) { break; }
    let within = clamp(vec2(start, end), p.pass_tokens.xx, p.pass_tokens.yy);
    let tiles = ((within.y - within.x) * p.ratio + p.height - 1) / p.height;
    if own - next_entry < tiles {
      found = vec4(index, start, end - start, (within.x - start) * p.ratio + (own - next_entry) * p.height);
    }
    next_entry += tiles;
    start = end;
  }
  if own == 0 { found = vec4(first_token, min(start, p.cache.tokens), 0, 0); }
  partials[own] = to_list(found);
}

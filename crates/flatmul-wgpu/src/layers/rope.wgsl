
// Turns pairs of y [M, H, D] in place. A thread takes one.

struct Parameters {
  rows: u32,
  heads: u32,
  pairs: u32,
  table_rows: u32,
  adjacent: u32,
}

#input positions
#input table
#output y
#write status atomic<u32>

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let pair = thread_number(thread) % p.pairs;
  let head = thread_number(thread) / p.pairs % p.heads;
  let token = thread_number(thread) / p.pairs / p.heads;
  if token >= p.rows { return; }
  let at = y_row(0, token, head) + select(vec2(pair, pair + p.pairs), vec2(2 * pair, 2 * pair + 1), p.adjacent == 1);
  let position = positions_word(positions_row(0, 0, 0) + token);
  var turned = vec2(0.0);
  if position < p.table_rows {
    let cosine = table_load(table_row(0, 0, position) + pair);
    let sine = table_load(table_row(0, 0, position) + p.pairs + pair);
    let old = vec2(y_load(at.x), y_load(at.y));
    turned = fma(old, vec2(cosine), old.yx * vec2(-sine, sine));
  } else {
    atomicOr(&status, BAD_INDEX);
  }
  y_store(at.x, turned.x);
  y_store(at.y, turned.y);
}

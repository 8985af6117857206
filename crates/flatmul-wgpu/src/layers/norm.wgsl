
// RMS norm. A workgroup takes one row, or one head of it. Without x it works in place.

struct Parameters {
  rows: u32,
  heads: u32,
  columns: u32,
  epsilon: f32,
}

#input x
#input weight
#output y

fn element(token: u32, head: u32, column: u32) -> f32 {
  if x_kind() == 0 { return y_load(y_row(0, token, head) + column); }
  return x_load(x_row(0, token, head) + column);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let token = group_number(thread) / p.heads;
  let head = group_number(thread) % p.heads;
  if token >= p.rows { return; }
  var squares = 0.0;
  for (var column = thread.index; column < p.columns; column += THREADS) {
    let value = element(token, head, column);
    squares = fma(value, value, squares);
  }
  let factor = inverseSqrt(plus(sum_of_all(thread, squares) / f32(p.columns), p.epsilon));
  storageBarrier();
  for (var column = 2 * thread.index; column < p.columns; column += 2 * THREADS) {
    var pair = vec2(0.0);
    let count = min(2u, p.columns - column);
    for (var i = 0u; i < count; i++) {
      pair[i] = times(element(token, head, column + i), factor) * weight_load(weight_row(0, 0, head) + column + i);
    }
    y_store_pair(y_row(0, token, head) + column, pair, count == 2);
  }
}


// The Walsh-Hadamard transform. A workgroup takes one block of a row, in its shared memory.

#input x
#input factors
#output y

var<workgroup> values: array<f32, BLOCK>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let row = group_number(thread) / (p.columns / BLOCK);
  let first = group_number(thread) % (p.columns / BLOCK) * BLOCK;
  if row >= p.rows { return; }
  var scale = p.scale;
  if p.epsilon >= 0 {
    var squares = 0.0;
    for (var column = thread.index; column < p.columns; column += THREADS) {
      let value = x_load(x_row(0, 0, row) + column);
      squares = fma(value, value, squares);
    }
    scale = times(scale, inverseSqrt(plus(pinned(pinned(sum_of_all(thread, squares)) / f32(p.columns)), p.epsilon)));
  }
  for (var i = thread.index; i < BLOCK; i += THREADS) {
    let factor = select(factors_load(factors_row(0, 0, 0) + first + i), 1.0, p.inverse != 0);
    values[i] = times(x_load(x_row(0, 0, row) + first + i), factor);
  }
  for (var distance = 1u; distance < BLOCK; distance *= 2) {
    workgroupBarrier();
    for (var pair = thread.index; pair < BLOCK / 2; pair += THREADS) {
      let at = 2 * pair - pair % distance;
      let low = values[at];
      let high = values[at + distance];
      values[at] = low + high;
      values[at + distance] = low - high;
    }
  }
  workgroupBarrier();
  for (var i = thread.index; i < BLOCK; i += THREADS) {
    let factor = select(1.0, factors_load(factors_row(0, 0, 0) + first + i), p.inverse != 0);
    y_store(y_row(0, 0, row) + first + i, times(times(values[i], factor), scale));
  }
}

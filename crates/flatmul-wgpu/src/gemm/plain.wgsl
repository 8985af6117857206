
// The product in f32, with no optional feature. Every row of x goes through the same instructions.

// Registers cannot be indexed by a row. No thread reads another's.
var<workgroup> totals: array<f32, HEIGHT * TILE_ROWS>;

@compute @workgroup_size(TILE_ROWS)
fn main(thread: Thread) {
  let task = task_of(thread);
  if !task.wanted { return; }
  for (var row = 0u; row < task.rows; row++) { totals[row * TILE_ROWS + thread.index] = 0.0; }
  var next = fetch_run(task.row, task.first_run);
  for (var number = task.first_run; number < task.end_run; number++) {
    take(next);
    next = fetch_run(task.row, min(number + 1, task.end_run - 1));
#for i 8
    let weights_$i = vec4(weight(4 * $iu), weight(4 * $iu + 1), weight(4 * $iu + 2), weight(4 * $iu + 3));
#end
    for (var row = 0u; row < task.rows; row++) {
      let at = (number * p.slots + task.slot + row) * (RUN / 4);
      var four = vec4(0.0);
#for i 8
      four = fma(weights_$i, bitcast<vec4f>(staged[at + $i]), four);
#end
      totals[row * TILE_ROWS + thread.index] += sum_of(four);
    }
  }
  for (var row = 0u; row < task.rows; row++) {
    sums[task.sums + row * p.pitch + thread.index] = totals[row * TILE_ROWS + thread.index];
  }
}

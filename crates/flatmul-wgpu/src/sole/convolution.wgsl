
// The short convolution. A thread takes one channel of one sequence.

#input x
#input weights
#output history
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let channel = thread_number(thread) % p.channels;
  let index = thread_number(thread) / p.channels;
  if index >= p.sequences.batch { return; }
  let run = open_run(index);
  let ring = p.sequences.ring;
  var taps: array<f32, TAPS>;
  // The last inputs, the newest first.
  var window: array<f32, TAPS>;
#for i TAPS
  taps[$i] = weights_load(weights_row(0, 0, TAPS - 1 - $i) + channel);
  window[$i] = 0.0;
  if run.is_placed && $i + 1 < TAPS && $i < run.position {
    window[$i] = history_load(history_row(0, run.slot, (run.position - 1 - $i) % ring) + channel);
  }
#end
  for (var token = 0u; token < run.rows; token++) {
    let newest = x_load(x_row(0, 0, run.first_row + token) + channel);
    var moved = newest;
    var sum = 0.0;
#for i TAPS
    let older$i = window[$i];
    window[$i] = moved;
    sum = op_mul_add(moved, taps[$i], sum);
    moved = older$i;
#end
    if p.silu != 0 { sum = op_mul(sum, op_sigmoid(sum)); }
    y_store(y_row(0, 0, run.first_row + token) + channel, select(0.0, sum, run.is_placed));
    if run.is_placed && run.rows - token <= ring {
      history_store(history_row(0, run.slot, (run.position + token) % ring) + channel, newest);
    }
  }
}

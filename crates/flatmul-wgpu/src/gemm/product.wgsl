
// The share of one workgroup: HEIGHT staged rows, 128 rows of weights with a thread for each, and one segment of K (split-K).
// It writes `sums` [segment, slot, pitch] whole, so it has no edges.

#read routes Routes
#write sums array<f32>
#write staged array<vec4u>

struct Task {
  wanted: bool,
  row: u32,  // the thread's row of weights, in the binding
  slot: u32,
  rows: u32,
  first_run: u32,
  end_run: u32,
  sums: u32,
}

fn task_of(thread: Thread) -> Task {
  let slot = thread.group.x * HEIGHT;
  let column = (p.first_block + thread.group.y) * TILE_ROWS;
  let segment = thread.group.z;
  var piece = Piece(0, min(HEIGHT, p.rows - slot));
  if p.routed == 1 { piece = routes.pieces[thread.group.x]; }
  let first = p.first + piece.expert * p.n;
  boost = p.boost;
  return Task(
    first + column >= p.window_start && first + column < p.window_end,
    first + min(column + thread.index, p.n - 1) - p.window_start,
    slot,
    piece.rows,
    segment * p.units / thread.groups.z * RUNS_IN_UNIT,
    (segment + 1) * p.units / thread.groups.z * RUNS_IN_UNIT,
    (segment * p.slots + slot) * p.pitch + column,
  );
}

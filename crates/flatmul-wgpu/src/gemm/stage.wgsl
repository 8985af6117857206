
// Copies the rows of x into the scratch as [run, slot, 32], padded with zeros. A workgroup takes a row.
//
// For cooperative matrices they become f16, each times a power of two that brings its largest element just below 2^15.

struct Parameters {
  columns: u32,
  slots: u32,
  halves: u32,
  routed: u32,
}

#input x
#read routes Routes
#write staged array<u32>
#write shifts array<i32>

fn column_of(start: u32, column: u32) -> f32 {
  if column >= p.columns { return 0.0; }
  return x_load(start + column);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let row = thread.group.x;
  var route = Route(0, row, x_row(0, 0, row), 0);
  if p.routed == 1 { route = routes.rows[row]; }
  if route.expert >= BAD { return; }
  var shift = 0;
  if p.halves == 1 {
    var largest = 0u;
    for (var column = thread.index; column < p.columns; column += THREADS) {
      largest = max(largest, magnitude(x_load(route.x + column)));
    }
    shift = shift_for_f16(largest_of_all(thread, largest));
  }
  if thread.index == 0 { shifts[route.slot] = shift; }
  for (var column = 2 * thread.index; column < (p.columns + 31) / 32 * 32; column += 2 * THREADS) {
    let pair = vec2(column_of(route.x, column), column_of(route.x, column + 1)) * power_of_two(shift);
    let at = (column / 32 * p.slots + route.slot) * 32 + column % 32;
    if p.halves == 1 {
      staged[at / 2] = narrow(F16, pair.x) | (narrow(F16, pair.y) << 16);
    } else {
      staged[at] = bitcast<u32>(pair.x);
      staged[at + 1] = bitcast<u32>(pair.y);
    }
  }
}

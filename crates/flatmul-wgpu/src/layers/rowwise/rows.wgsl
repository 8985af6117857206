
// What the programs of row-wise functions share: their rows and columns, and the order of sums.

#write status atomic<u32>

// A thread's row. Its columns are pairs from `first` up to `end`, a workgroup apart.
struct Share {
  row: u32,
  first: u32,
  end: u32,
}

fn share_of_a_row(thread: Thread) -> Share { return Share(group_number(thread), 2 * thread.index, p.width); }

fn two_columns(thread: Thread) -> Share {
  let in_row = (p.width + 1) / 2;
  let first = thread_number(thread) % in_row * 2;
  return Share(thread_number(thread) / in_row, first, first + 1);
}

// A row's place along each axis, in the order of an array's strides.
struct Position {
  outer: vec2u,
  inner: vec3u,
}

fn position_of(row: u32) -> Position {
  let second = row / p.sizes.x;
  if second == 0 { return Position(vec2(0u), vec3(0, 0, row)); }
  let third = second / p.sizes.y;
  let fourth = third / p.sizes.z;
  let inner = vec3(third % p.sizes.z, second % p.sizes.y, row % p.sizes.x);
  return Position(vec2(fourth / p.sizes.w, fourth % p.sizes.w), inner);
}

fn pick(rows: u32, index: i32, live: bool) -> i32 {
  let found = bitcast<u32>(index) < rows;
  if !found && live { atomicOr(&status, BAD_INDEX); }
  return select(-1, index, found);
}

fn sum_of_row(thread: Thread, own: f32) -> f32 { return pinned(sum_of_all(thread, own)); }

// No thread's own maximum is a NaN.
fn maximum_of_row(thread: Thread, own: f32) -> f32 {
  let largest = bitcast<i32>(largest_of_all(thread, bitcast<u32>(order_of(own)) ^ SIGN) ^ SIGN);
  return float_of(u32(abs(largest)) | select(0u, SIGN, largest < 0));
}

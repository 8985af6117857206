
// Reads a buffer and does nothing else, or first fills it with noise.

#write data array<vec4u>

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let first = group_number(thread) * 8 * THREADS + thread.index;
  var seen = vec4(0u);
  if p.fills == 1 {
    for (var at = first; at < first + 8 * THREADS; at += THREADS) {
      data[at] = ((4 * at + vec4u(0, 1, 2, 3)) * 0x9E3779B1u) | vec4(1u);
    }
    return;
  }
#for i 8
  seen |= data[first + $i * THREADS];
#end
  // Every word is odd, but the compiler cannot know that.
  if dot(seen & vec4(0xFFFFu), vec4(1u)) == 0 { data[first] = seen; }
}


// New keys or values into a cache. A thread takes eight elements.

struct Parameters {
  @size(32) cache: Cache,
  batch: u32,
  heads: u32,
  width: u32,
  bits: u32,  // 0 for a cache of floats
}

#input x
#output elements
#output scales
#output biases

// MLX's scale and bias, step for step as in the core's affine.rs.
fn grid_of(start: u32, levels: f32) -> vec2f {
  var low = x_load(start);
  var high = low;
  for (var i = 1u; i < p.cache.group; i++) {
    low = min(low, x_load(start + i));
    high = max(high, x_load(start + i));
  }
  let size = max(quotient(high - low, levels), 1e-7);
  let from_below = abs(low) > abs(high);
  let anchor = select(high, low, from_below);
  let step = select(-size, size, from_below);
  let steps = round(quotient(anchor, step));
  return select(vec2(quotient(anchor, steps), anchor), vec2(step, 0), steps == 0);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let column = thread_number(thread) % ((p.width + 7) / 8) * 8;
  let line = thread_number(thread) / ((p.width + 7) / 8);
  let query = line % p.cache.queries;
  let head = line / p.cache.queries % p.heads;
  let index = line / p.cache.queries / p.heads;
  if index >= p.batch { return; }
  open_sequence(index);
  let key = key_of(i32(query));
  if i32(query) >= sequence.queries || (key >= 0 && key < first_key()) { return; }
  var place = Place(0, 0, false);
  if key >= 0 { place = place_of(key); }
  if !place.found {
    atomicOr(&status, BAD_INDEX);
    return;
  }

  let source = x_row(index, head, query);
  let start = elements_row(place.outer, head, place.slot);
  if p.bits == 0 {
    for (var i = column; i < min(column + 8, p.width); i += 2) {
      let pair = vec2(x_load(source + i), x_load(source + min(i + 1, p.width - 1)));
      elements_store_pair(start + i, pair, i + 1 < p.width);
    }
    return;
  }
  let levels = f32((1u << p.bits) - 1);
  let grid = grid_of(source + column / p.cache.group * p.cache.group, levels);
  var word = 0u;
  for (var i = column; i < column + 8; i++) {
    let level = quotient(x_load(source + i) - grid.y, grid.x);
    word |= u32(round(clamp(level, 0.0, levels))) << (i * p.bits % 32);
    if (i + 1) * p.bits % 32 == 0 {
      elements_store_word(start + i * p.bits / 32, word);
      word = 0;
    }
  }
  if column % p.cache.group == 0 {
    scales_store(scales_row(place.outer, head, place.slot) + column / p.cache.group, grid.x);
    biases_store(biases_row(place.outer, head, place.slot) + column / p.cache.group, grid.y);
  }
}

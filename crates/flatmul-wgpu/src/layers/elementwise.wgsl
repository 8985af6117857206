
// The operations in which each element of y is made on its own. A thread takes two neighbours.

const COPY = 0u;
const ADD = 1u;
const SILU = 2u;
const GELU = 3u;
const WEIGHTED_SUM = 4u;

struct Parameters {
  inner_shape: vec4u,
  outer_shape: vec2u,
  operation: u32,
  terms: u32,
}

#input a
#input b
#output y

fn combine(outer: vec2u, inner: vec3u, column: u32) -> f32 {
  if p.operation == WEIGHTED_SUM {
    var sum = 0.0;
    for (var term = 0u; term < p.terms; term++) {
      sum = fma(a_load(a_row(0, inner.z, term) + column), b_load(b_row(0, 0, inner.z) + term), sum);
    }
    return sum;
  }
  let x = a_load(a_deep_row(outer, inner) + column * a_step());
  if p.operation == COPY { return x; }
  if p.operation == ADD { return y_load(y_row(0, 0, inner.z) + column) + x; }
  // GELU's (1 + tanh(u)) / 2 is the logistic function of 2u.
  let logit = select(x, times(1.59576912, fma(times(0.044715, x) * x, x, x)), p.operation == GELU);
  let small = share(-abs(logit), 0.0);
  return pinned(times(x, select(1.0, small, logit < 0)) / plus(1.0, small)) * b_load(b_row(0, 0, inner.z) + column);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let sizes = p.inner_shape;
  let column = thread_number(thread) % ((sizes.w + 1) / 2) * 2;
  let row = thread_number(thread) / ((sizes.w + 1) / 2);
  let inner = vec3(row / sizes.z / sizes.y % sizes.x, row / sizes.z % sizes.y, row % sizes.z);
  let rest = row / (sizes.x * sizes.y * sizes.z);
  let outer = vec2(rest / p.outer_shape.y, rest % p.outer_shape.y);
  if outer.x >= p.outer_shape.x { return; }
  var pair = vec2(0.0);
  let count = min(2u, sizes.w - column);
  for (var i = 0u; i < count; i++) { pair[i] = combine(outer, inner, column + i); }
  y_store_pair(y_deep_row(outer, inner) + column * y_step(), pair, count == 2);
}

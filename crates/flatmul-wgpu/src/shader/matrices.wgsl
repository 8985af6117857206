
// Halves in the workgroup's memory, from which cooperative matrices are loaded. Places and pitches count eights of them,
// and the program has EIGHTS. An odd pitch spreads a matrix's rows over the banks.

#if VECTORS
const CELLS = 2u;
var<workgroup> cells: array<vec4h, CELLS * EIGHTS>;

fn put_eight(at: u32, words: vec4u) {
  cells[2 * at] = bitcast<vec4h>(words.xy);
  cells[2 * at + 1] = bitcast<vec4h>(words.zw);
}
#else
const CELLS = 8u;
var<workgroup> cells: array<f16, CELLS * EIGHTS>;

fn put_eight(at: u32, words: vec4u) {
#for i 4
  cells[CELLS * at + 2 * $i] = bitcast<vec2h>(words[$i]).x;
  cells[CELLS * at + 2 * $i + 1] = bitcast<vec2h>(words[$i]).y;
#end
}
#end

// The eights along a side of a matrix.
const STRIDE = SIDE / 8;

fn halves_of(eight: mat2x4f) -> vec4u { return vec4(bitcast<vec2u>(vec4h(eight[0])), bitcast<vec2u>(vec4h(eight[1]))); }

fn left_at(at: u32, pitch: u32) -> Left {
  let cell = CELLS * at;
  return coopLoadT<Left>(&cells[cell], CELLS * pitch);
}

fn right_at(at: u32, pitch: u32) -> Right {
  let cell = CELLS * at;
  return coopLoadT<Right>(&cells[cell], CELLS * pitch);
}

fn transposed_right_at(at: u32, pitch: u32) -> Right {
  let cell = CELLS * at;
  return coopLoad<Right>(&cells[cell], CELLS * pitch);
}

#read zeros array<f32>

// Metal leaves a matrix that is constructed from nothing undefined.
fn no_sums() -> Sums {
#if VECTORS
  return Sums();
#else
  return coopLoadT<Sums>(&zeros[0], SIDE);
#end
}

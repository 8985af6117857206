
// Prepared weights of any format, as layout.rs lays them out and describes them. A thread decodes a run of one row.

const TILE_ROWS = 128u;
const RUN = 32u;
const RUNS_IN_UNIT = 4u;
const CODE_WORDS = TILE_ROWS * RUNS_IN_UNIT * BITS;

// The same bytes twice: in pieces, so that loads of codes are wide, and in words.
#if QUADS
#read pieces array<vec4u>
#else
#read pieces array<array<u32, PIECE>>
#end
#read sides array<u32>

struct Run {
  words: array<u32, BITS>,
#if ACROSS
  at: u32,
  column: u32,
#else
  // The scale and the bias of each half.
  first: vec2f,
  second: vec2f,
#end
}

var<private> run: Run;
// A power of two by which all weights are multiplied.
var<private> boost = 1.0f;

// A small float is an f16 whose exponent is short, and so lacks part of its bias.
fn small_float(code: u32, bits: u32, mantissa: u32) -> f32 {
  let rest = code & ((1u << (bits - 1)) - 1);
  let value = widen(F16, (((code >> (bits - 1)) & 1) << 15) | (rest << (10 - mantissa)));
  return value * power_of_two(16 - (1i << (bits - mantissa - 2)));
}

fn e4m3(code: u32) -> f32 { return from_bits(select(bitcast<u32>(small_float(code, 8u, 3u)), NAN, (code & 0x7F) == 0x7F)); }

#if PLANES
// A row's string of scales and biases, from one byte on, as far as its word goes.
fn side_bits(at: u32, byte: u32) -> u32 {
#if ACROSS
  return sides[at + byte / 4] >> (byte % 4 * 8);
#else
  return sides[at + byte / 4 * TILE_ROWS] >> (byte % 4 * 8);
#end
}

fn side(at: u32, plane: u32, index: u32) -> f32 {
  let byte = plane * SCALE_BYTES + index * SCALE_SIZE;
#if FLOAT_SCALES
  return widen(FLOAT_SCALES, side_bits(at, byte));
#else
#if NESTED
  return widen(F16, side_bits(at, plane * SCALE_BYTES)) * f32(bitcast<i32>(side_bits(at, byte + 2) << 24) >> 24);
#else
  let code = side_bits(at, byte) & 0xFF;
#if E8M0_SCALES
  return from_bits((code << 23) | select(0u, 0x400000u, code == 0 || code == 255));
#else
  return e4m3(code);
#end
#end
#end
}
#end

fn scale_and_bias(at: u32, index: u32) -> vec2f {
  var both = vec2f(1, 0);
#for s PLANES
  both[$s] = side(at, $su, index);
#end
  return both * boost;
}

// `row` counts from the start of the binding.
fn fetch(row: u32, number: u32) -> Run {
  let unit = (row / TILE_ROWS * p.units + number / RUNS_IN_UNIT) * UNIT_WORDS;
  let own = row % TILE_ROWS;
  let column = number % RUNS_IN_UNIT * RUN;
  var fetched: Run;
#for i PIECES
  let piece_$i = pieces[unit / PIECE + (column / RUN * PIECES + $i) * TILE_ROWS + own];
#for j PIECE
  fetched.words[$i * PIECE + $j] = piece_$i[$j];
#end
#end
#if ACROSS
  fetched.at = unit + CODE_WORDS + own / GROUP * (PLANES * SCALE_BYTES / 4);
  fetched.column = column;
#else
  fetched.first = scale_and_bias(unit + CODE_WORDS + own, column / GROUP);
  fetched.second = fetched.first;
  if GROUP < RUN { fetched.second = scale_and_bias(unit + CODE_WORDS + own, column / GROUP + 1); }
#end
  return fetched;
}

// The value of an element of `run`, before its scale.
fn element(i: u32) -> f32 {
  // The bits from a border of 16 on. A code that starts in the first 16 ends within 23.
  let word = i * BITS / 32;
  let place = i * BITS % 16;
  var bits = run.words[word];
  if i * BITS % 32 >= 16 {
    bits >>= 16;
    if 16 % BITS != 0 { bits |= run.words[min(word + 1, BITS - 1)] << 16; }
  }
#if INTEGERS
  // In the mantissa of a power of two, a code needs no shift and no conversion.
  let base = (150 - place) << 23;
  return from_bits(base | (bits & (((1u << BITS) - 1) << place))) - (from_bits(base) + f32(ZERO));
#end
#if E4M3
  return e4m3(bits >> place);
#end
#if MANTISSA
  return small_float(bits >> place, BITS, MANTISSA);
#end
#if DENSE
  return widen(DENSE, bits);
#end
}

fn scale_and_bias_of(i: u32) -> vec2f {
#if ACROSS
  return scale_and_bias(run.at, run.column + i);
#else
  return select(run.first, run.second, i >= RUN / 2);
#end
}

fn weight(i: u32) -> f32 {
  let both = scale_and_bias_of(i);
  return fma(element(i), both.x, both.y);
}

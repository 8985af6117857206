
// From a scaled product to a score: a soft cap, and all that hides a key. Without INTRICATE, a row sees one range
// of keys and has no cap.

#input mask

// What one row sees.
struct Sight {
  start: i32,
  end: i32,
  path: vec2u,  // a bit for each query of a tree whose key it sees
  mask: u32,
}

// The keys between those that two queries see, apart from an array and a tree's branches.
fn keys_seen(first: i32, last: i32) -> vec2i {
  let ahead = select(p.window, 1, p.mask == CAUSAL || p.mask == TREE);
  return vec2(max(key_of(first) - p.window + 1, first_key()), min(key_of(last) + ahead, sequence.keys));
}

fn sight_of(row: Row) -> Sight {
  let query = i32(row.query);
  var sight = Sight(0, 0, vec2(0u), mask_row(row.outer, row.head, row.line));
  if !row.exists || query >= sequence.queries { return sight; }
  var depth = query;
  if INTRICATE == 1 && p.mask == TREE {
    depth = -1;
    for (var node = query; node >= 0;) {
      depth++;
      sight.path[node / 32] |= u32(depth < p.window) << u32(node % 32);
      let parent = bitcast<i32>(mask_word(mask_row(0, 0, row.outer) + row.line - row.query + u32(node)));
      if parent < -1 || parent >= node {
        atomicOr(&status, BAD_INDEX);
        return sight;
      }
      node = parent;
    }
    depth = min(depth, p.window - 1);
  }
  let keys = keys_seen(depth, query);
  return Sight(keys.x, keys.y, sight.path, sight.mask);
}

// Within a relative 1e-6. Near zero the quotient would cancel, so the Taylor series takes over.
fn hyperbolic_tangent(x: f32) -> f32 {
  // A NaN takes the series too, since `clamp` would drop it.
  if magnitude(x) >= bitcast<u32>(0.25f) && magnitude(x) <= INFINITY {
    return plus(1.0, -2 / plus(1.0, exp2(clamp(x, -20.0, 20.0) * (2 * LOG2_E))));
  }
  let square = x * x;
  return times(x, fma(fma(fma(fma(62.0 / 2835, square, -17.0 / 315), square, 2.0 / 15), square, -1.0 / 3), square, 1.0));
}

struct Score {
  seen: bool,
  value: f32,
}

fn score_of(sight: Sight, key: i32, product: f32) -> Score {
  let hidden = Score(false, LOWEST);
  if key < sight.start || key >= sight.end { return hidden; }
  if INTRICATE == 0 { return Score(true, product); }
  let at = sight.mask + u32(key) * mask_step();
  let node = key - key_of(0);
  if p.mask == TREE && node >= 0 && ((sight.path[node / 32] >> u32(node % 32)) & 1) == 0 { return hidden; }
  if p.mask == BOOLEAN && ((mask_word(at / 4) >> (at % 4 * 8)) & 0xFF) == 0 { return hidden; }
  var value = product;
  if p.cap > 0 { value = times(p.cap, hyperbolic_tangent(times(value, 1 / p.cap))); }
  if p.mask == ADDITIVE {
    let bias = mask_load(at);
    if is_minus_infinity(bias) { return hidden; }
    value = plus(value, bias);
    value = select(value, LOWEST, is_minus_infinity(value));
  }
  return Score(true, value);
}

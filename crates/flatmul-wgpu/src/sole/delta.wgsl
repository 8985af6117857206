
// The gated delta rule. A workgroup takes COLUMNS columns of one head of one sequence. TEAMS threads share a column, and each keeps
// HELD rows of its state.
//
// Both sums of a token are over the state before it, `y = decay * Sᵀq + (k · q) * update`, so they cross the workgroup together.

#input q
#input k
#input v
#input a
#input b
#input decay
#output state
#output y
#output journal
#input befores
#input afters

var<workgroup> keys: array<f32, KEY_SIZE>;
var<workgroup> queries: array<f32, KEY_SIZE>;
// For each thread, its part of Sᵀk and Sᵀq. For each team, its part of k · k, q · q and k · q.
var<workgroup> recalls: array<vec2f, THREADS>;
var<workgroup> lengths: array<vec3f, TEAMS>;

var<private> held: array<f32, HELD>;

fn inverse_length(squares: f32) -> f32 { return op_div(1.0, op_sqrt(op_add(squares, p.epsilon))); }

// A token's decay, and the strength of its update.
fn gates_of(row: u32, head: u32) -> vec2f {
  let step = op_add(a_load(a_row(0, 0, row) + head), decay_load(decay_row(0, 0, 1) + head));
  let softplus = op_add(op_ln1p(op_exp(op_neg(op_abs(step)))), op_max(step, 0.0));
  let rate = op_exp(decay_load(decay_row(0, 0, 0) + head));
  return vec2(op_exp(op_neg(op_mul(rate, softplus))), op_sigmoid(b_load(b_row(0, 0, row) + head)));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  let strips = p.value_size / COLUMNS;
  let head = group_number(thread) / strips % p.value_heads;
  let index = group_number(thread) / strips / p.value_heads;
  if index >= p.sequences.batch { return; }
  let column = group_number(thread) % strips * COLUMNS + thread.index % COLUMNS;
  let team = thread.index / COLUMNS;
  let key_head = head / p.divisor % p.key_heads;
  let run = open_run(index);
  let end = run.position + run.rows;
  var before = run.position;
  var after = end;
  if befores_kind() != ABSENT {
    before = befores_word(befores_row(0, 0, 0) + index);
    after = afters_word(afters_row(0, 0, 0) + index);
  }
  let reach = select(run.position, end, after < end);
  let is_legal = before <= run.position && before <= after && after <= end && reach - before <= p.sequences.ring;
  if !run.is_placed || !is_legal {
    if run.is_placed { atomicOr(&status, BAD_INDEX); }
    for (var token = team; token < run.rows; token += TEAMS) { y_store(y_row(0, run.first_row + token, head) + column, 0.0); }
    return;
  }

  let stored = state_row(run.slot, head, team * HELD) + column;
#for i HELD
  held[$i] = select(from_bits(state_word(stored + $i * p.value_size)), 0.0, before == 0);
#end
  for (var position = before; position <= end; position++) {
    if position == after {
#for i HELD
      state_store_word(stored + $i * p.value_size, bitcast<u32>(held[$i]));
#end
    }
    if position == end { break; }
    let is_replayed = position < run.position;
    let row = run.first_row + position - run.position;
    let entry = journal_row(run.slot, position % max(p.sequences.ring, 1u), head);
    workgroupBarrier();
    if thread.index < KEY_SIZE {
      if is_replayed {
        keys[thread.index] = from_bits(journal_word(entry + thread.index));
      } else {
        keys[thread.index] = k_load(k_row(0, row, key_head) + thread.index);
        queries[thread.index] = q_load(q_row(0, row, key_head) + thread.index);
      }
    }
    workgroupBarrier();
    var recall = vec2(0.0);
    var squares = vec3(0.0);
#for i HELD
    let pair$i = vec2(keys[team * HELD + $i], queries[team * HELD + $i]);
    recall = fma(vec2(held[$i]), pair$i, recall);
    squares = fma(pair$i.xyx, pair$i.xyy, squares);
#end
    recalls[thread.index] = recall;
    if thread.index % COLUMNS == 0 { lengths[team] = squares; }
    workgroupBarrier();

    // The log holds keys that are already scaled.
    var key_scale = 1.0;
    var fading = 0.0;
    var update = 0.0;
    if is_replayed {
      update = from_bits(journal_word(entry + KEY_SIZE + column));
      fading = from_bits(journal_word(entry + KEY_SIZE + p.value_size));
    } else {
      let one = pinned(1.0);
      recall = vec2(0.0);
      squares = vec3(0.0);
#for i TEAMS
      recall = fma(recalls[$i * COLUMNS + thread.index % COLUMNS], vec2(one), recall);
      squares = fma(lengths[$i], vec3(one), squares);
#end
      let gates = gates_of(row, head);
      let query_scale = op_mul(inverse_length(squares.y), p.query_scale);
      key_scale = inverse_length(squares.x);
      fading = gates.x;
      let value = v_load(v_row(0, row, head) + column);
      update = op_mul(gates.y, op_mul_add(op_neg(fading), op_mul(recall.x, key_scale), value));
      if team == 0 {
        let sum = op_mul_add(op_mul(squares.z, key_scale), update, op_mul(fading, recall.y));
        y_store(y_row(0, row, head) + column, op_mul(sum, query_scale));
      }
      if position >= after {
        if team == 0 { journal_store_word(entry + KEY_SIZE + column, bitcast<u32>(update)); }
        if column < COLUMNS && thread.index < KEY_SIZE {
          journal_store_word(entry + thread.index, bitcast<u32>(op_mul(keys[thread.index], key_scale)));
          if thread.index == 0 { journal_store_word(entry + KEY_SIZE + p.value_size, bitcast<u32>(fading)); }
        }
      }
    }
#for i HELD
    held[$i] = op_mul_add(op_mul(pair$i.x, key_scale), update, op_mul(fading, held[$i]));
#end
  }
}

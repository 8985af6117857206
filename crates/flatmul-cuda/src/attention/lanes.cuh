
// The order of attention's sums, which no kernel may change, and what both launches of a call share.
//
// Keys are dealt to LANES lanes by absolute position, RUN at a time, like cards to players. Each lane takes its keys
// in order through an online softmax, and the lanes are folded in order by one rule. A sink comes last.
//
// Settings: TYPE, LANES, RUN.

// Mirrors `Parameters` in launch.rs. A row is one query of one head: query by query, the heads of one KV head together.
struct Attention {
  Batch batch;
  Heads q, out, mask, log_sum_exp;
  Planes k, v;
  u64 sinks;
  // A split leaves these for the fold. A seat is one of the lanes that can have keys, and seats go in their order.
  u64 seat_sums;     // f32 [sequence][KV head][row][seat][width]
  u64 seat_weights;  // f32 [sequence][KV head][row][seat][2]: the largest score, and the denominator
  int seats, width;
  int kv_heads, ratio, head_size, value_size;
  int causal, window, settled_keys;
  int last_mask_key;  // 0 where the mask is the same for all keys
  int mask_type, sink_type;
  int aligned;      // whether q, k and v can be copied 16 bytes at a time
  int paired_mask;  // whether an even key's element of the mask can be loaded with the next
  int paired_out;
  float scale, cap;  // the factors before and after a soft cap's tanh. Scores are in units of ln 2

  DEVICE int rows() const { return ratio * batch.queries; }
  // `group` counts the KV heads of all sequences.
  DEVICE int head_of(int group, int row) const { return group % kv_heads * ratio + row % ratio; }
  DEVICE u64 row_of(const Heads& array, int group, int row) const {
    return array.row(group / kv_heads, head_of(group, row), row / ratio);
  }
};

// The denominator of a lane that met a page outside the pool.
constexpr float SPOILED = -1;

// A seat's sums lie as threads hold them, four neighbours at a time. This is the column at an index.
DEVICE int column_at(int index) { return index / 16 * 16 + index / 2 % 2 * 8 + index / 4 % 4 * 2 + index % 2; }

DEVICE float finite_or_zero(float maximum) { return maximum == minus_infinity() ? 0 : maximum; }

// A mask or a sink in the scores' units. The lowest finite value stays finite.
DEVICE float as_score(float logit) { return (logit < -2e38f && logit > minus_infinity() ? -2e38f : logit) * LOG2_E; }

// Joins a lane to the lanes before it. A lane that saw no key changes nothing.
struct Fold {
  float maximum, keep, take;

  DEVICE Fold(float before, float lane) : maximum(larger(before, lane)) {
    keep = power_of_two(before - finite_or_zero(maximum)), take = power_of_two(lane - finite_or_zero(maximum));
  }
  DEVICE float operator()(float before, float lane) const { return fused(lane, take, before * keep); }
};

// From a row's folded lanes to its output.
struct Ending {
  float factor, log_sum_exp;

  DEVICE Ending(const Attention& p, int head, float maximum, float denominator, bool spoiled) {
    const Fold sink(maximum, p.sinks ? as_score(load_float(p.sink_type, p.sinks, head)) : minus_infinity());
    denominator = spoiled ? 0 : sink(denominator, 1);
    factor = denominator == 0 ? 0 : sink.keep * reciprocal(denominator);
    log_sum_exp = (sink.maximum + logarithm(denominator)) * 0.693147182f;
  }
  // Adding zero hides the sign of a zero sum, which hidden keys could change.
  DEVICE float operator()(float sum) const { return fused(sum, factor, 0); }

  DEVICE void store_log_sum_exp(const Attention& p, int group, int row) const {
    if (p.log_sum_exp.address) store_float(F32, p.row_of(p.log_sum_exp, group, row), 0, log_sum_exp);
  }
};

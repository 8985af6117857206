
// The order of attention's sums, which no kernel may change.
//
// Keys are dealt to LANES lanes by absolute position, RUN at a time, like cards to players. Each lane takes its keys
// in order through an online softmax, and the lanes are folded in order by one rule.
//
// Settings: TYPE, LANES, RUN.

// An array of rank 4 whose last axis has stride 1. Mirrors `Heads` in mod.rs.
struct Heads {
  u64 address, batch_stride, head_stride, stride;

  DEVICE u64 row(int sequence, int head, int position) const {
    return address + (sequence * batch_stride + head * head_stride + position * stride) * size_of(TYPE);
  }
};

// Mirrors `Attention` in mod.rs. A row is one query of one head: query by query, the heads of one KV head together.
struct Attention {
  Heads q, k, v, out;
  u64 lane_sums;     // f32 [sequence][KV head][row][lane][value_size]
  u64 lane_weights;  // f32 [sequence][KV head][row][lane][2]: the largest score, and the denominator
  int kv_heads, ratio, queries, keys, head_size, value_size;
  int lanes;  // those that have keys
  int settled_keys, causal;
  int aligned;  // whether q, k and v can be copied 16 bytes at a time
  float scale_log2;

  DEVICE int rows() const { return ratio * queries; }
  // `group` counts the KV heads of all sequences.
  DEVICE u64 row_of(const Heads& array, int group, int row) const {
    return array.row(group / kv_heads, group % kv_heads * ratio + row % ratio, row / ratio);
  }
  DEVICE int keys_seen_by(int row) const { return causal ? most(keys - queries + row / ratio + 1, 0) : keys; }
};

DEVICE float finite_or_zero(float maximum) { return maximum == minus_infinity() ? 0 : maximum; }

// Joins a lane to the lanes before it. A lane that saw no key changes nothing.
struct Fold {
  float maximum, keep, take;

  DEVICE Fold(float before, float lane) : maximum(larger(before, lane)) {
    keep = power_of_two(before - finite_or_zero(maximum)), take = power_of_two(lane - finite_or_zero(maximum));
  }
  DEVICE float operator()(float before, float lane) const { return fused(lane, take, before * keep); }
};

// Adding zero hides the sign of a zero sum, which hidden keys could change.
DEVICE float normalize(float sum, float denominator) { return denominator == 0 ? 0 : sum / denominator + 0.0f; }

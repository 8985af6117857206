
// The order of attention's sums, which no kernel may change, and what both launches of a call share.
//
// Keys are dealt to 32 partitions by absolute position, RUN at a time, like cards to players: two rounds to the first
// 16 partitions, then two to the others. So a short sequence has few partitions to fold, and a long one fills the chip.
// Each partition takes its keys in order through an online softmax, and the partitions are folded in order by one rule.
// A sink comes last. This is split-KV (flash-decoding), with a split that depends on no batch and no length.
//
// Settings: TYPE, PARTITIONS, RUN, PATCH_BYTES, and PACKED for packed queries.

constexpr int ROUND = PARTITIONS / 2, PERIOD = 2 * PARTITIONS;  // the last two count runs

// A bit for each partition that gets one of these runs.
DEVICE u32 partitions_of(u32 first_run, u32 runs) {
  if (runs >= PERIOD) return ~0u;
  const u64 row = (u64(1) << runs) - 1;
  const u64 ring = row << first_run % PERIOD | row >> 1 >> (PERIOD - 1 - first_run % PERIOD);
  const u64 rounds = ring | ring >> ROUND;
  return (u32(rounds) & 0xFFFF) | u32(rounds >> 32) << ROUND;
}

// A partition's first run from `run` on.
DEVICE u32 first_run_of(u32 partition, u32 run) {
  const u32 own = partition + (partition & ROUND);
  return run + least((own - run) % PERIOD, (own + ROUND - run) % PERIOD);
}

// From a run to the next of its partition.
DEVICE u32 runs_to_next(u32 run) { return run & ROUND ? PERIOD - ROUND : ROUND; }

// launch.rs explains the fields.
struct Packed { FIELDS_OF_Packed; };
struct Attention {
  FIELDS_OF_Attention;

  // Comes before a thread writes, or reads what is not settled.
  DEVICE void wait() const { PACKED && packed.overlaps ? work_beside_previous_launch() : wait_for_previous_launch(); }

  DEVICE int rows() const { return ratio * batch.queries; }
  DEVICE int bands() const { return PACKED ? packed.bands : (rows() + 7) / 8u; }
  // `group` counts the KV heads of all sequences, or with packed queries those of all tokens.
  DEVICE int head_of(int group, int row) const { return group % kv_heads * ratio + row % ratio; }
  DEVICE u64 row_of(const Heads& array, int group, int row) const {
    return array.row(group / kv_heads, head_of(group, row), row / ratio);
  }
};

// The denominator of a partition that met a page outside the pool.
constexpr float BAD_PAGE = -1;

DEVICE float finite_or_zero(float maximum) { return maximum == minus_infinity() ? 0 : maximum; }

// Adds a mask's or a sink's logit to a score. Rounding toward zero keeps the lowest finite value finite.
DEVICE float add_logit(float score, float logit) { return fused_toward_zero(logit, LOG2_E, score); }

// Joins a partition to the partitions before it. A partition that saw no key changes nothing.
struct Fold {
  float maximum, keep, take;

  DEVICE Fold(float before, float partition) : maximum(larger(before, partition)) {
    keep = power_of_two(before - finite_or_zero(maximum)), take = power_of_two(partition - finite_or_zero(maximum));
  }
  DEVICE float operator()(float before, float partition) const { return fused(partition, take, before * keep); }
};

// The epilogue: from a row's folded partitions to its output and its log-sum-exp (LSE).
struct Output {
  const Attention& p;
  const int head;
  const u64 out, log_sum_exp;
  float sink = minus_infinity(), factor;

  DEVICE Output(const Attention& p, int group, int row)
      : p(p),
        head(p.head_of(group, row)),
        out(p.row_of(p.out, group, row)),
        log_sum_exp(p.row_of(p.log_sum_exp, group, row)) {}

  DEVICE void load_sink() {
    if (p.sinks) sink = add_logit(0, load_float(p.sink_type, p.sinks, head));
  }

  // The thread that has column 0 `leads`.
  DEVICE void weigh(float maximum, float denominator, bool bad_page, bool leads) {
    const Fold last(maximum, sink);
    denominator = bad_page ? 0 : last(denominator, 1);
    factor = denominator == 0 ? 0 : last.keep * reciprocal(denominator) * p.value_scale;
    store_float(F32, log_sum_exp, 0, (last.maximum + logarithm(denominator)) * 0.693147182f,
                leads && p.log_sum_exp.address);
  }

  // The term that is added is zero, or NaN if the sum is not finite. So it hides what hidden keys could change: the
  // sign of a zero sum, and whether hidden.cuh has made an infinite one NaN.
  DEVICE float element(float sum) const { return fused(sum, factor, sum - sum); }

  // Two neighbours, of those before `end`.
  DEVICE void store(int column, int end, float low, float high) const {
    low = element(low), high = element(high);
    const u64 at = out + column * size_of(TYPE);
    if (p.paired_out)
      store_two<TYPE>(at, low, high, column < end);
    else
      store_float(TYPE, at, 0, low, column < end), store_float(TYPE, at, 1, high, column + 1 < end);
  }

  // The 32 columns from `first` on, of a row of 16-bit floats in whole pieces of 16 bytes. The four lanes of the row
  // swap their pairs, which are at `sums[4 * j]`, so that each stores one piece. The whole warp calls this.
  DEVICE void store_pieces(int first, int end, const float* sums) const {
    const u32 lane = afresh(thread_index()) % 4u;
    float pairs[4];
    UNROLL for (int j = 0; j < 4; j++)
      pairs[j] = as_float(round_pair<TYPE>(element(sums[4 * j]), element(sums[4 * j + 1])));
    UNROLL for (int swap = 0; swap < 4; swap++) {
      const int distance = 1 + swap / 2, low = swap % 2 * 2 / distance, high = low + distance;
      const float other = exchange(lane & distance ? pairs[low] : pairs[high], distance);
      pairs[low] = lane & distance ? other : pairs[low], pairs[high] = lane & distance ? pairs[high] : other;
    }
    const int column = first + 8 * lane;
    if (column < end) store_global_four(out + 2 * column, pairs[0], pairs[1], pairs[2], pairs[3]);
  }
};

// A patch's sums lie as a warp holds them. Lane i has row i / 4, and columns c, c + 1, c + 8 and c + 9 for
// c = i % 4 * 2.
static_assert(PATCH_BYTES == 32 * 16);

// Folds the seats of one patch, which are in shared memory, and stores the columns before `end`. The addresses are the
// thread's own, and `pitch` leads from one seat's weights to the next.
DEVICE void fold_patch(Output& output, u32 sums, u32 weights, u32 pitch, int column, int end) {
  constexpr int BATCH = 8;
  float maximum = minus_infinity(), denominator = 0, totals[4] = {};
  bool bad_page = false;
  ROLLED for (int left = output.p.seats; left > 0;
              left -= BATCH, sums += BATCH * PATCH_BYTES, weights += BATCH * pitch) {
    u32 pairs[BATCH][2], words[BATCH][4] = {};
    UNROLL for (int i = 0; i < BATCH; i++) {
      pairs[i][0] = as_bits(minus_infinity()), pairs[i][1] = 0;
      if (i < left) load_shared<2>(pairs[i], weights + i * pitch);
    }
    // An empty seat may have written no sums.
    UNROLL for (int i = 0; i < BATCH; i++)
      if (as_float(pairs[i][0]) != minus_infinity()) load_shared<4>(words[i], sums + i * PATCH_BYTES);
    UNROLL for (int i = 0; i < BATCH; i++) {
      const Fold fold(maximum, as_float(pairs[i][0]));
      bad_page |= as_float(pairs[i][1]) == BAD_PAGE;
      maximum = fold.maximum, denominator = fold(denominator, as_float(pairs[i][1]));
      UNROLL for (int j = 0; j < 4; j++) totals[j] = fold(totals[j], as_float(words[i][j]));
    }
  }
  output.weigh(maximum, denominator, bad_page, column == 0 && end > 0);
  output.store(column, end, totals[0], totals[1]), output.store(column + 8, end, totals[2], totals[3]);
}

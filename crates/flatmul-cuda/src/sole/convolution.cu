
// The short convolution. A thread takes one channel of every `parts`th chunk of a sequence.
//
// Only the first chunk reads the history, so its thread also writes all of it, afterwards.
//
// Settings: TYPE, TAPS, SILU, THREADS; CHUNK, which is at least TAPS - 1; and KEPT, the rows that go to the history at once.

struct Convolve { FIELDS_OF_Convolve; };

KERNEL(convolution, Convolve, THREADS, 1) {
  admit_next_launch();
  const int tiles = divide_up(p.channels, THREADS), part = block_index() / tiles % p.parts;
  const int channel = block_index() % tiles * THREADS + thread_index();
  const Run run = p.sequences.open(block_index() / tiles / p.parts);
  const bool is_idle = channel >= p.channels || (part > 0 && !run.is_placed);
  if (is_idle) return wait_for_previous_launch();
  if (!run.is_placed) {
    for (u32 token = 0; token < run.rows; token++) store_float(TYPE, p.y.row(run.first_row + token), channel, 0);
    return;
  }

  const u32 ring = p.ring, kept = part > 0 ? 0 : least(run.rows, ring), first_kept = run.rows - kept;
  const u64 across = u64(channel) * size_of(TYPE);
  const u64 history = p.history.row(run.slot) + across, x = p.x.row(run.first_row) + across, y = p.y.row(run.first_row) + across;
  const auto input = [&](u32 token) { return token < run.rows ? load_element(x + token * p.x.strides[0], 0) : 0; };
  float weights[TAPS];
  u32 window[TAPS - 1 + CHUNK], latest[KEPT];
  UNROLL for (int i = 0; i < TAPS; i++) weights[i] = load_float(F32, p.weights.row(i), channel);
  UNROLL for (int i = 0; i < TAPS - 1; i++) {
    const u32 back = TAPS - 1 - i;
    window[i] = part == 0 && back <= run.position ? load_element(history + (run.position - back) % ring * p.history.strides[1], 0) : 0;
  }
  u32 row = kept ? (run.position + first_kept) % ring : 0;
  wait_for_previous_launch();

  // These loads go out with those of the first chunk, so that a short call waits for memory once.
  const auto fetch_latest = [&](u32 first) { UNROLL for (int i = 0; i < KEPT; i++) latest[i] = input(first + i); };
  if (kept) fetch_latest(first_kept);
  ROLLED for (u32 first = part * CHUNK; first < run.rows; first += p.parts * CHUNK) {
    UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++)
      if (i >= TAPS - 1 || first > 0) window[i] = input(first + i - (TAPS - 1));
    UNROLL for (int token = 0; token < CHUNK; token++) {
      float sum = 0;
      UNROLL for (int i = 0; i < TAPS; i++) sum = fused(value_of(window[token + i]), weights[i], sum);
      store_float(TYPE, y + (first + token) * p.y.strides[0], 0, SILU ? sum * op_sigmoid(sum) : sum, first + token < run.rows);
    }
  }
  ROLLED for (u32 first = first_kept; first < run.rows; first += KEPT) {
    if (first > first_kept) fetch_latest(first);
    UNROLL for (int i = 0; i < KEPT; i++, row = row + 1 == ring ? 0 : row + 1) {
      if (i % 4 == 1 && first + i >= run.rows) return;
      store_global<size_of(TYPE)>(first + i < run.rows, history + row * p.history.strides[1], latest[i]);
    }
  }
}

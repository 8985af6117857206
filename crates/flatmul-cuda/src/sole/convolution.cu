
// The short convolution. A thread takes one channel of every `parts`th chunk of a sequence.
//
// Only the first chunk reads the history. Where no other could overwrite what it reads, each stores its own inputs there. Otherwise
// the first chunk's thread writes all of the history, afterwards.
//
// Settings: TYPE, TAPS, SILU, THREADS, and CHUNK, which is at least TAPS - 1.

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

  const u32 ring = p.ring, first_kept = run.rows - least(run.rows, ring);
  const bool keeps_own = run.rows <= CHUNK || run.rows + TAPS - 1 <= ring;
  const u64 across = u64(channel) * size_of(TYPE);
  const u64 history = p.history.row(run.slot) + across, x = p.x.row(run.first_row) + across, y = p.y.row(run.first_row) + across;
  // Loads without conditions go out together. Outside the sequence this repeats its nearest token.
  const auto input = [&](int token) { return load_element(x + u32(least(most(token, 0), run.rows - 1)) * p.x.strides[0], 0); };
  const auto remembered = [&](u32 position) { return history + position % most(ring, 1) * p.history.strides[1]; };
  float weights[TAPS];
  u32 earlier[TAPS];
  UNROLL for (int i = 0; i < TAPS; i++) weights[i] = load_float(F32, p.weights.row(i), channel);
  UNROLL for (int back = 1; back < TAPS; back++)
    earlier[back] = part == 0 && back <= run.position ? load_element(remembered(run.position - back), 0) : 0;
  wait_for_previous_launch();

  ROLLED for (int first = part * CHUNK; first < run.rows; first += p.parts * CHUNK) {
    u32 window[TAPS - 1 + CHUNK];
    UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++) window[i] = input(first + i - (TAPS - 1));
    u64 kept = remembered(run.position + first);
    UNROLL for (int back = 1; back < TAPS; back++) window[TAPS - 1 - back] = first ? window[TAPS - 1 - back] : earlier[back];
    UNROLL for (int i = 0; i < CHUNK; i++) {
      const u32 token = first + i;
      float sum = 0;
      UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fused(value_of(window[i + tap]), weights[tap], sum);
      store_float(TYPE, y + token * p.y.strides[0], 0, SILU ? sum * op_sigmoid(sum) : sum, token < run.rows);
      store_global<size_of(TYPE)>(keeps_own && token >= first_kept && token < run.rows, kept, window[TAPS - 1 + i]);
      kept += p.history.strides[1];
      if (kept == history + ring * p.history.strides[1]) kept = history;
    }
  }
  if (keeps_own || part > 0) return;
  ROLLED for (u32 first = first_kept; first < run.rows; first += CHUNK) {
    u32 latest[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; i++) latest[i] = input(first + i);
    UNROLL for (int i = 0; i < CHUNK; i++)
      store_global<size_of(TYPE)>(first + i < run.rows, remembered(run.position + first + i), latest[i]);
  }
}

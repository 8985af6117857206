
// The short convolution. A thread takes one channel of every `parts`th chunk of a sequence.
//
// Only the first chunk reads the history, so its thread also writes all of it, afterwards.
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

  const u32 ring = p.ring;
  const auto remembered = [&](u32 position) { return p.history.row(run.slot, position % ring); };
  const auto input = [&](u32 token) { return token < run.rows ? load_element(p.x.row(run.first_row + token), channel) : 0; };
  float weights[TAPS];
  u32 window[TAPS - 1 + CHUNK];
  UNROLL for (int i = 0; i < TAPS; i++) weights[i] = load_float(F32, p.weights.row(i), channel);
  UNROLL for (int i = 0; i < TAPS - 1; i++) {
    const u32 back = TAPS - 1 - i;
    window[i] = part == 0 && back <= run.position ? load_element(remembered(run.position - back), channel) : 0;
  }
  wait_for_previous_launch();

  for (u32 first = part * CHUNK; first < run.rows; first += p.parts * CHUNK) {
    UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++)
      if (i >= TAPS - 1 || first > 0) window[i] = input(first + i - (TAPS - 1));
    UNROLL for (int token = 0; token < CHUNK; token++) {
      if (first + token >= run.rows) break;
      float sum = 0;
      UNROLL for (int i = 0; i < TAPS; i++) sum = fused(value_of(window[token + i]), weights[i], sum);
      store_float(TYPE, p.y.row(run.first_row + first + token), channel, SILU ? sum * op_sigmoid(sum) : sum);
    }
  }
  if (part > 0) return;
  for (u32 first = run.rows > ring ? run.rows - ring : 0; first < run.rows; first += CHUNK) {
    UNROLL for (int i = 0; i < CHUNK; i++) window[i] = input(first + i);
    UNROLL for (int i = 0; i < CHUNK; i++) {
      if (first + i >= run.rows) break;
      store_global<size_of(TYPE)>(true, remembered(run.position + first + i) + u64(channel) * size_of(TYPE), window[i]);
    }
  }
}

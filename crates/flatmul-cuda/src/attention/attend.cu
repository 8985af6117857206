
// Attention for a tile of rows that share a KV head. Four warps fill a ring of stages with keys and values. Each
// other warp takes 16 rows through the softmax.
//
// Settings, beside those of tile.cuh:
//   BORROWED   registers of a multiplying thread once the loaders have lent theirs, or 0 if they need not
//   KEPT       registers that a loader then has

// The softmax so far of one thread's two rows. Until `finish`, a denominator covers the thread's own columns.
struct State {
  float sums[SUMS] = {}, maximum[2] = {minus_infinity(), minus_infinity()}, denominator[2] = {};

  // Turns scores into weights, and rescales what came before. In a `fresh` lane nothing did.
  DEVICE void absorb(float (&scores)[SCORES], bool fresh) {
    float raised[2], keep[2];
    UNROLL for (int r = 0; r < 2; r++) {
      if (fresh) maximum[r] = minus_infinity(), denominator[r] = 0;
      raised[r] = maximum[r];
    }
    UNROLL for (int i = 0; i < SCORES; i++) raised[i / 2 % 2] = larger(raised[i / 2 % 2], scores[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      UNROLL for (int other = 1; other <= 2; other++) raised[r] = larger(raised[r], exchange(raised[r], other));
      keep[r] = power_of_two(maximum[r] - finite_or_zero(raised[r]));
      maximum[r] = raised[r], denominator[r] *= keep[r];
    }
    UNROLL for (int i = 0; i < SCORES; i++) {
      scores[i] = power_of_two(scores[i] - finite_or_zero(maximum[i / 2 % 2]));
      denominator[i / 2 % 2] += scores[i];
    }
    if (!fresh)
      UNROLL for (int i = 0; i < SUMS; i++) sums[i] *= keep[i / 2 % 2];
  }

  DEVICE void finish() {
    UNROLL for (int i = 0; i < 4; i++) denominator[i / 2] += exchange(denominator[i / 2], 1 + i % 2);
  }

  DEVICE void join(const State& lane) {
    const Fold folds[2] = {Fold(maximum[0], lane.maximum[0]), Fold(maximum[1], lane.maximum[1])};
    UNROLL for (int r = 0; r < 2; r++)
      maximum[r] = folds[r].maximum, denominator[r] = folds[r](denominator[r], lane.denominator[r]);
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = folds[i / 2 % 2](sums[i], lane.sums[i]);
  }

  // Row r of all lanes, to the output.
  DEVICE void write(const Attention& p, const Tile& tile, int r, int row, int quarter, bool spoiled) const {
    const Ending ending(p, p.head_of(tile.group, row), maximum[r], denominator[r], spoiled);
    const int first = tile.first_column + quarter * 2, columns = p.value_size - first;
    const u64 out = p.row_of(p.out, tile.group, row) + first * SIZE;
    UNROLL for (int j = 0; j < VALUE; j += 8) {
      const float low = ending(sums[j / 2 + 2 * r]), high = ending(sums[j / 2 + 2 * r + 1]);
      if (p.paired_out)
        store_two<TYPE>(out + j * SIZE, low, high, j < columns);
      else
        store_float(TYPE, out, j, low, j < columns), store_float(TYPE, out, j + 1, high, j + 1 < columns);
    }
    if (first == 0) ending.store_log_sum_exp(p, tile.group, row);
  }

  // Row r of one lane, to its seat.
  DEVICE void leave(const Attention& p, const Tile& tile, int r, int row, int quarter, bool spoiled) const {
    const u64 seat = (u64(tile.group) * p.rows() + row) * p.seats + tile.seat;
    const int first = tile.first_column + quarter * 4;
    if (first == 0) store_two<F32>(p.seat_weights + 8 * seat, maximum[r], spoiled ? SPOILED : denominator[r]);
    if (maximum[r] == minus_infinity()) return;
    UNROLL for (int j = 0; j < VALUE; j += 16) {
      const float* own = sums + j / 2 + 2 * r;
      store_global_four(p.seat_sums + (seat * p.width + first + j) * 4, own[0], own[1], own[4], own[5]);
    }
  }
};

// Numbers that are declared settled are read once for the block, before the wait. Were the declaration false, warps
// that each read their own could disagree on the stages, and hang.
DEVICE void share_sequence(const Attention& p, const Shared& shared, const Tile& tile) {
  u32 words[4];
  Sequence(p.batch, tile.group / p.kv_heads).share(words);
  UNROLL for (int i = 0; i < 4; i++) store_shared<4>(shared.sequence() + 4 * i, words[i]);
}

DEVICE Sequence own_sequence(const Attention& p, const Shared& shared, const Tile& tile) {
  u32 words[4];
  if (p.settled_keys > 0)
    load_shared<4>(words, shared.sequence());
  else
    wait_for_previous_launch(), Sequence(p.batch, tile.group / p.kv_heads).share(words);
  return Sequence(words, tile.group / p.kv_heads);
}

// Whether the loaders met a page outside the pool.
DEVICE bool met_bad_page(const Attention& p, const Shared& shared) {
  if (!p.batch.page_table) return false;
  u32 warps[4];
  barrier_wait(shared.loads_ended(), 0);
  load_shared<4>(warps, shared.spoiled());
  return warps[0] | warps[1] | warps[2] | warps[3];
}

DEVICE void work(const Attention& p, const Shared& shared, const Tile& tile, int warp) {
  const int lane = thread_index() % 32u, own_row = 16 * warp + lane / 4, staged = 16 * warp + lane % 16;
  const u64 query = staged < tile.rows ? p.row_of(p.q, tile.group, tile.first_row + staged) : ZEROS;
  wait_for_previous_launch();
  copy_rows<16, SIZE>(p, shared.queries(), 16 * warp, {query, p.q.head_stride, p.head_size * SIZE});
  publish_rows(p, shared.queries_arrived());

  const Sequence sequence = own_sequence(p, shared, tile);
  if (sequence.bad) set_bits_global(p.batch.status, BAD_INDEX);
  Deal deal(p, sequence, tile);
  Masks masks(p, shared, sequence, tile, own_row, lane);
  State total, state;
  Ring ring = {0, 0};
  barrier_wait(shared.queries_arrived(), 0);
  ROLLED for (bool fresh = true; deal.goes_on(); ring.advance()) {
    float scores[SCORES];
    barrier_wait(shared.full(ring.stage, 0), ring.parity);
    show_to_tensor_cores();
    score<TYPE, ENGINE>(scores, shared.queries(), shared.keys(ring.stage), warp, lane,
                        [&] { masks.fetch(deal.key, 0); });
    barrier_arrive(shared.empty(ring.stage, 0));
    masks.apply(scores, deal.key);
    state.absorb(scores, fresh);
    barrier_wait(shared.full(ring.stage, 1), ring.parity);
    show_to_tensor_cores();
    accumulate<TYPE, ENGINE>(state.sums, fresh, scores, shared.values(ring.stage), shared.weights(warp), lane);
    barrier_arrive(shared.empty(ring.stage, 1));
    fresh = deal.advance();
    if (fresh) state.finish();
    if (fresh && WALK) total.join(state);
  }

  const bool spoiled = met_bad_page(p, shared);
  if (spoiled) set_bits_global(p.batch.status, BAD_INDEX);
  UNROLL for (int r = 0; r < 2; r++) {
    if (own_row + 8 * r >= tile.rows) continue;
    if (WALK)
      total.write(p, tile, r, tile.first_row + own_row + 8 * r, lane % 4, spoiled);
    else
      state.leave(p, tile, r, tile.first_row + own_row + 8 * r, lane % 4, spoiled);
  }
}

KERNEL(attend, Attention, THREADS, 1) {
  const Shared shared;
  const Tile tile(p);
  const int warp = uniform(thread_index() / 32u);
  if (thread_index() == 0) {
    UNROLL for (int i = 0; i < 2 * STAGES; i++)
      barrier_init(shared.full(i / 2, i % 2), LOADERS), barrier_init(shared.empty(i / 2, i % 2), tile.workers());
    barrier_init(shared.queries_arrived(), tile.workers()), barrier_init(shared.loads_ended(), LOADERS);
  }
  if (thread_index() == 32 && p.settled_keys > 0) share_sequence(p, shared, tile);
  admit_next_launch();
  sync_block();

  if (warp < LOADERS / 32) {
    if constexpr (BORROWED > 0) lend_registers<KEPT>();
    const Sequence sequence = own_sequence(p, shared, tile);
    Loader{p, shared, sequence, Deal(p, sequence, tile), tile.group % p.kv_heads, tile.first_column}.run<RAW_STAGES>();
  } else if (32 * warp < LOADERS + tile.workers()) {
    if constexpr (BORROWED > 0) borrow_registers<BORROWED>();
    work(p, shared, tile, warp - LOADERS / 32);
  }
}

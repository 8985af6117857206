
// Attention for a tile of rows that share a KV head, so that grouped-query attention (GQA) reads each key once for all
// the heads of a tile. Four producer warps fill a ring of stages with keys and values. Each consumer warp takes 16 rows
// through the softmax. A tile of 8 rows has a team of four warps instead, which needs so few registers that several
// blocks share a multiprocessor: one loads while another starts or ends.
//
// Settings, beside those of tile.cuh:
//   BORROWED   registers of a multiplying thread once the loaders have lent theirs, or 0 if they need not
//   KEPT       registers that a loader then has
//   RESIDENT   the blocks that must fit a multiprocessor's registers
//   MAY_MERGE  whether the blocks can be a cluster that folds its seats

constexpr float LOWEST = -3.40282347e38f;  // of finite floats

DEVICE u32 sent_patches(const Attention& p, const Shared& shared) {
  return shared.sent_weights((p.tile_rows + 15) / 16u * p.seats);
}

// The softmax so far of one thread's two rows. Until `finish`, a denominator covers the thread's own columns.
struct State {
  float sums[SUMS] = {}, maximum[2], denominator[2];

  // Only a partition without keys has a maximum of minus infinity, so that no fold drops the sums of another.
  DEVICE void restart(bool has_keys) {
    UNROLL for (int r = 0; r < 2; r++) maximum[r] = has_keys ? LOWEST : minus_infinity(), denominator[r] = 0;
  }

  // Takes in the largest of a block's scores, and rescales what came before. In a `fresh` partition nothing did.
  DEVICE void raise(const float (&scores)[SCORES], bool fresh) {
    float raised[2] = {maximum[0], maximum[1]}, keep[2];
    UNROLL for (int i = 0; i < SCORES; i += 2)
      raised[i / 2 % 2] = larger(raised[i / 2 % 2], larger(scores[i], scores[i + 1]));
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      UNROLL for (int other = 1; other <= 2; other++) raised[r] = larger(raised[r], exchange(raised[r], other));
      keep[r] = power_of_two(maximum[r] - raised[r]);
      maximum[r] = raised[r], denominator[r] *= keep[r];
    }
    if (!fresh)
      UNROLL for (int i = 0; i < SUMS; i++)
        if (i / 2 % 2 < OWN_ROWS) sums[i] *= keep[i / 2 % 2];
  }

  // Turns the scores of 16 keys into weights.
  DEVICE void weigh(float* scores) {
    UNROLL for (int i = 0; i < 8; i++)
      scores[i] = i / 2 % 2 < OWN_ROWS ? power_of_two(scores[i] - maximum[i / 2 % 2]) : 0;
    UNROLL for (int i = 0; i < 8; i += 2) denominator[i / 2 % 2] += scores[i] + scores[i + 1];
  }

  DEVICE void finish() {
    UNROLL for (int i = 0; i < 2 * OWN_ROWS; i++) denominator[i / 2] += exchange(denominator[i / 2], 1 + i % 2);
  }

  DEVICE void patch(float (&four)[4], int r, int j) const {
    UNROLL for (int i = 0; i < 4; i++) four[i] = sums[8 * j + 2 * r + i / 2 * 4 + i % 2];
  }

  // To a seat in scratch memory.
  DEVICE void leave(const Attention& p, const Tile& tile, int seat, bool bad_page) const {
    const u32 lane = afresh(thread_index()) % 32u, column = tile.first_column + warp_column();
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      const u32 row = own_row() + 8 * r;
      if (row >= tile.rows) return;
      const u64 band = tile.band_of(p, row);
      store_two<F32>(p.seat_weights + (band * p.seats + seat) * 64 + lane / 4 * 8, maximum[r],
                     bad_page ? BAD_PAGE : denominator[r], lane % 4 == 0 && column == 0);
      if (maximum[r] == minus_infinity()) continue;
      u64 at = p.seat_sums + ((band * p.patches + column / 16) * p.seats + seat) * PATCH_BYTES + 16 * lane;
      UNROLL for (int j = 0; j < OWN_PATCHES; j++, at += p.seats * PATCH_BYTES) {
        float four[4];
        patch(four, r, j);
        store_global_four(at, four[0], four[1], four[2], four[3]);
      }
    }
  }

  // To the blocks that fold, through DSMEM. The tile's patches are dealt to the cluster's blocks, and each gets all
  // weights.
  DEVICE void send(const Attention& p, const Shared& shared, const Tile& tile, int warp, bool bad_page) const {
    const u32 lane = afresh(thread_index()) % 32u;
    if (warp / TEAM * 16 >= tile.rows) return;
    const float weights[4] = {maximum[0], bad_page ? BAD_PAGE : denominator[0], maximum[1],
                              bad_page ? BAD_PAGE : denominator[1]};
    ROLLED for (int rank = lane % 4; rank < p.seats && warp % TEAM == 0; rank += 4)
      send_four(rank, shared.sent_weights(warp / TEAM * p.seats + tile.seat) + lane / 4 * 16, weights,
                shared.seats_arrived());
    // Each thread works out where one patch goes, since a warp's chain of divisions would delay the whole cluster.
    const u32 index = OWN_ROWS * OWN_PATCHES * warp + lane, owner = index % p.takers;
    const u32 target = sent_patches(p, shared) + (index - owner + tile.seat) * PATCH_BYTES;
    UNROLL for (int i = 0; i < OWN_ROWS * OWN_PATCHES; i++) {
      if (i == OWN_PATCHES && 16 * warp + 8 >= tile.rows) break;
      float four[4];
      patch(four, i / OWN_PATCHES, i % OWN_PATCHES);
      send_four(from_lane(owner, i), from_lane(target, i) + 16 * lane, four, shared.seats_arrived());
    }
  }
};

// The partitions so far of a walk, for the same two rows. Registers are short, so only the sums are in them.
struct Total {
  const Shared& shared;
  float sums[SUMS] = {};

  DEVICE explicit Total(const Shared& shared) : shared(shared) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++) set(r, minus_infinity(), 0);
  }

  DEVICE void set(int r, float maximum, float denominator) const {
    const u32 lane = afresh(thread_index());
    sync_warp();
    if (lane % 4 < 2)
      store_shared<4>(shared.totals(r) + lane % 2 * 4, as_bits(lane % 2 ? denominator : maximum));
    sync_warp();
  }

  DEVICE void join(const State& partition) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      float before[2];
      load_two_shared<F32>(before, shared.totals(r));
      const Fold fold(before[0], partition.maximum[r]);
      set(r, fold.maximum, fold(before[1], partition.denominator[r]));
      UNROLL for (int i = 0; i < SUMS; i++)
        if (i / 2 % 2 == r) sums[i] = fold(sums[i], partition.sums[i]);
    }
  }

  DEVICE void write(const Attention& p, const Tile& tile, int r, bool bad_page) const {
    const int first = tile.first_column + warp_column(), own = first + afresh(thread_index()) % 4u * 2;
    const int row = own_row() + 8 * r, end = row < tile.rows ? p.value_size : 0;
    float weights[2];
    load_two_shared<F32>(weights, shared.totals(r));
    Output output(p, tile.group, tile.first_row + least(row, tile.rows - 1));
    output.load_sink();
    output.weigh(weights[0], weights[1], bad_page, own == 0 && end > 0);
    if (SIZE == 2 && SUMS % 16 == 0 && p.out_in_pieces)
      UNROLL for (int j = 0; j < SUMS / 16; j++) output.store_pieces(first + 32 * j, end, sums + 16 * j + 2 * r);
    else
      UNROLL for (int j = 0; j < SUMS / 4; j++)
        output.store(own + 8 * j, end, sums[4 * j + 2 * r], sums[4 * j + 2 * r + 1]);
  }
};

// Numbers that are declared settled are read once for the block, before the wait. Were the declaration false, warps
// that each read their own could disagree on the stages, and hang.
DEVICE void share_sequence(const Attention& p, const Shared& shared, const Tile& tile) {
  u32 words[4];
  Sequence(p.batch, tile.group / p.kv_heads).share(words);
  UNROLL for (int i = 0; i < 4; i++) store_shared<4>(shared.sequence() + 4 * i, words[i]);
}

// One warp finds the packed tile of a post and its sequence, for all. A post without a tile gets one of no rows.
DEVICE Owners share_packed_tile(const Attention& p, const Shared& shared, u32 number) {
  const Post post(p, number);
  const Piece piece(p, post.tile, p.packed.tile_rows, !WALK);
  if (thread_index() % 32u == 0) {
    if constexpr (PERSISTENT) {
      store_shared<4>(shared.post(), number);
      store_shared<4>(shared.goes_on(), Post(p, number + block_count()).tile < piece.all_pieces);
    }
    // Only starts that change while they are read can have more bands than the scratch.
    const bool fits = WALK || piece.first_band + (piece.rows(p) + 7) / 8 <= u32(p.bands());
    const int rows = fits ? piece.rows(p) : 0;
    // A sequence's last rows go first, as they see the most keys.
    const int first_row = rows > 0 ? ((rows - 1) / p.packed.tile_rows - piece.index) * p.tile_rows : 0;
    const int tile[4] = {piece.group(p, post.kv_head), first_row, least(p.tile_rows, rows - first_row),
                         post.kv_head * p.bands() + int(piece.first_band) + first_row / 8};
    UNROLL for (int i = 0; i < 4; i++) store_shared<4>(shared.tile() + 4 * i, tile[i]);
    if (rows > 0) {
      Sequence sequence(p.batch, piece.sequence);
      if (!sequence.bad) sequence.queries = piece.queries;
      u32 words[4];
      sequence.share(words);
      UNROLL for (int i = 0; i < 4; i++) store_shared<4>(shared.sequence() + 4 * i, words[i]);
      store_shared<4>(shared.sequence_index(), piece.sequence);
    }
  }
  return piece.owners;
}

// For one thread.
DEVICE void set_up_barriers(const Attention& p, const Shared& shared, const Tile& tile) {
  const int workers = tile.workers(p);
  UNROLL for (int i = 0; i < 2 * MOST_STAGES; i++)
    barrier_init(shared.full(i / 2, i % 2), LOADERS), barrier_init(shared.empty(i / 2, i % 2), workers);
  barrier_init(shared.queries_arrived(), workers), barrier_init(shared.loads_ended(), LOADERS);
}

// Moves a persistent block on to its next tile, if it has one. All threads call this, and the warp that `finds` the
// tile is a multiplying one, since loaders lack the registers.
DEVICE bool open_next_tile(const Attention& p, const Shared& shared, bool finds) {
  if constexpr (!PERSISTENT) return false;
  u32 number, goes_on;
  load_shared<1>(&number, shared.post()), load_shared<1>(&goes_on, shared.goes_on());
  if (!uniform(goes_on)) return false;
  sync_some(TILE_BARRIER, THREADS);
  if (finds) {
    share_packed_tile(p, shared, number + block_count());
    if (thread_index() % 32u == 0)
      ROLLED for (u32 barrier = shared.full(0, 0); barrier <= shared.loads_ended(); barrier += 8) barrier_forget(barrier);
  }
  sync_some(TILE_BARRIER, THREADS);
  const Tile tile(p);
  if (tile.rows == 0) return false;  // only if the starts changed meanwhile
  if (finds && thread_index() % 32u == 0) set_up_barriers(p, shared, tile);
  sync_some(TILE_BARRIER, THREADS);
  return true;
}

DEVICE Sequence own_sequence(const Attention& p, const Shared& shared, const Tile& tile) {
  u32 words[4];
  if constexpr (PACKED) {
    u32 index;
    load_shared<4>(words, shared.sequence()), load_shared<1>(&index, shared.sequence_index());
    return Sequence(words, uniform(index));
  }
  if (p.settled_keys > 0)
    load_shared<4>(words, shared.sequence());
  else
    p.wait(), Sequence(p.batch, tile.group / p.kv_heads).share(words);
  return Sequence(words, tile.group / p.kv_heads);
}

// Whether the loaders met a page outside the pool, once they have ended. It is reported too.
DEVICE bool met_bad_page(const Attention& p, const Shared& shared) {
  if (!p.batch.page_table) return false;
  u32 met;
  barrier_wait(shared.loads_ended(), 0);
  load_shared<1>(&met, shared.bad_pages() + afresh(thread_index()) % (LOADERS / 32) * 4);
  if (met) set_bits_global(p.batch.status, BAD_INDEX);
  return lanes_with(met);
}

// Two warpgroups take turns at the softmax, so that the tensor cores work for the other one meanwhile (ping-pong).
// Left alone they would stay in step, since they wait for the same keys. With a quantized cache the loaders set the pace,
// and turns cost 2% on an H100.
struct Turns {
  static constexpr bool TAKEN = ROWS > 64 && !WALK && !BITS;
  const int own;
  const bool shared;

  DEVICE Turns(const Attention& p, const Tile& tile, int warp) : own(warp / 4), shared(tile.workers(p) > 128) {}

  DEVICE void take(float (&scores)[SCORES]) const {
    if (TAKEN && shared) sync_some(TURN_BARRIER + own, 256);
    if constexpr (TAKEN) pin(scores);
  }
  DEVICE void pass() const {
    if (TAKEN) arrive_at(TURN_BARRIER + 1 - own, 256, shared);
  }
};

// A multiplying warp's pass over the block's keys. Returns whether a second must follow.
DEVICE bool work(const Attention& p, const Shared& shared, int warp, Ring& ring, Pass pass) {
  const Tile tile(p);
  constexpr int STAGED = ROWS / (WORKERS / 32);  // the queries' rows that a warp loads
  const int lane = afresh(thread_index()) % 32u, staged = STAGED * warp + lane % STAGED;
  const u64 query = staged < tile.rows ? p.row_of(p.q, tile.group, tile.first_row + staged) : ZEROS;
  const Sequence sequence = own_sequence(p, shared, tile);
  Deal deal(p, sequence, tile);
  if (MASK == TREE) p.wait();
  Masks masks(p, shared, sequence, tile, lane);
  if (pass == FIRST) {
    if constexpr (MAY_MERGE)
      if (p.merges && !RACECHECK) cluster_wait();  // the other blocks have their barriers
    copy_to(shared.queries(), STAGED * warp, p.head_size * SIZE).scattered<STAGED, 8, SIZE>(p.aligned, query, [&] { p.wait(); });
    publish_rows(p, shared.queries_arrived());
    if (PACKED && p.packed.is_overlapped) p.wait(), admit_next_launch();
    if (sequence.bad) p.wait(), set_bits_global(p.batch.status, BAD_INDEX);
  }

  if (deal.goes_on()) masks.fetch(deal.key, 0);
  if (!deal.goes_on()) barrier_wait(shared.queries_arrived(), 0);  // no copy may outlast the block
  const bool is_checked = pass == FIRST && may_hide(p, sequence);
  State state;
  const Turns turns(p, tile, warp);
  // Takes one block of keys, and returns whether the partition has ended.
  const auto step = [&](bool fresh) {
    float scores[SCORES];
    const auto await = [&](int side) {
      barrier_wait(shared.full(ring.stage, side), ring.parity);
      show_to_tensor_cores();
    };
    await(0);
    score<TYPE, ENGINE>(scores, shared.queries(), shared.keys(ring.stage), shared.table(warp), warp, lane,
                        [&] { await(1); });
    barrier_arrive(shared.empty(ring.stage, 0));
    turns.take(scores);
    masks.apply(scores, deal.key);
    const bool ended = deal.advance();
    if (deal.goes_on()) masks.fetch(deal.key, 0);  // after the fences, which would wait for it
    state.raise(scores, fresh);
    accumulate<VALUE_TYPE, ENGINE>(state.sums, fresh, scores, shared.values(ring.stage), shared.table(warp), lane,
                                   [&](float* some) { state.weigh(some); }, [&] { TEAM > 1 ? await(1) : turns.pass(); });
    barrier_arrive(shared.empty(ring.stage, 1));
    ring.advance(p.stages);
    return ended;
  };
  // Readies the next step of a second pass.
  const auto screen_stage = [&](bool fresh) {
    float scores[SCORES] = {};
    masks.apply(scores, deal.key);
    UNROLL for (int i = 0; i < SUMS; i++) state.sums[i] = fresh ? 0 : state.sums[i];
    barrier_wait(shared.full(ring.stage, 1), ring.parity);
    screen(state.sums, scores, shared.values(ring.stage), tile.workers(p));
    masks.fetch(deal.key, 0);
  };
  // Screening stays outside the inner loop, where merely jumping over it costs 3 to 5% on an H100.
  const auto take_partition = [&] {
    const bool has_keys = WALK || deal.goes_on();
    state.restart(has_keys);
    ROLLED for (bool fresh = true, ended = !has_keys; !ended;) {
      if (pass == SECOND) screen_stage(fresh), fresh = false;
      barrier_wait(shared.queries_arrived(), 0);
      ROLLED do ended = step(fresh), fresh = false;
      while (!ended && pass == FIRST);
    }
    state.finish();
  };

  if constexpr (WALK) {
    Total total(shared);
    ROLLED while (deal.goes_on()) take_partition(), total.join(state);
    if (repeats(shared, tile.workers(p), warp, is_checked, looks_spoiled(total.sums))) return true;
    const bool bad_page = met_bad_page(p, shared);
    UNROLL for (int r = 0; r < OWN_ROWS; r++) total.write(p, tile, r, bad_page);
  } else {
    bool spoiled = false;
    ROLLED for (int seat = tile.seat; seat < p.seats; seat += p.takers) {
      take_partition();
      // A second pass replaces the seats that were left in scratch memory. A block that merges has only its last.
      const bool last = seat + p.takers >= p.seats;
      spoiled |= looks_spoiled(state.sums);
      if (repeats(shared, tile.workers(p), warp, last && is_checked, spoiled)) return true;
      const bool bad_page = last && met_bad_page(p, shared);
      if (!MAY_MERGE || !p.merges)
        state.leave(p, tile, seat, bad_page);
      else if constexpr (MAY_MERGE)
        state.send(p, shared, tile, warp, bad_page);
    }
  }
  return false;
}

DEVICE void multiply_tile(const Attention& p, const Shared& shared, const Tile& tile, int warp) {
  Ring ring = {0, 0};
  const Turns turns(p, tile, warp);
  if (turns.own == 1) turns.pass();
  if (32 * warp < tile.workers(p)) ROLLED for (Pass pass = FIRST; work(p, shared, warp, ring, pass);) pass = SECOND;
}

DEVICE void load_tile(const Attention& p, const Shared& shared, const Tile& tile) {
  const Sequence sequence = own_sequence(p, shared, tile);
  Loader loader = {p, shared, sequence, Deal(p, sequence, tile), tile.group % p.kv_heads, tile.first_column};
  loader.run<RAW_STAGES>(tile);
}

// Folds the patches that were sent to this block. The loaders help, unless they have lent their registers.
DEVICE void merge(const Attention& p, const Shared& shared, const Tile& tile, int warp) {
  constexpr int WARPS_AT_WORK = (BORROWED > 0 ? WORKERS : THREADS) / 32;
  const int lane = thread_index() % 32u, patches = (tile.rows + 7) / 8u * PATCHES;
  p.wait();
  ROLLED for (int first = warp * p.seats; first + tile.seat < patches; first += WARPS_AT_WORK * p.seats) {
    const u32 index = first + tile.seat, band = index / PATCHES, row = 8 * band + lane / 4;
    Output output(p, tile.group, tile.first_row + least(row, tile.rows - 1));
    output.load_sink();
    barrier_wait(shared.seats_arrived(), 0);
    fold_patch(output, sent_patches(p, shared) + first * PATCH_BYTES + 16 * lane,
               shared.sent_weights(band / 2 * p.seats) + lane / 4 * 16 + band % 2 * 8, 128,
               tile.first_column + index % PATCHES * 16 + lane % 4 * 2, row < tile.rows ? p.value_size : 0);
  }
  if (warp == 0) barrier_wait(shared.seats_arrived(), 0);  // a block without patches still gets the weights
}

DEVICE int bytes_to_merge(const Attention& p, const Tile& tile) {
  const int owned = ((tile.rows + 7) / 8u * PATCHES - tile.seat + p.seats - 1) / p.takers;
  return (owned * PATCH_BYTES + (tile.rows + 15) / 16u * 128) * p.seats;
}

KERNEL(attend, Attention, THREADS, RESIDENT) {
  if (!PACKED || !p.packed.is_overlapped) admit_next_launch();
  const Shared shared = {p.stages};
  if constexpr (PACKED) {
    // Were the starts falsely declared settled, the blocks of a cluster could disagree on their tile, and hang.
    if (p.settled_keys == 0 || p.merges) p.wait();
    if (thread_index() < 32) {
      const Owners owners = share_packed_tile(p, shared, block_index());
      // Of a call's launches, that of the shortest sequences does this.
      if (p.packed.fewest_queries == 1) clear_unowned(p, owners);
    }
    sync_block();
  }
  const Tile tile(p);
  // A cluster is idle as a whole. Its launch may not end before the earlier ones.
  if (PACKED && tile.rows == 0) return wait_for_previous_launch();
  const int warp = uniform(thread_index() / 32u);
  if (thread_index() == 0) {
    set_up_barriers(p, shared, tile);
    if constexpr (MAY_MERGE)
      if (p.merges)
        barrier_init(shared.seats_arrived(), 1), barrier_expect(shared.seats_arrived(), bytes_to_merge(p, tile));
  }
  if (!PACKED && thread_index() == 32 && p.settled_keys > 0) share_sequence(p, shared, tile);
  if constexpr (MAY_MERGE) publish_barriers();
  sync_block();
  if constexpr (MAY_MERGE)
    if (p.merges) cluster_arrive();
  // racecheck lets no thread past this wait until all have come to it, where the GPU asks only that all have arrived.
  if constexpr (MAY_MERGE && RACECHECK)
    if (p.merges) cluster_wait();

  if (warp < LOADERS / 32) {
    if constexpr (BORROWED > 0) lend_registers<KEPT>();
    ROLLED do load_tile(p, shared, PERSISTENT ? Tile(p) : tile);
    while (open_next_tile(p, shared, false));
  } else {
    if constexpr (BORROWED > 0) borrow_registers<BORROWED>();
    if constexpr (WALK && TEAM > 1 && !PACKED && !BITS)
      if (block_index() < p.prefetching_blocks) prefetch_keys(p, tile);
    ROLLED do multiply_tile(p, shared, PERSISTENT ? Tile(p) : tile, warp - LOADERS / 32);
    while (open_next_tile(p, shared, warp == LOADERS / 32));
    if constexpr (MAY_MERGE && BORROWED > 0)
      if (p.merges) merge(p, shared, tile, warp - LOADERS / 32);
  }
  if constexpr (MAY_MERGE && BORROWED == 0)
    if (p.merges) merge(p, shared, tile, warp);
  if (PACKED && block_index() == block_count() - 1) wait_for_previous_launch();
}

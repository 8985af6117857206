
// Brings rows of a cache of any layout into shared memory. Each lane finds one row, and its warp copies them all.

// In place of a row's address: fill it with zeros.
constexpr u64 ZEROS = 0;

// Each loading warp has this many of a block's rows.
constexpr int WARP_KEYS = BLOCK / 4;

DEVICE u64 address_from_lane(u64 address, int lane) {
  return u64(from_lane(u32(address >> 32), lane % 32)) << 32 | from_lane(u32(address), lane % 32);
}

// One lane's row of a copy.
struct Row {
  u64 address;
  u64 stride;  // a guess at the distance to the next row. Where it holds, the lanes need not pass addresses around
  int bytes;   // that exist; the rest becomes zeros
  bool wanted = true;
};

// Starts to fill SHARE rows from `first_row` on. Lane i gives row i.
template <int SHARE, int ELEMENT, int COUNT, int BYTES>
DEVICE void copy_rows(const Attention& p, Panels<COUNT, BYTES> to, u32 first_row, Row own) {
  const u32 lane = thread_index() % 32u, wanted = lanes_with(own.wanted);
  if (!p.aligned) {
    ROLLED for (int row = 0; row < SHARE; row++) {
      const u64 from = address_from_lane(own.address, row);
      ROLLED for (int byte = lane * ELEMENT; byte < BYTES && wanted >> row & 1; byte += 32 * ELEMENT)
          store_shared<ELEMENT>(to.at(first_row + row, byte),
                                from != ZEROS && byte < own.bytes ? load_global<ELEMENT>(from + byte) : 0);
    }
    return;
  }
  // Rows go in chunks that fit the usual page. One instruction copies ACROSS pieces of each of DOWN rows.
  constexpr u32 CHUNK = least(SHARE, 16);
  constexpr u32 ACROSS = BYTES > 256 ? 32 : BYTES > 128 ? 16 : BYTES > 64 ? 8 : 4, DOWN = 32 / ACROSS;
  const u32 down = lane / ACROSS;
  const bool in_line = own.address == address_from_lane(own.address, lane / CHUNK * CHUNK) + lane % CHUNK * own.stride;
  const u32 irregular = lanes_with(!(in_line && own.wanted && own.address != ZEROS));
  ROLLED for (u32 chunk = 0; chunk < SHARE; chunk += CHUNK) {
    ROLLED for (int start = 0; start < BYTES; start += ACROSS * 16) {
      const int byte = start + lane % ACROSS * 16;
      const bool inside = (BYTES % (ACROSS * 16) == 0 || byte < BYTES) && (DOWN <= CHUNK || down < CHUNK);
      const u32 corner = to.at(first_row + chunk + down, byte);
      const auto target = [&](u32 row) { return (corner ^ row % 8 * 16) + row * 128; };
      if ((irregular >> chunk) % (1 << CHUNK) == 0) {
        u64 from = address_from_lane(own.address, chunk + down) + byte;
        UNROLL for (u32 row = 0; row < CHUNK; row += DOWN, from += DOWN * own.stride)
          if (inside) copy_async(target(row), from, byte < own.bytes);
      } else if ((wanted >> chunk) % (1 << CHUNK)) {
        // The exchanges of a batch overlap.
        constexpr u32 BATCH = least(divide_up(CHUNK, DOWN), 2);
        ROLLED for (u32 row = 0; row < CHUNK; row += BATCH * DOWN) {
          u64 from[BATCH];
          UNROLL for (u32 i = 0; i < BATCH; i++)
            from[i] = address_from_lane(own.address, chunk + row + i * DOWN + down);
          UNROLL for (u32 i = 0; i < BATCH; i++)
            if (inside && wanted >> (chunk + row + i * DOWN + down) & 1)
              copy_async(target(row + i * DOWN), from[i] + byte, from[i] != ZEROS && byte < own.bytes);
        }
      }
    }
  }
}

DEVICE void publish_stores(u32 barrier) { show_to_tensor_cores(), barrier_arrive(barrier); }

// Arrives at a barrier once this thread's part of `copy_rows` has landed.
DEVICE void publish_rows(const Attention& p, u32 barrier) {
  p.aligned ? arrive_after_copies(barrier) : publish_stores(barrier);
}

// One thread's groups of one row of a quantized block. The lanes that have the same row share them out.
template <int WIDTH>
struct Groups {
  static constexpr int LENGTH = most(GROUP, 1), SHARERS = 32 / WARP_KEYS, COUNT = divide_up(WIDTH / LENGTH, SHARERS);
  u32 scales[COUNT], biases[COUNT];

  static DEVICE int group(int i) { return i * SHARERS + thread_index() % 32 / WARP_KEYS; }

  // Of the `columns` from `first_column` on.
  DEVICE void load(const Planes& planes, Place place, int head, int first_column, int columns) {
    UNROLL for (int i = 0; i < COUNT; i++) {
      const auto load = [&](const Heads& array) {
        return load_global<SIZE>(array.row(place.outer, head, place.slot) + (first_column / LENGTH + group(i)) * SIZE);
      };
      scales[i] = biases[i] = 0;
      if (place.found && group(i) * LENGTH < least(columns, WIDTH))
        scales[i] = load(planes.scales), biases[i] = load(planes.biases);
    }
  }

  template <class Codes, class Floats>
  DEVICE void decode(Codes codes, Floats floats, int row) const {
    constexpr int IN_WORD = 32 / most(BITS, 4), IN_PIECE = 4 * IN_WORD, IN_STORE = 16 / SIZE;
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (group(i) * LENGTH >= WIDTH) continue;
      const float scale = TYPE == F32 ? as_float(scales[i]) : widen(TYPE, scales[i]);
      const float bias = TYPE == F32 ? as_float(biases[i]) : widen(TYPE, biases[i]);
      ROLLED for (int column = group(i) * LENGTH; column < (group(i) + 1) * LENGTH; column += IN_PIECE) {
        u32 words[4];
        load_shared<4>(words, codes.at(row, column * BITS / 8));
        // A code is set into the mantissa of 2^23.
        const auto value = [&](int e) {
          const u32 bytes = BITS == 8 ? words[e / IN_WORD] : words[e / IN_WORD] >> e % 2 * 4 & 0x0F0F0F0F;
          return fused(as_float(pick_bytes(bytes, 0x4B000000, 0x7650 + e % IN_WORD * BITS / 8)) - 8388608, scale, bias);
        };
        UNROLL for (int e = 0; e < IN_PIECE; e += IN_STORE) {
          float piece[4];
          UNROLL for (int w = 0; w < 4; w++) {
            const int low = e + w * IN_STORE / 4;
            piece[w] = TYPE == F32 ? value(low) : as_float(round_pair<TYPE>(value(low), value(low | 1)));
          }
          store_shared_four(floats.at(row, (column + e) * SIZE), piece);
        }
      }
    }
  }
};

struct Loader {
  const Attention& p;
  const Shared& shared;
  const Sequence& sequence;
  Deal deal;
  const int head, first_column;
  const int first_row = uniform(thread_index() / 32) * WARP_KEYS, row = first_row + thread_index() % WARP_KEYS;
  Ring ring = {0, 1};
  bool waited = false, spoiled = false;

  // The place of this thread's row of the present block. A row that no query sees is not read.
  DEVICE Place find() {
    if (deal.key + row < deal.start || deal.key + row >= deal.end) return {0, 0, false};
    const Place place = sequence.place(p.batch, deal.key + row);
    spoiled |= !place.found;
    return place;
  }

  // Of the columns from `first` up to `end`.
  DEVICE Row source(const Heads& array, Place place, int first, int end, bool wanted = true) const {
    constexpr int WIDTH = BITS ? BITS : 8 * SIZE;
    const u64 address = place.found ? array.row(place.outer, head, place.slot) + first * WIDTH / 8 : ZEROS;
    return {address, array.stride, (end - first) * WIDTH / 8, wanted};
  }

  DEVICE bool must_wait() const { return !waited && least(deal.key + BLOCK, deal.end) > p.settled_keys; }
  DEVICE void wait() { wait_for_previous_launch(), waited = true; }

  DEVICE void load_floats() {
    ROLLED for (; deal.goes_on(); deal.advance(), ring.advance()) {
      const Place place = find();
      if (must_wait() && most(deal.key, deal.start) >= p.settled_keys) wait();
      // A block that is settled in part takes two passes, one on each side of the wait.
      const bool twice = must_wait(), settled = deal.key + row < p.settled_keys || !place.found;
      ROLLED for (int last = !twice; last < 2; last++) {
        if (twice && last) wait();
        const bool now = !twice || settled != bool(last);
        barrier_wait(shared.empty(ring.stage, 0), ring.parity);
        copy_rows<WARP_KEYS, SIZE>(p, shared.keys(ring.stage), first_row,
                                   source(p.k.elements, place, 0, p.head_size, now));
        if (last) publish_rows(p, shared.full(ring.stage, 0));
        barrier_wait(shared.empty(ring.stage, 1), ring.parity);
        copy_rows<WARP_KEYS, SIZE>(p, shared.values(ring.stage), first_row,
                                   source(p.v.elements, place, first_column, p.value_size, now));
        if (last) publish_rows(p, shared.full(ring.stage, 1));
      }
    }
  }

  // A warp copies its own rows' codes, and decodes them while those of the next block arrive.
  template <int DEPTH>
  DEVICE void load_codes() {
    Groups<HEAD> k, next_k;
    Groups<VALUE> v, next_v;
    int requested = 0;
    const auto request = [&] {
      if (deal.goes_on()) {
        if (must_wait()) wait();
        const Place place = find();
        const int columns = p.value_size - first_column, stage = requested++ % DEPTH;
        copy_rows<WARP_KEYS, 4>(p, shared.key_codes(stage), first_row, source(p.k.elements, place, 0, HEAD));
        copy_rows<WARP_KEYS, 4>(p, shared.value_codes(stage), first_row,
                                source(p.v.elements, place, first_column, p.value_size));
        next_k.load(p.k, place, head, 0, HEAD), next_v.load(p.v, place, head, first_column, columns);
        deal.advance();
      }
      commit_copies();
    };
    request();
    ROLLED for (int used = 0; used < requested; used++, ring.advance()) {
      k = next_k, v = next_v;
      if (DEPTH > 1) request();
      wait_for_copies<DEPTH - 1>();
      sync_warp();
      barrier_wait(shared.empty(ring.stage, 0), ring.parity);
      k.decode(shared.key_codes(used % DEPTH), shared.keys(ring.stage), row);
      publish_stores(shared.full(ring.stage, 0));
      barrier_wait(shared.empty(ring.stage, 1), ring.parity);
      v.decode(shared.value_codes(used % DEPTH), shared.values(ring.stage), row);
      publish_stores(shared.full(ring.stage, 1));
      sync_warp();
      if (DEPTH == 1) request();
    }
  }

  template <int DEPTH>
  DEVICE void run() {
    if constexpr (DEPTH > 0)
      load_codes<DEPTH>();
    else
      load_floats();
    const u32 any = lanes_with(spoiled);
    if (thread_index() % 32 == 0) store_shared<4>(shared.spoiled() + thread_index() / 32 * 4, any);
    barrier_arrive(shared.loads_ended());
    finish_copies();
  }
};

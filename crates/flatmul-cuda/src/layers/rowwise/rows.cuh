
// What the kernels of row-wise functions share: addresses, types, tails, and the order of sums.
//
// Each kernel comes in two forms with the same arithmetic. The ALIGNED one is for rows of whole, aligned groups of four
// elements, which it loads and stores as vectors, without a branch. The other takes any strides and any width.
//
// Settings: TYPE, that of the activations; THREADS, ROW_THREADS and BATCH, which mod.rs explains.

#define EACH_COLUMN UNROLL for (int i = 0; i < 4; i++)

struct Array { FIELDS_OF_Array; };
struct Call { FIELDS_OF_Call; };

// Elements in memory, `step` bytes apart.
struct Row {
  u64 address, step;
  int length, type;

  DEVICE Row half(int part) const { return {address + u32(part * (length / 2)) * step, step, length / 2, type}; }
  // Zero outside the row.
  DEVICE float at(int column) const {
    return u32(column) < u32(length) ? load_float(type, address + u32(column) * step, 0) : 0;
  }
};

// Where one row of the call starts in each array.
template <int ARRAYS>
struct Rows {
  u64 starts[ARRAYS];

  DEVICE Rows(const Call& p, u64 row) {
    UNROLL for (int i = 0; i < ARRAYS; i++) starts[i] = p.arrays[i].address;
    ROLLED for (int axis = 0; axis < p.inner_axes; axis++) {
      const u64 outer = row / p.sizes[axis];
      const u32 place = row - outer * p.sizes[axis];
      UNROLL for (int i = 0; i < ARRAYS; i++) starts[i] += place * p.arrays[i].inner_strides[axis];
      row = outer;
    }
    UNROLL for (int i = 0; i < ARRAYS; i++) starts[i] += u32(row) * p.arrays[i].outer_stride;
  }

  // No output starts at an odd address, so this always waits. But the condition keeps the assembler from moving the
  // loads of the parameters, and the arithmetic on them, to after the wait.
  DEVICE void wait() const {
    u64 common = ~u64(0);
    UNROLL for (int i = 0; i < ARRAYS; i++) common &= starts[i];
    if (common != ~u64(0)) wait_for_previous_launch();
  }

  // `picked` is the row of a table. Row -1 has no elements.
  DEVICE Row of(const Call& p, int array, int type, int picked = 0) const {
    const Array& own = p.arrays[array];
    return {starts[array] + u32(picked) * own.row_stride, own.step, picked < 0 ? 0 : own.length, type};
  }
};

// A block loads its row and then sums it, so too few loads are under way to fill the memory's bandwidth. It therefore asks
// the L2 for the row of a later block. The first block asks for an array that all rows share, such as a norm's weight,
// which then arrives during the wait.
DEVICE void prefetch_row(const Call& p, int array) {
  const Array& own = p.arrays[array];
  const u64 row = u64(block_index()) + p.rows_ahead, byte = 128 * thread_index();
  const bool wanted = own.outer_stride == 0 ? block_index() == 0 : row < p.rows;
  if (wanted && p.inner_axes == 0 && own.step <= 4 && byte < own.length * own.step)
    prefetch_line(own.address + row * own.outer_stride + byte);
}

DEVICE int pick(const Call& p, int table, int index, bool live) {
  const bool found = u32(index) < u32(p.arrays[table].rows);
  if (!found && live) set_bits_global(p.status, BAD_INDEX);
  return found ? index : -1;
}

// Whether the thread's column `i` is in the row.
template <bool ALIGNED>
DEVICE bool has_column(const Call& p, int column, int i) {
  return column + (ALIGNED ? 0 : i) < p.width;
}

// Four neighbours in a row, as they are stored. Those past its end are zeros.
template <bool ALIGNED>
struct Four {
  u32 words[4] = {};

  DEVICE Four() {}
  DEVICE Four(const Row& row, int column) {
    if constexpr (ALIGNED) {
      const u64 at = row.address + u64(u32(column)) * size_of(row.type);
      if (column < row.length) load_global_two(words, at);
      if (column < row.length && row.type == F32) load_global_two(words + 2, at + 8);
    } else {
      EACH_COLUMN {
        const u64 at = row.address + u32(column + i) * row.step;
        if (column + i < row.length) words[i] = row.type == F32 ? load_global<4>(at) : load_global<2>(at);
      }
    }
  }

  // Where the type is not a constant, widening in every way and then choosing takes no branch.
  DEVICE float get(int type, int i) const {
    const u32 pair = words[ALIGNED ? i / 2 : i];
    const float f16 = widen(F16, pair, ALIGNED && i % 2), bf16 = widen(BF16, pair, ALIGNED && i % 2);
    return select(select(bf16, f16, type == F16), as_float(words[i]), type == F32);
  }
};

// The eight elements of four neighbouring pairs.
template <bool ALIGNED>
struct FourPairs {
  Four<ALIGNED> low, high;

  DEVICE FourPairs() {}
  DEVICE FourPairs(const Row& row, int column) : low(row, 2 * column), high(row, 2 * column + 4) {}

  DEVICE float get(int type, int i) const { return i < 4 ? low.get(type, i) : high.get(type, i - 4); }
};

// Stores `value` of 0 to 3 from `column` on, as far as the row goes.
template <bool ALIGNED, class Value>
DEVICE void store_four(const Row& row, int column, Value value) {
  const float v[4] = {value(0), value(1), value(2), value(3)};
  const u64 at = row.address + u64(u32(column)) * size_of(row.type);
  if constexpr (!ALIGNED) {
    EACH_COLUMN store_float(row.type, row.address + u32(column + i) * row.step, 0, v[i], column + i < row.length);
  } else if (row.type == F32) {
    if (column < row.length) store_global_four(at, v[0], v[1], v[2], v[3]);
  } else if (row.type == F16) {
    store_global<8>(column < row.length, at, round_pair<F16>(v[0], v[1]), round_pair<F16>(v[2], v[3]));
  } else {
    store_global<8>(column < row.length, at, round_pair<BF16>(v[0], v[1]), round_pair<BF16>(v[2], v[3]));
  }
}

template <bool ALIGNED, class First, class Second>
DEVICE void store_pairs(const Row& row, int column, First first, Second second) {
  UNROLL for (int half = 0; half < 2; half++)
    store_four<ALIGNED>(row, 2 * column + 4 * half,
                        [&](int i) { return i % 2 ? second(2 * half + i / 2) : first(2 * half + i / 2); });
}

template <class Work>
DEVICE void for_each_four_columns(const Call& p, Work work) {
  const u32 in_row = divide_up(p.width, 4);
  for_each_index<THREADS>(p.rows * in_row, [&](u64 index) {
    const u64 row = index / in_row;
    work(row, 4 * int(index - row * in_row));
  });
}

// The threads that take one row: a warp, or a block.
template <int SIZE>
struct Team {
  // The columns between a thread's fetches in a batch, and in the batch of the whole team.
  static constexpr int STRIDE = 4 * SIZE, SPAN = BATCH * STRIDE;
  bool has_shared = false;

  DEVICE int first() const { return 4 * (u32(thread_index()) % SIZE); }
  // Whether the row is too long to stay in registers. A warp is given no such row.
  DEVICE bool reloads(int width) const { return SIZE > 32 && width > SPAN; }

  template <class Fetch>
  DEVICE void load(Fetch* batch, const Row& row, int first) const {
    first = afresh(first);
    UNROLL for (int b = 0; b < BATCH; b++) batch[b] = Fetch(row, first + b * STRIDE);
  }

  // Joins a warp's lanes as a tree, and then the warps' results in four chains. Every thread gets the same bits.
  // gemm/norm.cuh and gemm/epilogue.cuh keep this order.
  template <class Join>
  DEVICE float reduce(float own, Join join) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) own = join(own, exchange(own, distance));
    if constexpr (SIZE == 32) return own;
    // A slower warp may still be reading the results of the reduction before.
    if (has_shared) sync_block();
    has_shared = true;
    if (thread_index() % 32 == 0) store_shared<4>(shared_base() + thread_index() / 32 * 4, as_bits(own));
    sync_block();
    float chains[4];
    UNROLL for (int warp = 0; warp < SIZE / 32; warp += 4) {
      u32 words[4];
      load_shared<4>(words, shared_base() + 4 * warp);
      EACH_COLUMN chains[i] = warp ? join(chains[i], as_float(words[i])) : as_float(words[i]);
    }
    return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
  }

  DEVICE float sum(float own) { return reduce(own, [](float a, float b) { return a + b; }); }
  DEVICE float maximum(float own) { return reduce(own, [](float a, float b) { return larger(a, b); }); }
};

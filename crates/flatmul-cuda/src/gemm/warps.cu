
// y = x * W' without Hopper's instructions: cp.async fills the ring, and each warp multiplies 16 rows of each of
// DEPTH tiles. With 16-bit operands it uses mma.sync, and gives the bits of warpgroups.cu. With f32 operands it
// uses f32 multiply-adds.
//
// Settings: DEPTH, STAGES, and K_SLICES: sets of four warps that take the segments of K in turn, each with its own
// ring. That is split-K within a block.

constexpr int THREADS = 128 * K_SLICES;
// The padding puts the eight rows of an ldmatrix tile in different banks.
constexpr int X_ROW_BYTES = UNIT_K * size_of(OPERAND), X_PITCH = X_ROW_BYTES + 16, X_BYTES = TOKENS * X_PITCH;
constexpr int STAGE_BYTES = X_BYTES + DEPTH * UNIT_BYTES;

using Sums = float[DEPTH][SUMS];

// Adds one stage to the sums, on the tensor cores.
template <Type TYPE>
DEVICE void multiply_stage(Sums& sums, const Product& p, u32 stage, int tile, int thread) {
  UNROLL for (int half = 0; half < 2; half++) {
    Slab<u32> slabs[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) slabs[i].load(stage + X_BYTES + i * UNIT_BYTES, tile + i, half, thread);
    UNROLL for (int first = 0; first < 4; first += 2) {
      u32 a[DEPTH][8];
      UNROLL for (int i = 0; i < DEPTH * 8; i++) {
        slabs[i / 8].reach(4 * first + i % 8);
        a[i / 8][i % 8] = slabs[i / 8].template operands<TYPE, FORM>(4 * first + i % 8, p.unit);
      }
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        u32 b[4];
        load_matrices(b, stage + (8 * chunk + thread % 8) * X_PITCH + half * 128 + first * 32 + thread % 32 / 8 * 16);
        UNROLL for (int i = 0; i < 2 * DEPTH; i++)
          warp_mma<TYPE>(sums[i % DEPTH] + 4 * chunk, a[i % DEPTH] + i / DEPTH * 4, b + i / DEPTH * 2);
      }
    }
  }
}

// In f32, a thread sums its own quarter of the columns, for both its rows and every token.
using Quarters = float[DEPTH][TOKENS][2];

DEVICE void multiply_stage(Quarters& quarters, u32 stage, int tile, int thread) {
  ROLLED for (int half = 0; half < 2; half++) {
    Slab<u32> slabs[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) slabs[i].load(stage + X_BYTES + i * UNIT_BYTES, tile + i, half, thread);
    UNROLL for (int eighth = 0; eighth < 8; eighth++) {
      float w[DEPTH][2][2];
      UNROLL for (int i = 0; i < DEPTH; i++) slabs[i].reach(2 * eighth);
      UNROLL for (int i = 0; i < DEPTH * 4; i++)
        w[i / 4][i / 2 % 2][i % 2] = slabs[i / 4].weight(2 * eighth + i / 2 % 2, i % 2);
      UNROLL for (int token = 0; token < TOKENS; token++) {
        float x[2];
        load_two_shared<F32>(x, stage + token * X_PITCH + (half * SLAB_K + eighth * 8 + thread % 4 * 2) * 4);
        UNROLL for (int i = 0; i < DEPTH * 2; i++) {
          float& sum = quarters[i / 2][token][i % 2];
          sum = fused(w[i / 2][i % 2][1], x[1], fused(w[i / 2][i % 2][0], x[0], sum));
        }
      }
    }
  }
}

// Adds the four quarters, and leaves each sum where the matrix instruction would.
DEVICE void gather(Sums& sums, const Quarters& quarters, int thread) {
  UNROLL for (int i = 0; i < DEPTH * TOKENS * 2; i++) {
    const int tile = i / (2 * TOKENS), token = i / 2 % TOKENS, row = i % 2;
    float sum = quarters[tile][token][row];
    sum += exchange(sum, 1);
    sum += exchange(sum, 2);
    if (token % 8 / 2 == thread % 4) sums[tile][token / 8 * 4 + 2 * row + token % 2] = sum;
  }
}

// Sums one segment from zero. It leaves the K slice's ring idle.
DEVICE void sum_segment(Sums& sums, const Product& p, const Place<DEPTH>& place, int k_slice, int segment) {
  const int thread = thread_index() % 128, first = border(p, segment), count = border(p, segment + 1) - first;
  const auto stage_of = [&](int step) { return shared_base() + (k_slice * STAGES + step % STAGES) * STAGE_BYTES; };
  const auto load_weights = [&](int step) {
    UNROLL for (int tile = 0; tile < DEPTH; tile++) {
      const u64 from = place.unit_address(p, tile, first + step) + thread * 16;
      UNROLL for (int offset = 0; offset < UNIT_BYTES; offset += 2048)
        if (offset + thread * 16 < UNIT_BYTES)
          copy_async(stage_of(step) + X_BYTES + tile * UNIT_BYTES + offset + thread * 16, from + offset);
    }
  };
  const auto load_x = [&](int step) {
    constexpr int PIECES = X_ROW_BYTES / 16;
    const int column = (first + step) * UNIT_K + thread % PIECES * (16 / size_of(OPERAND));
    UNROLL for (int first_row = 0; first_row < TOKENS; first_row += 128 / PIECES) {
      const int row = first_row + thread / PIECES;
      const bool present = place.token + row < p.m && column < p.k;
      const u64 offset = present ? ((place.token + row) * p.x_stride + column) * size_of(OPERAND) : 0;
      copy_async(stage_of(step) + row * X_PITCH + thread % PIECES * 16, p.x + offset, present);
    }
  };

  ROLLED for (int step = 0; step < least(count, STAGES - 1); step++) load_weights(step);
  wait_for_previous_launch();
  ROLLED for (int step = 0; step < STAGES - 1; step++) {
    if (step < count) load_x(step);
    commit_copies();
  }
  Quarters quarters = {};
  // The K slices keep in step. racecheck reports races where each has a barrier of its own.
  ROLLED for (int step = 0; step < divide_up(p.units, SEGMENTS); step++) {
    wait_for_copies<STAGES - 2>();
    sync_block();  // the stage has arrived
    if (step >= count) continue;
    if (step + STAGES - 1 < count)
      load_weights(step + STAGES - 1), load_x(step + STAGES - 1);
    else if (segment + K_SLICES >= SEGMENTS)
      admit_next_launch();
    commit_copies();
    if constexpr (OPERAND == F32)
      multiply_stage(quarters, stage_of(step), place.tile, thread);
    else
      multiply_stage<OPERAND>(sums, p, stage_of(step), place.tile, thread);
  }
  if constexpr (OPERAND == F32) gather(sums, quarters, thread);
}

KERNEL(matmul, Product, THREADS, 1) {
  if (is_spare<DEPTH>(p, block_index())) return;
  const int thread = thread_index() % 128, k_slice = uniform(thread_index() / 128);
  const Place<DEPTH> place(p, block_index());
  // After each round of segments the rings become a table, from which the first K slice adds the others' sums.
  const auto entry = [&](int sender, int i) {
    return shared_base() + (((sender - 1) * DEPTH * CHUNKS + i) * 128 + thread) * 16;
  };
  Sums totals = {};
  ROLLED for (int round = 0; round < SEGMENTS; round += K_SLICES) {
    Sums sums = {};
    if (round > 0) sync_block();
    sum_segment(sums, p, place, k_slice, round + k_slice);
    UNROLL for (int i = 0; i < DEPTH * SUMS; i++) totals[i / SUMS][i % SUMS] += sums[i / SUMS][i % SUMS];
    if constexpr (K_SLICES > 1) {
      sync_block();
      if (k_slice > 0)
        UNROLL for (int i = 0; i < DEPTH * CHUNKS; i++)
          store_shared_four(entry(k_slice, i), sums[i / CHUNKS] + i % CHUNKS * 4);
      sync_block();
      if (k_slice == 0)
        ROLLED for (int sender = 1; sender < K_SLICES; sender++)
          UNROLL for (int i = 0; i < DEPTH * CHUNKS; i++)
            add_from_shared(totals[i / CHUNKS] + i % CHUNKS * 4, entry(sender, i));
    }
  }
  if (k_slice == 0)
    UNROLL for (int tile = 0; tile < DEPTH; tile++)
      Columns(p, place, tile, thread).store(p, place, thread, totals[tile], [](int) { return true; });
}

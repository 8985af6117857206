
// The two products of a step, for a warp's 16 rows, by each ENGINE. The two kinds of tensor instruction give the same
// bits.
//
// Element 4j + i of a fragment is in row (lane / 4 + 8 * (i / 2)) and column (8j + lane % 4 * 2 + i % 2).

// An address in shared memory, as wgmma takes it.
DEVICE u32 in_pieces(u32 address) { return address / 16 & 0x3FFF; }

// The products of the queries with a block of keys. `meanwhile` runs once they are under way.
template <Type T, Engine BY, class Work>
DEVICE void score(float (&scores)[SCORES], Queries q, Keys k, int warp, int lane, Work meanwhile) {
  if constexpr (BY == WARPGROUPS) {
    const u32 rows = in_pieces(q.start + warp / 4u * 64 * 128), keys = in_pieces(k.start);
    mma_fence();
    UNROLL for (int byte = 0; byte < HEAD * 2; byte += 32)
      warpgroup_scores<T>(scores, rows + Queries().at(0, byte) / 16, keys + Keys().at(0, byte) / 16, byte > 0);
    mma_commit();
    meanwhile();
    mma_wait<0>();
    pin(scores);
    return;
  }
  meanwhile();
  UNROLL for (int i = 0; i < SCORES; i++) scores[i] = 0;
  if constexpr (BY == WARPS) {
    UNROLL_BY_4 for (int byte = 0; byte < HEAD * 2; byte += 32) {
      u32 a[4], b[4];
      load_matrices(a, q.at(16 * warp + lane % 16, byte + lane / 16 * 16));
      UNROLL for (int j = 0; j < BLOCK / 16; j++) {
        load_matrices(b, k.at(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16) + j * 16 * 128);
        warp_mma<T>(scores + 8 * j, a, b), warp_mma<T>(scores + 8 * j + 4, a, b + 2);
      }
    }
  } else if constexpr (BY == SCALARS) {
    ROLLED for (int byte = 0; byte < HEAD * SIZE; byte += 2 * SIZE) {
      float queries[2][2], key[2];
      UNROLL for (int r = 0; r < 2; r++) load_two_shared<T>(queries[r], q.at(16 * warp + lane / 4, byte) + r * 8 * 128);
      UNROLL for (int j = 0; j < BLOCK / 4; j++) {
        load_two_shared<T>(key, k.at(lane % 4 * 2 + j % 2, byte) + j / 2 * 8 * 128);
        UNROLL for (int r = 0; r < 2; r++) {
          float& sum = scores[j / 2 * 4 + 2 * r + j % 2];
          sum = fused(queries[r][1], key[1], fused(queries[r][0], key[0], sum));
        }
      }
    }
  }
}

// Adds the values, weighted, to the sums, or if `fresh` replaces those. `weights` holds scores, until `weigh` has had
// them, 16 keys at a time. `table` is the warp's own.
template <Type T, Engine BY, class Weigh>
DEVICE void accumulate(float (&sums)[SUMS], bool fresh, float (&weights)[SCORES], Values v, u32 table, int lane,
                       Weigh weigh) {
  if (BY != WARPGROUPS && fresh)
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
  if constexpr (BY == SCALARS) {
    UNROLL for (int i = 0; i < SCORES; i += 8) weigh(weights + i);
    const u32 rows = table + lane / 4 * WEIGHT_PITCH;
    sync_warp();
    UNROLL for (int i = 0; i < SCORES; i++)
      store_shared<4>(rows + i / 2 % 2 * 8 * WEIGHT_PITCH + (i / 4 * 8 + lane % 4 * 2 + i % 2) * 4,
                      as_bits(weights[i]));
    sync_warp();
    ROLLED for (int key = 0; key < BLOCK; key++) {
      u32 weight[2];
      float value[2];
      UNROLL for (int r = 0; r < 2; r++) load_shared<1>(weight + r, rows + 8 * r * WEIGHT_PITCH + key * 4);
      UNROLL for (int j = 0; j < VALUE / 8; j++) {
        load_two_shared<T>(value, v.at(key, (8 * j + lane % 4 * 2) * SIZE));
        UNROLL for (int i = 0; i < 4; i++)
          sums[4 * j + i] = fused(as_float(weight[i / 2]), value[i % 2], sums[4 * j + i]);
      }
    }
  } else {
    u32 a[SCORES / 2];
    const auto prepare = [&](int step) {
      weigh(weights + 8 * step);
      UNROLL for (int i = 4 * step; i < 4 * step + 4; i++) a[i] = round_pair<T>(weights[2 * i], weights[2 * i + 1]);
    };
    if constexpr (BY == WARPGROUPS) {
      pin(sums);
      // The exponentials of 16 keys overlap the product before them, which takes as long, if there are registers.
      constexpr int GROUPED = WALK && ROWS > 64 ? BLOCK / 16 : 1;
      UNROLL for (int step = 0; step < BLOCK / 16; step++) {
        if (step % GROUPED == 0) {
          UNROLL for (int i = step; i < step + GROUPED; i++) prepare(i);
          mma_fence();
        }
        warpgroup_values<T>(sums, a + 4 * step, in_pieces(v.start) + step * 128, Values::PANEL_BYTES,
                            step > 0 || !fresh);
      }
      mma_commit();
      mma_wait<0>();
      pin(sums);
    } else {
      UNROLL for (int step = 0; step < BLOCK / 16; step++) prepare(step);
      UNROLL for (int j = 0; j < VALUE / 16; j++) {
        UNROLL for (int step = 0; step < BLOCK / 16; step++) {
          u32 b[4];
          load_matrices<true>(b, v.at(lane % 16, j * 32 + lane / 16 * 16) + step * 16 * 128);
          warp_mma<T>(sums + 8 * j, a + 4 * step, b), warp_mma<T>(sums + 8 * j + 4, a + 4 * step, b + 2);
        }
      }
    }
  }
}

// Every instruction that C++ cannot express, one wrapper each. No other file holds PTX, so a host twin of this
// file runs the kernels on a CPU. Addresses are integers: 64 bits in global memory and 32 in shared memory.
//
// Kernels are compiled without contraction, so only an explicit `fused` rounds once.
// Settings are macros, so no template parameter may share the name of one.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(name, Parameters, threads, blocks) \
  extern "C" __global__ __launch_bounds__(threads, blocks) void name(const __grid_constant__ Parameters p)

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
// Keeps the compiler from working out ahead of a loop what follows from this value, which would take registers.
DEVICE u32 afresh(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

// ---- Arithmetic

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float fused_toward_zero(float a, float b, float c) { return __fmaf_rz(a, b, c); }
DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE float smaller(float a, float b) { return fminf(a, b); }
DEVICE float square_root(float x) { return __fsqrt_rn(x); }
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float logarithm(float x) {  // to base 2
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Into the range from 0 to 1. A NaN becomes 0.
DEVICE float saturate(float x) { return __saturatef(x); }
DEVICE float nearest(float x) { return rintf(x); }
DEVICE float f16_to_float(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}
#if __CUDA_ARCH__ >= 890
#define CONVERTS_E4M3
// The two E4M3 numbers in one half of a word, as a pair of f16.
DEVICE u32 convert_e4m3_pair(u32 codes, bool high) {
  if (high)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; cvt.rn.f16x2.e4m3x2 %0, h;}" : "+r"(codes));
  else
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; cvt.rn.f16x2.e4m3x2 %0, l;}" : "+r"(codes));
  return codes;
}
#endif
// Two floats rounded to a 16-bit type, side by side.
template <Type KIND>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (KIND == F16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// a * b + c on both halves, with one rounding. Subnormals are kept.
template <Type KIND>
DEVICE u32 fused_pair(u32 a, u32 b, u32 c) {
  if constexpr (KIND == F16)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// One half of a pair, in both halves. The assembler folds this into the operand of `fused_pair`.
DEVICE u32 splat(u32 pair, bool high) {
  if (high)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}
// The bits of `a` where `mask` is set, and those of `b` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE2;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}
DEVICE int count_bits(u32 bits) { return __popc(bits); }
// Four of the eight bytes of `a` and `b`, numbered by the nibbles of `order`.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 order) { return __byte_perm(a, b, order); }
// The same from bytes below 128, where a nibble of 8 or more gives zero. The instruction copies the byte's top bit then.
DEVICE u32 pick_bytes_or_zeros(u32 a, u32 b, u32 order) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(order));
  return a;
}

// ---- Global memory. Loads bypass the L1, where a launch that overlapped this one may have left old lines.

template <int BYTES>
DEVICE u32 load_global(u64 address) {
  u32 bits;
  if constexpr (BYTES == 1)
    asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  else if constexpr (BYTES == 2)
    asm volatile("ld.global.cg.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  else
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}
DEVICE void load_global_two(u32* w, u64 address) {
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
}
// Brings the 128 bytes around an address into the L2.
DEVICE void prefetch_line(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// A store that is not `present` is skipped without a branch.
template <int BYTES>
DEVICE void store_global(bool present, u64 address, u32 bits, u32 next_bits = 0) {
#define IF_PRESENT(store) "{.reg .pred p; setp.ne.u32 p, %0, 0; @p " store "}" ::"r"(u32(present)), "l"(address)
  if constexpr (BYTES == 1)
    asm volatile(IF_PRESENT("st.global.u8 [%1], %2;"), "r"(bits));
  else if constexpr (BYTES == 2)
    asm volatile(IF_PRESENT("st.global.u16 [%1], %2;"), "h"(u16(bits)));
  else if constexpr (BYTES == 4)
    asm volatile(IF_PRESENT("st.global.u32 [%1], %2;"), "r"(bits));
  else
    asm volatile(IF_PRESENT("st.global.v2.u32 [%1], {%2, %3};"), "r"(bits), "r"(next_bits));
}
DEVICE void store_global_four(u64 address, float a, float b, float c, float d) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(a), "f"(b), "f"(c), "f"(d));
}
// Adds to COUNT 16-bit floats in memory, and rounds to the nearest, as an f32 sum would then be. bf16 needs sm_90.
template <Type KIND, int COUNT>
DEVICE void add_global(bool present, u64 address, u32 bits) {
  if constexpr (KIND == F16 && COUNT == 1)
    asm volatile(IF_PRESENT("red.global.add.noftz.f16 [%1], %2;"), "h"(u16(bits)));
  else if constexpr (KIND == F16)
    asm volatile(IF_PRESENT("red.global.add.noftz.f16x2 [%1], %2;"), "r"(bits));
  else if constexpr (COUNT == 1)
    asm volatile(IF_PRESENT("red.global.add.noftz.bf16 [%1], %2;"), "h"(u16(bits)));
  else
    asm volatile(IF_PRESENT("red.global.add.noftz.bf16x2 [%1], %2;"), "r"(bits));
}
DEVICE void set_bits_global(u64 address, u32 bits) {
  asm volatile("red.global.or.b32 [%0], %1;" ::"l"(address), "r"(bits));
}

// ---- Shared memory

template <int WORDS>
DEVICE void load_shared(u32* w, u32 address) {
  if constexpr (WORDS == 1)
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[0]) : "r"(address));
  else if constexpr (WORDS == 2)
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address));
  else
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
}
template <int BYTES>
DEVICE void store_shared(u32 address, u32 bits) {
  if constexpr (BYTES == 2)
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(u16(bits)));
  else
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(bits));
}
DEVICE void store_shared_four(u32 address, const float* v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
}
// Starts to copy 16 bytes, or, unless `present`, to write 16 zeros without reading.
DEVICE void copy_async(u32 to, u64 from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0));
}
// The same if it is `wanted`. Otherwise it is skipped without a branch.
DEVICE void copy_async_if(bool wanted, u32 to, u64 from, bool present = true) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, q;}" ::
          "r"(to),
      "l"(from), "r"(u32(wanted)), "r"(u32(present)));
}
// An L2 policy for data that is read once, or for data that other blocks will read.
DEVICE u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}
// `copy_async` with such a policy, which saves attention up to 10% on an H100.
//
// From sm_90 on, NVRTC before 13.4 miscompiles this if it can split `to` into a thread's part and a part that the warp
// shares: the instruction then names registers that nothing writes. So `to` must come from an exclusive or with a
// value that the compiler does not know, and be changed only by constants after that. Generations on which we
// cannot run the result do without the policy.
DEVICE void copy_async(u32 to, u64 from, bool present, u64 policy) {
#if __CUDA_ARCH__ <= 900
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0), "l"(policy));
#else
  copy_async(to, from, present);
#endif
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Barriers in shared memory (mbarrier)

DEVICE void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}
// Comes before a barrier is set up anew.
DEVICE void barrier_forget(u32 barrier) { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(barrier) : "memory"); }
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives once this thread's asynchronous copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
// Waits for the end of the phase of this parity. A new barrier has just ended an odd one.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
  asm volatile("{.reg .pred p; again: mbarrier." POLL ".parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// ---- Warps, blocks (CTAs) and launches

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
// Waits for `threads` threads at the barrier numbered `id`, from 1 to 15.
DEVICE void sync_some(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// Counts as one of those threads if `present`, and goes on.
DEVICE void arrive_at(int id, int threads, bool present) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p bar.arrive %0, %1;}" ::"r"(id), "r"(threads), "r"(u32(present))
               : "memory");
}
// Waits as `sync_some` does, and returns whether any thread came with a true `condition`.
DEVICE bool any_of_some(int id, int threads, bool condition) {
  u32 any = condition;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(any)
               : "r"(id), "r"(threads)
               : "memory");
  return any;
}
DEVICE float exchange(float value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
template <class Word>
DEVICE Word from_lane(Word value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
// From lane `index` of the four neighbours that this one belongs to.
DEVICE u32 from_quad(u32 value, int index) { return __shfl_sync(~0u, value, index, 4); }
DEVICE u32 lanes_with(bool condition) { return __ballot_sync(~0u, condition); }
// Tells the compiler that a value is the same throughout the warp.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Programmatic dependent launch (PDL): a kernel may start once the one before it has called `admit_next_launch`.
// Every kernel waits before it writes, or reads what an earlier launch may write. So each launch ends after
// all earlier ones, and a wait covers them all.
//
// By timestamps on an H100, the wait returns 0.5 us after the previous launch ends, and a product's first x takes
// 0.3 us more.
DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// In place of that wait, where the launch before admits this one only after its own wait, and neither touches what the
// other writes. One thread of the grid must still wait.
DEVICE void work_beside_previous_launch() {}
DEVICE void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- A warp's matrix instructions

// Four 8 x 8 tiles of 16-bit elements; lane 8i + r gives the address of row r of tile i.
template <bool TRANSPOSED = false>
DEVICE void load_matrices(u32* w, u32 address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
}
#define WARP_MMA(TYPES)                                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, " \
      "%1, %2, %3};"                                                                                          \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
// d[16 x 8] += a[16 x 16] * b[8 x 16]'.
template <Type KIND>
DEVICE void warp_mma(float* d, const u32* a, const u32* b) {
  if constexpr (KIND == F16)
    WARP_MMA("f16.f16");
  else
    WARP_MMA("bf16.bf16");
}

// ---- Hopper: sm_90a only. The host defines WGMMA_SHAPE and SCORE_SHAPE, with the matching operand lists.
// Other programs may name these first few, in code that they discard.

template <int REGISTERS>
DEVICE void lend_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void borrow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Arrives, and makes the phase wait for `bytes` more bytes.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// The cluster's barrier orders no memory: the default form would fence the whole GPU's.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
// Writes four floats to the cluster's block `rank` through distributed shared memory (DSMEM), and counts them at its
// barrier.
DEVICE void send_four(u32 rank, u32 address, const float* v, u32 barrier) {
  asm volatile(
      "{.reg .u32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [a], {%3, %4, %5, %6}, [b];}" ::"r"(rank),
      "r"(address), "r"(barrier), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
      : "memory");
}

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving uses of an accumulator across a fence or a wait.
template <int COUNT>
DEVICE void pin(float (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}
// Orders ordinary writes to shared memory before wgmma's reads.
DEVICE void show_to_tensor_cores() {
#ifdef WGMMA_SHAPE
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Rows of 128 bytes with their pieces swizzled, from 16 times `start` on.
DEVICE u64 describe_rows(u32 start, u32 panel_bytes = 16) {
  return start + (panel_bytes >> 4 << 16) | u64(1024 >> 4) << 32 | u64(1) << 62;
}
// d[64 x N] = a[64 x 16] * b[N x 16]', plus d if it `adds`. Both are addresses in shared memory, over 16.
template <Type KIND, int COUNT>
DEVICE void warpgroup_scores(float (&d)[COUNT], u32 a, u32 b, bool adds) {
#ifdef SCORE_SHAPE
  if (adds)
    asm volatile("wgmma.mma_async.sync.aligned." SCORE_SHAPE ", 1, 1, 1, 0, 0;"
                 : SCORE_SUMS("+f")
                 : "l"(describe_rows(a)), "l"(describe_rows(b)));
  else
    asm volatile("wgmma.mma_async.sync.aligned." SCORE_SHAPE ", 0, 1, 1, 0, 0;"
                 : SCORE_SUMS("=f")
                 : "l"(describe_rows(a)), "l"(describe_rows(b)));
#endif
}
// d[64 x N] = a[64 x 16] * b[16 x N], plus d if it `adds`. Each 64 columns of b are a panel.
template <Type KIND, int COUNT>
DEVICE void warpgroup_values(float (&d)[COUNT], const u32* a, u32 b, u32 panel_bytes, bool adds) {
#ifdef SCORE_SHAPE
  asm volatile("{.reg .pred p; setp.ne.u32 p, " WGMMA_ADDS ", 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE
               ", p, 1, 1, 1;}"
               : WGMMA_SUMS("+f")
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_rows(b, panel_bytes)), "r"(u32(adds)));
#endif
}

#ifdef WGMMA_SHAPE

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The tensor memory accelerator (TMA) makes these copies, and counts their bytes at an mbarrier.
DEVICE void copy_bulk(u32 to, u64 from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}
DEVICE void prefetch_bulk(u64 from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy));
}
DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }
// Copies the map's box at (0, row, slab); what lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 to, const void* map, int row, int slab, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];" ::
          "r"(to),
      "l"(map), "r"(row), "r"(slab), "r"(barrier)
      : "memory");
}

// d[64 x N] += a[64 x 16] * b[N x 16]'. The rows of b are 128 bytes apart and swizzled, as `copy_box` leaves
// them; `b` is the address of its first element over 16. The swizzle is a function of the address, so b may
// start at any row of a box whose own start is a multiple of 1024.
template <Type KIND, int SUMS>
DEVICE void warpgroup_mma(float (&d)[SUMS], const u32* a, u32 b) {
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE ", 1, 1, 1, 0;"
               : WGMMA_SUMS("+f")
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_rows(b)));
}

#endif

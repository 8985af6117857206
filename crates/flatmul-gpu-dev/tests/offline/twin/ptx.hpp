// The host's twin of ptx.cuh: the same names, with the meaning that the PTX manual gives them. What needs state is
// in memory.cpp, threads.cpp and hopper.cpp, which are compiled once.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE inline
#define UNROLL
#define UNROLL_BY_4
#define ROLLED
#define KERNEL(name, Parameters, threads, blocks)            \
  extern "C" const u64 name##_bytes = sizeof(Parameters); \
  extern "C" void name(const Parameters& p)

int thread_index();
int block_index();
int block_count();
inline u32 afresh(u32 value) { return value; }
// Not zero, as on a GPU whose driver keeps the first kilobyte.
constexpr u32 shared_base() { return 1024; }

// ---- Arithmetic

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fused_toward_zero(float a, float b, float c) {
  const double wide = double(a) * b + c;
  const float near = wide;
  return __builtin_fabs(near) > __builtin_fabs(wide) ? __builtin_nextafterf(near, 0) : near;
}
// A GPU passes over a signalling NaN too, which the C library does not.
inline float larger(float a, float b) { return a != a ? b : b != b ? a : __builtin_fmaxf(a, b); }
inline float smaller(float a, float b) { return -larger(-a, -b); }
inline float square_root(float x) { return __builtin_sqrtf(x); }
inline float power_of_two(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float logarithm(float x) { return __builtin_log2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float saturate(float x) { return __builtin_fminf(__builtin_fmaxf(x, 0), 1); }
inline float nearest(float x) { return __builtin_rintf(x); }
float half_to_float(Type type, u32 bits);
u32 round_to_half(Type type, double value);
inline float f16_to_float(u32 bits) { return half_to_float(F16, bits); }
template <Type KIND>
u32 round_pair(double low, double high) {
  return round_to_half(KIND, low) | round_to_half(KIND, high) << 16;
}
template <Type KIND>
u32 fused_pair(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return double(half_to_float(KIND, a >> shift)) * half_to_float(KIND, b >> shift) + half_to_float(KIND, c >> shift);
  };
  return round_pair<KIND>(half(0), half(16));
}
inline u32 splat(u32 pair, bool high) { return (high ? pair >> 16 : pair & 0xFFFF) * 0x10001; }
inline u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
inline u32 pick_bytes(u32 a, u32 b, u32 order) {
  u32 picked = 0;
  for (int i = 0; i < 4; i++) picked |= u32((u64(b) << 32 | a) >> 8 * (order >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}
inline u32 pick_bytes_or_zeros(u32 a, u32 b, u32 order) {
  u32 picked = 0;
  for (int i = 0; i < 4; i++) {
    const u32 byte = pick_bytes(a, b, order >> 4 * i) & 0xFF;
    picked |= (order >> 4 * i & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  return picked;
}

// ---- Memory. These two end the launch if the bytes are out of bounds or misaligned.

enum Access { READ, WRITE };
void* global_bytes(u64 address, u32 bytes, u32 alignment, Access access);
void* shared_bytes(u32 address, u32 bytes, u32 alignment);

template <int BYTES>
u32 load_global(u64 address) {
  u32 bits = 0;
  __builtin_memcpy(&bits, global_bytes(address, BYTES, BYTES, READ), BYTES);
  return bits;
}
inline void load_global_two(u32* w, u64 address) { __builtin_memcpy(w, global_bytes(address, 8, 8, READ), 8); }
inline void prefetch_line(u64 address) { global_bytes(address, 1, 1, READ); }
template <int BYTES>
void store_global(bool present, u64 address, u32 bits, u32 next_bits = 0) {
  const u32 words[2] = {bits, next_bits};
  if (present) __builtin_memcpy(global_bytes(address, BYTES, BYTES, WRITE), words, BYTES);
}
inline void store_global_four(u64 address, float a, float b, float c, float d) {
  const float values[4] = {a, b, c, d};
  __builtin_memcpy(global_bytes(address, 16, 16, WRITE), values, 16);
}
template <Type KIND, int COUNT>
void add_global(bool present, u64 address, u32 bits) {
  if (!present) return;
  const u32 one = KIND == F16 ? 0x3C003C00 : 0x3F803F80;
  store_global<2 * COUNT>(true, address, fused_pair<KIND>(load_global<2 * COUNT>(address), one, bits));
}
inline void set_bits_global(u64 address, u32 bits) {
  __atomic_fetch_or(static_cast<u32*>(global_bytes(address, 4, 4, WRITE)), bits, __ATOMIC_RELAXED);
}
template <int WORDS>
void load_shared(u32* w, u32 address) {
  __builtin_memcpy(w, shared_bytes(address, 4 * WORDS, 4 * WORDS), 4 * WORDS);
}
template <int BYTES>
void store_shared(u32 address, u32 bits) {
  __builtin_memcpy(shared_bytes(address, BYTES, BYTES), &bits, BYTES);
}
inline void store_shared_four(u32 address, const float* v) { __builtin_memcpy(shared_bytes(address, 16, 16), v, 16); }

// An asynchronous copy fills its target with NaNs at once, and lands as late as it may.
void copy_async(u32 to, u64 from, bool present = true);
inline void copy_async_if(bool wanted, u32 to, u64 from, bool present = true) {
  if (wanted) copy_async(to, from, present);
}
inline u64 cache_policy(bool) { return 0; }
inline void copy_async(u32 to, u64 from, bool present, u64) { copy_async(to, from, present); }
void commit_copies();
void land_copies(int pending);
template <int PENDING>
void wait_for_copies() {
  land_copies(PENDING);
}
// They may still land later, through a barrier that counts them.
inline void finish_copies() {}

// ---- Warps, blocks and launches

void sync_warp();
void sync_block();
void sync_some(int id, int threads);
void arrive_at(int id, int threads, bool present);
bool any_of_some(int id, int threads, bool condition);
float exchange(float value, int lane_mask);
u32 from_lane(u32 value, int lane);
inline u32 from_quad(u32 value, int index) { return from_lane(value, thread_index() % 32 / 4 * 4 + index); }
inline float from_lane(float value, int lane) { return as_float(from_lane(as_bits(value), lane)); }
u32 lanes_with(bool condition);
int uniform(int value);
void wait_for_previous_launch();
inline void work_beside_previous_launch() { wait_for_previous_launch(); }
inline void admit_next_launch() {}

void load_matrices(u32* w, u32 address, bool transposed);
template <bool TRANSPOSED = false>
void load_matrices(u32* w, u32 address) {
  load_matrices(w, address, TRANSPOSED);
}
void warp_mma(Type type, float* d, const u32* a, const u32* b);
template <Type KIND>
void warp_mma(float* d, const u32* a, const u32* b) {
  warp_mma(KIND, d, a, b);
}

// ---- Hopper

inline bool elect_one() { return thread_index() % 32 == 0; }
template <int REGISTERS>
void lend_registers() {}
template <int REGISTERS>
void borrow_registers() {}

void barrier_init(u32 barrier, u32 count);
void barrier_forget(u32 barrier);
inline void publish_barriers() {}
void barrier_expect(u32 barrier, u32 bytes);
inline void barrier_arrive(u32 barrier) { barrier_expect(barrier, 0); }
void arrive_after_copies(u32 barrier);
void barrier_wait(u32 barrier, u32 parity);
void cluster_arrive();
void cluster_wait();
void send_four(u32 rank, u32 address, const float* v, u32 barrier);

void copy_bulk(u32 to, u64 from, u32 bytes, u32 barrier, u64 policy);
inline void prefetch_bulk(u64 from, u32 bytes, u64) { global_bytes(from, bytes, 16, READ); }
inline void prefetch_map(const void*) {}
void copy_box(u32 to, const void* map, int row, int slab, u32 barrier);

// A product reads shared memory, and changes its sums, only at the wait that covers it.
inline void mma_fence() {}
inline void show_to_tensor_cores() {}
void mma_commit();
void land_products(int pending);
template <int PENDING>
void mma_wait() {
  land_products(PENDING);
}
template <int SUMS>
void pin(float (&)[SUMS]) {}
void warpgroup_mma(Type type, float* d, int sums, const u32* a, u32 b);
template <Type KIND, int SUMS>
void warpgroup_mma(float (&d)[SUMS], const u32* a, u32 b) {
  warpgroup_mma(KIND, d, SUMS, a, b);
}
void warpgroup_scores(Type type, float* d, int sums, u32 a, u32 b, bool adds);
template <Type KIND, int COUNT>
void warpgroup_scores(float (&d)[COUNT], u32 a, u32 b, bool adds) {
  warpgroup_scores(KIND, d, COUNT, a, b, adds);
}
void warpgroup_values(Type type, float* d, int sums, const u32* a, u32 b, u32 panel_bytes, bool adds);
template <Type KIND, int COUNT>
void warpgroup_values(float (&d)[COUNT], const u32* a, u32 b, u32 panel_bytes, bool adds) {
  warpgroup_values(KIND, d, COUNT, a, b, panel_bytes, adds);
}


// Metal's threadgroups, on the fibers that it shares with CUDA's twin. A SIMD group is a warp there, and a threadgroup a block.

#ifdef __SSE__
#include <xmmintrin.h>
#endif

struct Dispatch { FIELDS_OF_Dispatch; };

namespace twin {
static const Dispatch& dispatch() { return *reinterpret_cast<const Dispatch*>(cluster->launch.parameters); }
static const Span* buffers() { return reinterpret_cast<const Span*>(cluster->launch.spans); }
static u32 lane() { return self->index % 32u; }

void require(bool condition, const char* fault) { ::require(condition, fault); }
u32 thread_number() { return self->index; }
void* threadgroup_memory() { return self->block->shared.data(); }

u32 place(u32 axis) {
  const auto [x, y, z] = dispatch().grid;
  const u64 block = self->block->index;
  return axis == 0 ? block % x : axis == 1 ? block / x % y : block / x / y;
}

void* buffer(u32 number) {
  require(number < cluster->launch.span_count, "a kernel takes a buffer that is not bound");
  return reinterpret_cast<void*>(buffers()[number].start);
}

// An endless loop can freeze a Mac. One that loads, stores or meets other lanes is found here.
static void spend() {
  QUICK_LOCAL struct { const Cluster* cluster; u64 events, steps; } last;
  last = {cluster, cluster->events, last.cluster == cluster && last.events == cluster->events ? last.steps + 1 : 0};
  require(last.steps < 1 << 24 && cluster->events < 1 << 26, "an endless loop");
}

// Bindings may overlap, so it takes any that starts at `buffer`.
void watch(const void* buffer, u32 at, u32 bytes) {
  spend();
  require(at % bytes == 0, "misaligned device memory");
  // Most accesses are to the last buffer, which has the weights, or to the other one that was met most recently.
  QUICK_LOCAL u64 recent;
  const u64 start = reinterpret_cast<u64>(buffer), count = cluster->launch.span_count;
  const auto holds = [&](const Span* span) { return span->start == start && start + at + bytes <= span->end; };
  if (recent < count && holds(buffers() + recent) && !buffers()[recent].counts) return;
  for (const Span* span = buffers() + count; span-- > buffers();) {
    if (!holds(span)) continue;
    if (span + 1 < buffers() + count) recent = span - buffers();
    for (u32 byte = at; span->counts && byte < at + bytes; byte++) reinterpret_cast<u32*>(span->counts)[byte]++;
    return;
  }
  require(false, "device memory out of bounds");
}

void meet_threadgroup() { spend(), sync_block(); }

// What the lanes of a SIMD group put together for one operation. There are two, since a lane may start the next operation
// while others still read this one.
struct Table {
  u32 operation, words[32];
  float left[16][16], right[16][32], sums[16][32];
};

using Tables = Table[2];
QUICK_LOCAL Tables* tables;

static Table& table_for(u32 operation) {
  const Meeting& meeting = self->block->warps[self->index / 32].meeting;
  Table& table = tables[self->index / 32][meeting.round % 2];
  if (meeting.arrived == 0) table.operation = operation, spend();
  require(table.operation == operation, "the lanes of a SIMD group are at different operations");
  return table;
}

static Meeting& lanes() { return self->block->warps[self->index / 32].meeting; }
static bool is_last_lane() { return lanes().arrived == 31; }

const u32* gather(u32 value, u32 operation) {
  Table& table = table_for(operation);
  table.words[lane()] = value;
  meet(lanes(), 32);
  return table.words;
}

// The lanes form 8 rows of 4 pieces: bits 1, 2 and 4 of a lane's number give its row, and bits 0 and 3 its piece.
static u32 lane_row() { return (lane() >> 1 & 3) | (lane() >> 2 & 4); }
static u32 lane_piece() { return (lane() & 1) | (lane() >> 2 & 2); }

void multiply_matrices(const float* left, const float* right, float* sums) {
  Table& table = table_for(100);
  const int row = lane_row(), first = 2 * lane_piece();
  memcpy(&table.left[row][first], left, 8), memcpy(&table.right[row][first], right, 8), memcpy(&table.sums[row][first], sums, 8);
  for (int i = 0; is_last_lane() && i < 8; i++) {
    const Quirk quirk = dispatch().quirk;
    float own[8];
    for (int j = 0; j < 8; j++) own[j] = quirk == MATRICES_ADD_LAST ? 0 : table.sums[i][j];
    for (int k = 0; k < (quirk == WRONG_EVERYWHERE ? 7 : 8); k++)
      for (int j = 0; j < 8; j++) own[j] = std::fma(table.left[i][k], table.right[k][j], own[j]);
    for (int j = 0; j < 8; j++) table.sums[i][j] = quirk == MATRICES_ADD_LAST ? table.sums[i][j] + own[j] : own[j];
  }
  meet(lanes(), 32);
  memcpy(sums, &table.sums[row][first], 8);
}

// A tensor is fragments of 16x16, of which a lane has four columns in each of two rows.
struct Corner {
  u32 row, column;
};

static Corner corner_of_lane() {
  return dispatch().quirk == OTHER_LAYOUT ? Corner{lane() / 4, lane() % 4 * 4} : Corner{lane_row(), lane_piece() * 4};
}

int place_in_tensor(int element, int columns) {
  const auto [row, column] = corner_of_lane();
  const int fragment = element / 8, across = columns / 16;
  return (fragment / across * 16 + row + element / 4 % 2 * 8) * columns + fragment % across * 16 + column + element % 4;
}

struct Tensors {
  int m, n, k;
  bool transposes_left, transposes_right, is_relaxed, accumulates;
  const float *left, *right;
  float* sums;
};

void multiply_tensors(const Tensors& own) {
  Table& table = table_for(101);
  const Quirk quirk = dispatch().quirk;
  // Relaxed precision is taken at its worst: the digits beyond f16's are cut off.
  const auto operand = [&](float value) { return as_float(as_bits(value) & (own.is_relaxed ? ~0x1FFFu : ~0u)); };
  const auto [row, column] = corner_of_lane();
  const auto sums = [&](int four) { return &table.sums[row + four % 2 * 8][four / 2 * 16 + column]; };
  for (int four = 0; four < 4; four++) {
    float values[4];
    for (int i = 0; i < 4; i++) values[i] = operand(own.left[four % 2 * 4 + i]);
    if (four < 2) memcpy(&table.left[row + four * 8][column], values, 16);
    for (int i = 0; i < 4; i++) values[i] = operand(own.right[4 * four + i]);
    if (own.transposes_right)
      for (int i = 0; i < 4; i++) table.right[column + i][row + four * 8] = values[i];
    else
      memcpy(&table.right[row + four % 2 * 8][four / 2 * 16 + column], values, 16);
    own.accumulates ? memcpy(sums(four), own.sums + 4 * four, 16) : memset(sums(four), 0, 16);
  }
  const bool is_wrong = quirk == WRONG_TENSORS || quirk == WRONG_EVERYWHERE || (quirk == WRONG_UNLESS_TRANSPOSED && !own.transposes_right);
  for (int i = 0; is_last_lane() && i < 16; i++) {
    float line[32];
    memcpy(line, table.sums[i], sizeof line);
    for (int turn = is_wrong; turn < 16; turn++) {
      const int k = quirk == ORDER_FOLLOWS_ROW ? (turn + i) % 16 : turn;
      for (int j = 0; j < 32; j++) line[j] += table.left[i][k] * table.right[k][j];
    }
    memcpy(table.sums[i], line, sizeof line);
  }
  meet(lanes(), 32);
  for (int four = 0; four < 4; four++) memcpy(own.sums + 4 * four, sums(four), 16);
}
}  // namespace twin

// Returns the first fault, or null. Subnormal f32 are flushed to zero, as on Apple's GPUs.
extern "C" const char* run_dispatch(const Launch& launch) {
#ifdef __SSE__
  const u32 usual = _mm_getcsr();
  _mm_setcsr(usual | 0x8040);
#endif
  const std::unique_ptr<twin::Tables[]> tables(twin::tables = new twin::Tables[(launch.threads + 31) / 32]);
  const char* fault = run_launch(launch);
#ifdef __SSE__
  _mm_setcsr(usual);
#endif
  return fault;
}

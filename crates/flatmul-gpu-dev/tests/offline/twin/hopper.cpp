
// Barriers, and Hopper's bulk copies, clusters and wgmma.

#include <utility>

static Barrier& barrier_of(Block& block, u32 address) {
  const auto found = block.barriers.find(address);
  require(found != block.barriers.end(), "a barrier was used before its initialization");
  return found->second;
}

static void settle(Barrier& barrier) {
  if (barrier.missing == 0 && barrier.bytes == 0)
    barrier.missing = barrier.count, barrier.phase++, cluster->phases++;
  cluster->events++;
}

void barrier_init(u32 address, u32 count) {
  shared_bytes(address, 8, 8);
  self->block->barriers[address] = {int(count), int(count)};
}

void barrier_forget(u32 address) {
  require(barrier_of(*self->block, address).copies.empty(), "a barrier was forgotten with a copy in flight");
  self->block->barriers.erase(address);
}

void barrier_expect(u32 address, u32 bytes) {
  Barrier& barrier = barrier_of(*self->block, address);
  require(barrier.missing > 0, "too many arrivals at a barrier");
  barrier.missing--, barrier.bytes += bytes;
  settle(barrier);
}

// The copies count as one byte that is still to come.
void arrive_after_copies(u32 address) {
  Queue copies = std::exchange(self->copies, Queue());
  copies.commit();
  barrier_of(*self->block, address).copies.push_back([copies]() mutable { return copies.land(0), 1; });
  barrier_expect(address, 1);
}

void barrier_wait(u32 address, u32 parity) {
  Barrier& barrier = barrier_of(*self->block, address);
  wait_until([&] {
    for (; barrier.phase % 2 == parity && !barrier.copies.empty(); barrier.copies.pop_back())
      barrier.bytes -= barrier.copies.back()(), settle(barrier);
    return barrier.phase % 2 != parity;
  });
}

// `fill` writes the target when a thread of its block waits at the barrier.
template <class Fill>
static void start_copy(Block& block, u32 to, u32 bytes, u32 alignment, u32 barrier, Fill fill) {
  require(block.running > 0, "a copy to a block that has ended");
  char* target = static_cast<char*>(memset(bytes_of(block, to, bytes, alignment), -1, bytes));
  barrier_of(block, barrier).copies.push_back([=] { return fill(target), bytes; });
  cluster->events++;
}

void copy_bulk(u32 to, u64 from, u32 bytes, u32 barrier, u64) {
  require(bytes % 16 == 0, "a bulk copy of an odd size");
  const void* source = global_bytes(from, bytes, 16, READ);
  start_copy(*self->block, to, bytes, 16, barrier, [=](char* target) { memcpy(target, source, bytes); });
}

static u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & 7) << 4; }

// The twin uses this as its tensor map.
struct Slabs { FIELDS_OF_Slabs; };

void copy_box(u32 to, const void* map, int first_row, int first_slab, u32 barrier) {
  require(self->waited, "x was read before the wait for the previous launch");
  const Slabs x = *static_cast<const Slabs*>(map);
  start_copy(*self->block, to, 256 * x.box_rows, 1024, barrier, [=](char* target) {
    memset(target, 0, 256 * x.box_rows);
    for (u32 offset = 0; offset < 256 * x.box_rows; offset += 16) {
      const u64 row = first_row + offset / 128 % x.box_rows, slab = first_slab + offset / 128 / x.box_rows;
      if (row < x.rows && slab < x.slabs)
        memcpy(target + swizzled(offset),
               global_bytes(x.address + row * x.row_bytes + slab * 128 + offset % 128, 16, 16, READ), 16);
    }
  });
}

void cluster_arrive() { cluster->arrived++, cluster->events++; }
void cluster_wait() {
  wait_until([] { return cluster->arrived == cluster->threads.size(); });
}

void send_four(u32 rank, u32 address, const float* v, u32 barrier) {
  require(rank < cluster->blocks.size(), "a rank outside the cluster");
  const std::array<float, 4> values = {v[0], v[1], v[2], v[3]};
  start_copy(cluster->blocks[rank], address, 16, 16, barrier, [=](char* target) { memcpy(target, &values, 16); });
}

// Sixteen neighbours in a swizzled row.
static Line line_at(Type type, u32 address) {
  Line line;
  for (int half = 0; half < 2; half++) {
    const u16* eight = static_cast<u16*>(shared_bytes(swizzled(address + 16 * half), 16, 16));
    for (int k = 0; k < 8; k++) line[8 * half + k] = half_to_float(type, eight[k]);
  }
  return line;
}

// Queues one thread's part of a product: `row(0)` and `row(1)` times each of its `column`s.
template <class Row, class Column>
static void start_product(float* d, int sums, bool adds, Row row, Column column) {
  const int lane = self->index % 32;
  self->products.add([=] {
    const Line rows[2] = {row(0), row(1)};
    if (!adds) std::fill_n(d, sums, 0);
    for (int i = 0; i < sums / 2; i++) {
      const Line line = column(i / 2 * 8 + lane % 4 * 2 + i % 2);
      for (int r = 0; r < 2; r++) add_product(d[i / 2 * 4 + 2 * r + i % 2], rows[r], line);
    }
  });
}

static auto rows_in_registers(Type type, const u32* a) {
  const Offer* quad = share({a[0], a[1], a[2], a[3]}) + self->index % 32 / 4 * 4;
  const std::array<Line, 2> rows = {line_of(type, quad, 0, 2), line_of(type, quad, 1, 3)};
  return [=](int r) { return rows[r]; };
}

void warpgroup_mma(Type type, float* d, int sums, const u32* a, u32 b) {
  start_product(d, sums, true, rows_in_registers(type, a), [=](int n) { return line_at(type, 16 * b + n * 128); });
}

void warpgroup_scores(Type type, float* d, int sums, u32 a, u32 b, bool adds) {
  const int first = self->index % 128 / 32 * 16 + self->index % 32 / 4;
  start_product(d, sums, adds, [=](int r) { return line_at(type, 16 * a + (first + 8 * r) * 128); },
                [=](int n) { return line_at(type, 16 * b + n * 128); });
}

void warpgroup_values(Type type, float* d, int sums, const u32* a, u32 b, u32 panel_bytes, bool adds) {
  start_product(d, sums, adds, rows_in_registers(type, a), [=](int n) {
    const u32 start = 16 * b + n / 64 * panel_bytes;
    const char* rows = static_cast<char*>(shared_bytes(start, 16 * 128, 1024));
    Line line;
    for (int k = 0; k < 16; k++)
      line[k] = half_to_float(type, *reinterpret_cast<const u16*>(rows + swizzled(k * 128 + n % 64 * 2)));
    return line;
  });
}

void mma_commit() { self->products.commit(); }
void land_products(int pending) { self->products.land(pending), sync_warp(); }

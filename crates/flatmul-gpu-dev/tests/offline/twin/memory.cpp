
// Checked memory, and asynchronous copies.

#include <algorithm>

void* global_bytes(u64 address, u32 bytes, u32 alignment, Access access) {
  const Span *first = reinterpret_cast<const Span*>(cluster->launch.spans), *last = first + cluster->launch.span_count;
  const Span* span = std::partition_point(first, last, [&](Span span) { return span.end <= address; });
  require(span != last && span->start <= address && address + bytes <= span->end, "global memory out of bounds");
  require(address % alignment == 0, "misaligned global memory");
  require(access == READ || self->waited, "a write before the wait for the previous launch");
  return reinterpret_cast<void*>(address);
}

static void* bytes_of(Block& block, u32 address, u32 bytes, u32 alignment) {
  require(address >= shared_base() && address - shared_base() + bytes <= block.shared.size(), "shared memory out of bounds");
  require(address % alignment == 0, "misaligned shared memory");
  return &block.shared[address - shared_base()];
}

void* shared_bytes(u32 address, u32 bytes, u32 alignment) { return bytes_of(*self->block, address, bytes, alignment); }

void copy_async(u32 to, u64 from, bool present) {
  static const char zeros[16] = {};
  const void* source = present ? global_bytes(from, 16, 16, READ) : zeros;
  void* target = memset(shared_bytes(to, 16, 16), -1, 16);
  self->copies.add([=] { memcpy(target, source, 16); });
}
void commit_copies() { self->copies.commit(); }
void land_copies(int pending) { self->copies.land(pending); }


// Runs threads as fibers, and lets them meet.

#include <ucontext.h>

#include <memory>

// The five more lines keep the tops of the stacks from all meeting in one set of the cache.
constexpr size_t STACK_BYTES = (48 << 10) + 5 * 64;

int thread_index() { return self->index; }
int block_index() { return self->block->index; }
int block_count() { return cluster->launch.blocks; }
void wait_for_previous_launch() { self->waited = true; }

static void arrive(Meeting& meeting, int threads) {
  if (++meeting.arrived == threads) meeting.arrived = 0, meeting.round++, cluster->events++;
}

static void meet(Meeting& meeting, int threads) {
  const u32 round = meeting.round;
  arrive(meeting, threads);
  wait_until([&] { return meeting.round != round; });
}

// Gives every lane of the warp the offers of all.
static const Offer* share(Offer offer) {
  Warp& warp = self->block->warps[self->index / 32];
  Offer* offers = warp.offers[warp.meeting.round % 2];
  offers[self->index % 32] = offer;
  meet(warp.meeting, 32);
  return offers;
}

void sync_warp() { share({}); }
void sync_some(int id, int threads) { meet(self->block->meetings[id], threads); }
void arrive_at(int id, int threads, bool present) {
  if (present) arrive(self->block->meetings[id], threads);
}
bool any_of_some(int id, int threads, bool condition) {
  Meeting& meeting = self->block->meetings[id];
  bool& any = meeting.votes[meeting.round % 2];
  any = condition || (meeting.arrived > 0 && any);
  meet(meeting, threads);
  return any;
}
void sync_block() { sync_some(0, cluster->launch.threads); }
float exchange(float value, int lane_mask) {
  return as_float(share({as_bits(value)})[self->index % 32 ^ lane_mask][0]);
}
u32 from_lane(u32 value, int lane) { return share({value})[lane][0]; }
u32 lanes_with(bool condition) {
  const Offer* offers = share({condition});
  u32 lanes = 0;
  for (int lane = 0; lane < 32; lane++) lanes |= offers[lane][0] << lane;
  return lanes;
}
int uniform(int value) {
  require(share({u32(value)})[0][0] == u32(value), "a uniform value differs within a warp");
  return value;
}

static void run_thread() {
  reinterpret_cast<void (*)(const void*)>(cluster->launch.kernel)(reinterpret_cast<const void*>(cluster->launch.parameters));
  self->ended = true, self->block->running--, cluster->events++;
  yield();
}

[[gnu::noinline]] static void start(char* stack) {
  self->started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = STACK_BYTES};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

// Runs `self` until it yields.
[[gnu::noipa]] static void resume(char* stack) {
  if (!__builtin_setjmp(cluster->scheduler)) self->started ? jump_to(self->place) : start(stack);
}

static const char* run_cluster(const Launch& launch, int first_block, char* stacks) {
  Cluster state = {launch, std::vector<Block>(launch.cluster), std::vector<Thread>(launch.cluster * launch.threads)};
  cluster = &state;
  for (Block& block : state.blocks) {
    block.index = first_block++, block.running = launch.threads;
    block.shared.assign(launch.shared_bytes, -1), block.warps.resize(launch.threads / 32);
  }
  const size_t count = state.threads.size();
  for (size_t i = 0; i < count; i++)
    state.threads[i].block = &state.blocks[i / launch.threads], state.threads[i].index = i % launch.threads;

  // Each warp runs as far as it can before the next, so that a missing barrier shows. Odd clusters go backwards.
  for (u64 before = -1; before != state.events;) {
    before = state.events;
    for (size_t turn = 0; turn < count; turn += 32) {
      const size_t warp = first_block / launch.cluster % 2 ? turn : count - 32 - turn;
      // A warp that ends a barrier's phase gives way, so that a stage released too soon is overwritten.
      for (u64 seen = -1, phases = state.phases; seen != state.events && phases == state.phases;) {
        seen = state.events;
        for (size_t i = warp; i < warp + 32; i++) {
          self = &state.threads[i];
          if (!self->ended) resume(stacks + i * STACK_BYTES);
          if (state.fault) return state.fault;
        }
      }
    }
  }
  for (const Block& block : state.blocks) {
    if (block.running > 0) return "deadlock";
    for (const auto& [address, barrier] : block.barriers)
      if (!barrier.copies.empty()) return "a block ended with a copy to it in flight";
  }
  return nullptr;
}

// Returns the first fault, or null.
extern "C" const char* run_launch(const Launch& launch) {
  // They are kept, since touching new pages would take most of a small launch's time.
  static thread_local std::unique_ptr<char[]> stacks;
  static thread_local size_t room = 0;
  const size_t bytes = launch.cluster * launch.threads * STACK_BYTES;
  if (bytes > room) stacks.reset(new char[room = bytes]);
  for (u64 first = 0; first < launch.blocks; first += launch.cluster)
    if (const char* fault = run_cluster(launch, first, stacks.get())) return fault;
  return nullptr;
}

// The state of a launch. One cluster runs at a time, on one host thread, with a fiber for each of its threads.

#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

// Asynchronous work of one thread, in the groups in which it was committed.
struct Queue {
  std::deque<std::vector<std::function<void()>>> groups{1};

  void add(std::function<void()> work) { groups.back().push_back(std::move(work)); }
  void commit() { groups.emplace_back(); }
  void land(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

// Where a number of threads wait for each other, again and again.
struct Meeting {
  int arrived = 0;
  u32 round = 0;
  bool votes[2] = {};  // of this round and the last, which a thread may not have read yet
};

using Offer = std::array<u32, 6>;

struct Warp {
  Meeting meeting;
  Offer offers[2][32];
};

// An mbarrier, with the copies that will land when a thread waits for it.
struct Barrier {
  int count, missing, bytes = 0;
  u32 phase = 0;
  std::vector<std::function<u32()>> copies;
};

struct Block {
  int index, running;
  std::vector<char> shared;
  std::vector<Warp> warps;
  Meeting meetings[16];
  std::map<u32, Barrier> barriers;
};

// Where a fiber goes on. The compiler's own jumps save only the stack and the place, and are much quicker than the library's.
using Place = void* [5];

struct Thread {
  Block* block;
  int index;
  bool started = false, ended = false, waited = false;
  Queue copies, products;
  Place place;
};

struct Span { FIELDS_OF_Span; };

struct Launch { FIELDS_OF_Launch; };

struct Cluster {
  const Launch& launch;
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  size_t arrived = 0;
  u64 events = 0;  // while this grows, there is no deadlock
  u64 phases = 0;  // of all barriers, that have ended
  const char* fault = nullptr;
  Place scheduler;
};

// In a library, the usual kind of thread-local variable costs a call at each use. This kind has little room.
#define QUICK_LOCAL [[gnu::tls_model("initial-exec")]] static thread_local
QUICK_LOCAL Cluster* cluster;
QUICK_LOCAL Thread* self;

// A jump may not be in the function that saves its place.
[[gnu::noinline]] static void jump_to(Place place) { __builtin_longjmp(place, 1); }

// Without `noipa`, a caller would trust the registers that this seems to leave alone.
[[gnu::noipa]] static void yield() {
  if (!__builtin_setjmp(self->place)) jump_to(cluster->scheduler);
}

void require(bool condition, const char* fault) {
  if (!condition) cluster->fault = fault, yield();
}

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) yield();
  cluster->events++;
}

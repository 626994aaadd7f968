// A GPU's execution model on one CPU thread. Every CUDA thread is a fiber; a seeded scheduler interleaves warps and
// delays asynchronous copies at random, and reports a deadlock when nothing can run. Memory is sequentially consistent,
// so this finds wrong indices, layouts and protocols, and a missing proxy fence before a bulk copy, but no
// other missing fence.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace machine {

constexpr size_t STACK_BYTES = 96 * 1024;

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  bool started = false, finished = false;
  const unsigned* watched = nullptr;  // asleep while *watched == asleep_at
  unsigned asleep_at = 0;
  std::vector<std::function<void()>> open_group;
  std::deque<std::vector<std::function<void()>>> groups;
  std::deque<unsigned> unfenced;  // the 16-byte cells of shared memory that it has read, and no proxy fence has covered
  uint64_t fenced = 0;            // how many reads came before those
  const void* last_passed = nullptr;  // the mbarrier
  uint64_t met_at = 0;                // when it last passed a barrier

  bool runnable() const { return !finished && !(watched && *watched == asleep_at); }
};

struct Warp {
  Fiber lanes[32];
  unsigned arrived = 0, generation = 0;
  uint64_t slots[2][32][4];
};

struct NamedBarrier {
  unsigned arrived = 0, expected = 0, generation = 0;
};

// Hardware that only some kernels use, which a block must leave in order.
struct Resource {
  virtual ~Resource() = default;
  virtual const char* fault_at_exit() const = 0;
};

// A cluster of two blocks.
struct Pair {
  struct ThreadBlock* blocks[2] = {};  // while they run
  unsigned arrived = 0;
};

struct ThreadBlock {
  unsigned index, running;
  std::vector<Warp> warps;
  std::vector<__int128> shared;
  NamedBarrier barriers[16];
  std::vector<unsigned> unfenced_reads = std::vector<unsigned>(shared.size());  // for each cell
  std::map<const void*, std::vector<std::pair<Fiber*, uint64_t>>>
      arrivals;  // at each mbarrier: who, after how many reads
  std::unique_ptr<Resource> resource;
  std::shared_ptr<Pair> pair = std::make_shared<Pair>();
};

inline ThreadBlock* block;
inline Warp* warp;
inline Fiber* fiber;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline std::vector<std::function<void()>> copies_in_flight;
inline bool in_pairs;
inline const char* fault;
inline uint64_t now;  // counts the events whose order is checked

inline void yield() {
  if (!_setjmp(fiber->context)) _longjmp(scheduler, 1);
}

inline void require(bool condition, const char* message) {
  if (!condition) fault = message, yield();
}

inline void sleep_while(const unsigned& word, unsigned value) {
  while (word == value) fiber->watched = &word, fiber->asleep_at = value, yield();
  fiber->watched = nullptr;
}

// Every lane of the warp offers a value, and gets a view of all 32.
template <class T>
auto exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(warp->slots[0][0]));
  const unsigned generation = warp->generation;
  auto* slots = warp->slots[generation % 2];
  memcpy(slots[threadIdx.x % 32], &value, sizeof(T));
  if (++warp->arrived == 32)
    warp->arrived = 0, ++warp->generation;
  else
    sleep_while(warp->generation, generation);
  return [slots](int lane) {
    T other;
    memcpy(&other, slots[lane], sizeof(T));
    return other;
  };
}

inline void meet(int name, unsigned threads, bool wait) {
  NamedBarrier& barrier = block->barriers[name];
  require(barrier.arrived == 0 || barrier.expected == threads, "threads disagree on a barrier's count");
  const unsigned generation = barrier.generation;
  barrier.expected = threads;
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.generation;
  if (wait) sleep_while(barrier.generation, generation), fiber->met_at = ++now;
}

inline void commit_group() { fiber->groups.push_back(std::move(fiber->open_group)); }

inline void finish_groups(size_t pending) {
  for (auto& groups = fiber->groups; groups.size() > pending; groups.pop_front())
    for (auto& work : groups.front()) work();
}

inline size_t cell_of(const void* address) { return static_cast<const __int128*>(address) - block->shared.data(); }

inline void note_read(const void* address) {
  const size_t cell = cell_of(address);
  require(cell < block->shared.size(), "a read outside shared memory");
  ++block->unfenced_reads[cell], fiber->unfenced.push_back(cell);
}

inline void note_arrival(const void* barrier) {
  if (!fiber->unfenced.empty()) block->arrivals[barrier].emplace_back(fiber, fiber->fenced + fiber->unfenced.size());
}

// A fence covers the thread's own reads, and those that others made before they arrived at the last mbarrier it passed.
inline void fence_reads() {
  note_arrival(fiber->last_passed);
  for (auto [reader, reads] : std::exchange(block->arrivals[fiber->last_passed], {}))
    for (; reader->fenced < reads; ++reader->fenced)
      --block->unfenced_reads[reader->unfenced.front()], reader->unfenced.pop_front();
}

inline bool has_unfenced_reads(const void* address, size_t bytes) {
  const auto first = block->unfenced_reads.begin() + cell_of(address);
  return std::any_of(first, first + bytes / 16, [](unsigned reads) { return reads > 0; });
}

inline void fiber_main() {
  body();
  fiber->finished = true, --block->running;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume() {
  if (_setjmp(scheduler)) return;
  if (fiber->started) _longjmp(fiber->context, 1);
  fiber->started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber->stack.get(), 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Runs `body` for every thread, with at most `resident` blocks alive at once. Returns what went wrong, or null.
inline const char* run(unsigned blocks, unsigned threads, unsigned shared_bytes, unsigned resident, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<std::unique_ptr<ThreadBlock>> alive;
  unsigned launched = 0;
  gridDim.x = blocks, fault = nullptr, copies_in_flight.clear();
  while (launched < blocks || !alive.empty()) {
    while (launched < blocks && (alive.size() < resident || (in_pairs && launched % 2))) {
      alive.emplace_back(new ThreadBlock{
          launched++, threads, std::vector<Warp>(threads / 32), std::vector<__int128>(shared_bytes / 16 + 1, -1), {}});
      if (in_pairs && launched % 2 == 0) alive.back()->pair = alive.end()[-2]->pair;
      alive.back()->pair->blocks[(launched - 1) % 2] = alive.back().get();
    }
    bool moved = false;
    for (auto& each : alive) {
      block = each.get(), blockIdx.x = block->index;
      for (unsigned w = 0; w < threads / 32; ++w) {
        warp = &block->warps[w];
        if (std::none_of(warp->lanes, warp->lanes + 32, [](Fiber& f) { return f.runnable(); })) continue;
        moved = true;
        // Mostly short turns, now and then a long one, so that warps drift far apart.
        const unsigned rounds = random() % 64 == 0 ? 200 : random() % 4, order = random() % 32;
        for (unsigned turn = 0; turn < 32 * rounds; ++turn) {
          const unsigned lane = turn % 32 ^ order;
          fiber = warp->lanes + lane, threadIdx.x = 32 * w + lane;
          if (fiber->runnable()) resume();
          if (fault) return fault;
        }
      }
    }
    if (!copies_in_flight.empty()) {
      std::swap(copies_in_flight[random() % copies_in_flight.size()], copies_in_flight.back());
      copies_in_flight.back()(), copies_in_flight.pop_back();
    } else if (!moved) {
      return "deadlock";
    }
    for (auto& each : alive)
      if (!fault && each->running == 0 && each->resource) fault = each->resource->fault_at_exit();
    if (fault) return fault;
    for (auto& each : alive)
      if (each->running == 0) each->pair->blocks[each->index % 2] = nullptr;
    std::erase_if(alive, [](auto& each) { return each->running == 0; });
  }
  return nullptr;
}

}  // namespace machine

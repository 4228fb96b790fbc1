// Runs kernels: a block is a thread, and its lanes are fibers that take turns when they wait.
#include <sched.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <chrono>
#include <cstdio>
#include <deque>
#include <latch>
#include <memory>
#include <thread>

#include "driver.hpp"

struct FarsideLane {
  unsigned thread, threads, block, blocks;
};

namespace rig {
namespace {
constexpr unsigned MAX_THREADS = 1024, MAX_RESIDENT = 128, NARROWEST_WAVE = 32;
// Not a power of two, so that the stacks' tops fall in different cache sets.
constexpr size_t STACK = (256 << 10) + 320;

// The compiler's own jumps make no system call, unlike swapcontext. Unlike with longjmp, a sanitizer does not take the
// frames that they leave for ended.
using Place = void* [5];
[[noreturn, gnu::noinline]] void jump(Place place) { __builtin_longjmp(place, 1); }

struct Grid {
  void (*kernel)(const void*);
  const void* args;
  unsigned blocks, threads;
  std::latch finished;
  std::atomic<unsigned> next{0};
};

struct Barrier {
  unsigned arrived, round, width;
};

struct Lane {
  FarsideLane id;
  Place resume;
  Barrier* barrier;  // that it waits at, in `round`
  unsigned round;
  bool made, live;
};

// A thread and its fibers, which are kept from one block to the next.
struct Block {
  Lane lanes[MAX_THREADS] = {};
  char* stacks = static_cast<char*>(
      mmap(nullptr, MAX_THREADS* STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  Place scheduler;
  Grid* grid;
  Lane* lane;
  Barrier all, waves[MAX_THREADS / NARROWEST_WAVE];
  unsigned live, live_in[MAX_THREADS / NARROWEST_WAVE];
  bool paused, backwards = false;
};
thread_local Block* block;

void yield() {
  if (!__builtin_setjmp(block->lane->resume)) jump(block->scheduler);
}

void open_if_full(Barrier& barrier, unsigned live) {
  if (barrier.arrived && barrier.arrived == live) barrier.arrived = 0, barrier.round++;
}

void open_wave_if_full(unsigned first) {
  Barrier& wave = block->waves[first];
  open_if_full(wave, block->live_in[first] + (wave.width > NARROWEST_WAVE ? block->live_in[first + 1] : 0));
}

void arrive(Barrier& barrier) {
  block->lane->barrier = &barrier;
  block->lane->round = barrier.round;
  barrier.arrived++;
}

void lane_main() {
  for (;; yield()) {
    block->grid->kernel(block->grid->args);
    unsigned group = block->lane->id.thread / NARROWEST_WAVE;
    block->lane->live = false;
    block->live_in[group]--;
    open_if_full(block->all, --block->live);
    open_wave_if_full(group);
    open_wave_if_full(group & ~1u);
  }
}

void resume(Lane& lane) {
  block->lane = &lane;
  if (__builtin_setjmp(block->scheduler)) return;
  if (lane.made) jump(lane.resume);
  lane.made = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {block->stacks + lane.id.thread * STACK, 0, STACK};
  makecontext(&start, lane_main, 0);
  setcontext(&start);
}

void run_block(Grid& grid, unsigned index) {
  Block& b = *block;
  b.grid = &grid, b.live = grid.threads, b.all = {};
  std::fill(std::begin(b.waves), std::end(b.waves), Barrier{});
  std::fill(std::begin(b.live_in), std::end(b.live_in), 0);
  for (unsigned i = 0; i < grid.threads; i++) {
    b.lanes[i].id = {i, grid.threads, index, grid.blocks};
    b.lanes[i].live = true, b.lanes[i].barrier = nullptr;
    b.live_in[i / NARROWEST_WAVE]++;
  }
  // A missing sync shows in one order or the other.
  b.backwards = !b.backwards;
  for (unsigned idle = 0; b.live;) {
    bool ran = b.paused = false;
    for (unsigned i = 0; i < grid.threads; i++) {
      Lane& lane = b.lanes[b.backwards ? grid.threads - 1 - i : i];
      if (!lane.live || (lane.barrier && lane.barrier->round == lane.round)) continue;
      lane.barrier = nullptr, ran = true;
      resume(lane);
    }
    if (!ran) fprintf(stderr, "rig: the lanes of block %u wait at different syncs\n", index), abort();
    idle = b.paused ? idle + 1 : 0;
    if (idle) idle < 16 ? sched_yield() : usleep(std::min(idle, 200u));
  }
}

struct Pool {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Grid>> wanted;  // once for each thread that it needs
  unsigned spare = 0;
};
Pool& pool = immortal<Pool>();

void work() {
  block = new Block;
  for (Lock lock(pool.mutex);;) {
    pool.changed.wait(lock, [] { return !pool.wanted.empty(); });
    auto grid = std::move(pool.wanted.front());
    pool.wanted.pop_front();
    lock.unlock();
    for (unsigned index; (index = grid->next++) < grid->blocks;) run_block(*grid, index);
    lock.lock();
    pool.spare++;
    grid->finished.count_down();
  }
}
}  // namespace

void run_grid(void (*kernel)(const void*), const void* args, unsigned blocks, unsigned threads) {
  unsigned resident = std::min(blocks, MAX_RESIDENT);
  std::shared_ptr<Grid> grid(new Grid{kernel, args, blocks, threads, std::latch(resident)});
  for (unsigned i = 0; i < resident; i++) {
    Lock lock(pool.mutex);
    pool.wanted.push_back(grid);
    if (pool.spare)
      pool.spare--, pool.changed.notify_one();
    else
      std::thread(work).detach();
  }
  grid->finished.wait();
}

#pragma GCC visibility push(default)
extern "C" const FarsideLane* farside_lane() { return block ? &block->lane->id : nullptr; }

extern "C" unsigned long long farside_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

extern "C" void farside_pause() {
  block->paused = true;
  yield();
}

extern "C" void farside_block_sync() {
  arrive(block->all);
  open_if_full(block->all, block->live);
  yield();
}

extern "C" void farside_wave_sync(unsigned width) {
  unsigned first = block->lane->id.thread / width * width / NARROWEST_WAVE;
  block->waves[first].width = width;
  arrive(block->waves[first]);
  open_wave_if_full(first);
  yield();
}
#pragma GCC visibility pop
}  // namespace rig

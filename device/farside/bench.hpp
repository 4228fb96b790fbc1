// The kernels with which `farside bench` fills and checks buffers, keeps the GPU busy, and measures the floor.
#pragma once
#include "platform.hpp"
#include "shared/bench.hpp"

namespace farside {
FARSIDE_DEVICE u64 grid_index() { return u64(block_index()) * block_threads() + thread_index(); }
FARSIDE_DEVICE u64 grid_threads() { return u64(block_count()) * block_threads(); }

// Writes or compares the bytes from `first` to `end` one by one, and returns how many of this thread's differ.
FARSIDE_DEVICE u64 repeat_bytes(const Repeat& job, u64 first, u64 end) {
  u64 differences = 0;
  for (u64 i = first + grid_index(); i < end; i += grid_threads()) {
    u8& found = reinterpret_cast<u8*>(job.at)[i];
    const u8 wanted = reinterpret_cast<const u8*>(job.pattern)[(job.start + i) % job.period];
    if (job.differences) differences += found != wanted;
    else found = wanted;
  }
  return differences;
}

// The same for `count` whole vectors from byte `first` on, wherever they fall in the pattern.
FARSIDE_DEVICE u64 repeat_vectors(const Repeat& job, u64 first, u64 count) {
  Vec* vectors = reinterpret_cast<Vec*>(job.at + first);
  const u32* pattern = reinterpret_cast<const u32*>(job.pattern);
  const u32 period = job.period / 4, step = 4 * grid_threads() % period, shift = (job.start + first) % 4 * 8;
  u32 place = ((job.start + first) / 4 + 4 * grid_index()) % period;
  u64 differences = 0;
  for (u64 i = grid_index(); i < count; i += grid_threads()) {
    Vec wanted;
    u64 pair = u64(pattern[place]) << 32;
    FARSIDE_UNROLL
    for (u32 part = 0; part < 4; part++) {
      const u32 next = place + part + 1;
      pair = u64(pattern[next < period ? next : next - period]) << 32 | pair >> 32;
      wanted.word[part] = u32(pair >> shift);
    }
    place += place + step < period ? step : step - period;
    if (!job.differences) {
      vectors[i] = wanted;
      continue;
    }
    const Vec found = vectors[i];
    FARSIDE_UNROLL
    for (u32 part = 0; part < 4; part++) {
      for (u32 bits = found.word[part] ^ wanted.word[part]; bits; bits >>= 8) differences += (bits & 0xff) != 0;
    }
  }
  return differences;
}
}  // namespace farside

FARSIDE_KERNEL(256) farside_bench_repeat(FARSIDE_ARGUMENT farside::Repeat job) {
  using namespace farside;
  const u64 gap = (0 - job.at) % sizeof(Vec), head = gap < job.bytes ? gap : job.bytes;
  const u64 count = (job.bytes - head) / sizeof(Vec);
  const u64 differences = repeat_bytes(job, 0, head) + repeat_vectors(job, head, count) +
                          repeat_bytes(job, head + count * sizeof(Vec), job.bytes);
  if (differences) atomic_add(reinterpret_cast<u64*>(job.differences), differences);
}

// Squares a matrix in the plainest way: work that wants every multiprocessor while a collective runs.
FARSIDE_KERNEL(256) farside_bench_product(FARSIDE_ARGUMENT farside::Product job) {
  using namespace farside;
  float* matrix = reinterpret_cast<float*>(job.matrices);
  if (grid_index() >= job.side * job.side) return;
  const u32 side = job.side, row = grid_index() / side, column = grid_index() % side;
  float sum = 0;
  for (u32 k = 0; k < side; k++) sum += matrix[row * side + k] * matrix[k * side + column];
  matrix[side * side + grid_index()] = sum;
}

// Sends every rank a flag, reads and writes its own buffers once, and waits for every rank's flag.
// The flags order nothing. If a rank dies, the benchmark's watchdog ends the wait with the process.
FARSIDE_KERNEL(1024) farside_bench_floor(FARSIDE_ARGUMENT farside::Floor job) {
  using namespace farside;
  u64* flag = reinterpret_cast<u64*>(job.words) + grid_index();
  u64 number = 0;
  if (grid_index() < job.ranks) {
    number = ++flag[2 * job.ranks];
    store_relaxed(reinterpret_cast<u64*>(flag[job.ranks]), number);
  }
  const Vec* input = reinterpret_cast<const Vec*>(job.input);
  Vec* output = reinterpret_cast<Vec*>(job.output);
  constexpr u32 IN_FLIGHT = 4;
  u32 seen = 0;
  for (u64 first = grid_index(); first < job.reads || first < job.writes; first += IN_FLIGHT * grid_threads()) {
    Vec held[IN_FLIGHT] = {};
    FARSIDE_UNROLL
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (first + k * grid_threads() < job.reads) held[k] = input[first + k * grid_threads()];
    }
    FARSIDE_UNROLL
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (first + k * grid_threads() < job.writes) output[first + k * grid_threads()] = held[k];
      seen ^= held[k].word[0] ^ held[k].word[1] ^ held[k].word[2] ^ held[k].word[3];
    }
  }
  // Keeps the compiler from dropping reads whose data is not written.
  if (seen == 0x9e3779b9) output->word[0] = seen;
  while (number && load_relaxed(flag) < number) pause();
}

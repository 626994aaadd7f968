// Stands in for the engine's ptx.cuh, after the PTX manual's layouts. Asynchronous work happens as late as it may.
#pragma once
#include "builtins.h"

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE inline

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(machine::block->shared.data());
}

inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - &shared_memory<char>(); }

inline u64 nanoseconds() {
  static u64 ticks;
  return ++ticks;
}

template <bool DENORMALS>
float inverse_root(float x) {
  return 1 / std::sqrt(double(!DENORMALS && std::fabs(x) < 0x1p-126f ? 0 : x));
}

struct Halves {
  _Float16 first, second;
};
inline u32 pack_halves(float first, float second) {
  return __builtin_bit_cast(u32, Halves{_Float16(first), _Float16(second)});
}

inline float2 unpack_halves(u32 pair) {
  const Halves halves = __builtin_bit_cast(Halves, pair);
  return {float(halves.first), float(halves.second)};
}

// start + the dot product of eight pairs of fp16, as Hopper's tensor cores form it: the terms are cut off 25 bits below
// the largest one's leading bit, and the sum is rounded toward zero.
inline float tensor_sum(float start, const u32 (&a)[8], const u32 (&b)[8], float sign = 1) {
  float terms[17] = {start}, largest = 0;
  for (int k = 0; k < 8; ++k) {
    const float2 x = unpack_halves(a[k]), y = unpack_halves(b[k]);
    terms[1 + 2 * k] = sign * x.x * y.x, terms[2 + 2 * k] = sign * x.y * y.y;
  }
  for (float term : terms) largest = std::max(largest, std::fabs(term));
  const double unit = std::max<double>(__uint_as_float(__float_as_uint(largest) & 0x7f800000), 0x1p-126) * 0x1p-25;
  double sum = 0, per_unit = 1 / unit;
  for (float term : terms) sum += std::trunc(term * per_unit);
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, sum * unit) & ~0x1fffffffull);
}

inline void mma(float* d, const uint4& a, u32 b0, u32 b1) {
  struct Operands {
    u32 a[4], b[2];
  };
  const auto of = machine::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    u32 row[8], column[8];
    for (int k = 0; k < 8; ++k)
      row[k] = of(4 * g + k % 4).a[k / 4 * 2 + i / 2], column[k] = of(8 * t + i % 2 * 4 + k % 4).b[k / 4];
    d[i] = tensor_sum(d[i], row, column);
  }
}

inline uint4 load_matrices(const void* row) {
  const auto rows = machine::exchange(static_cast<const u32*>(aligned(row, 16)));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return {rows(g)[t], rows(8 + g)[t], rows(16 + g)[t], rows(24 + g)[t]};
}

inline void store_once_if(bool wanted, float* to, const float4& four) {
  if (wanted) *aligned(reinterpret_cast<float4*>(to)) = four;
}

inline void store_if(bool wanted, float* to, float value) {
  if (wanted) *to = value;
}

inline void warpgroup_begin() {}
inline void pin(float&) {}
inline void dawdle() {}
template <int COUNT, bool MORE>
void set_registers() {}
inline void warpgroup_commit() { machine::fiber->groups.push_back(std::move(machine::fiber->open_group)); }

template <int PENDING>
void finish_groups() {
  for (auto& groups = machine::fiber->groups; groups.size() > PENDING; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// The instruction is `.sync.aligned`: no lane passes it before the whole warp's products are done.
template <int PENDING>
void warpgroup_wait() {
  finish_groups<PENDING>();
  __syncwarp();
}

template <bool ADD>
void warpgroup_mma(float* d, u32 left, u32 right) {
  machine::fiber->open_group.push_back([=] {
    const auto pair = [](u32 operand, int row, int k) {
      return (&shared_memory<u32>())[4 * operand + row / 8 * 64 + k / 4 * 32 + row % 8 * 4 + k % 4];
    };
    for (int i = 0; i < 64; ++i) {
      const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      u32 a[8], b[8];
      for (int k = 0; k < 8; ++k)
        a[k] = pair(left, row, k), b[k] = pair(right, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      d[i] = tensor_sum(ADD ? d[i] : 0, a, b, -1);
    }
  });
}

inline void barrier_sync(int name, int threads) { machine::meet(name, threads, true); }
inline void barrier_arrive(int name, int threads) { machine::meet(name, threads, false); }

struct alignas(8) PhaseBarrier {
  unsigned phase;
  unsigned arrivals : 12, pending : 12, copies : 8;

  void init(int count) { phase = copies = 0, arrivals = pending = count; }
  void settle() {
    if (pending == 0 && copies == 0) ++phase, pending = arrivals;
  }
  void arrive() { machine::require(pending > 0, "too many arrivals in one phase"), --pending, settle(); }
  void arrive_32_times() { pending -= 31, arrive(); }
  bool passed(u32 parity) { return phase % 2 != parity; }
  void wait(u32 parity) {
    while (!passed(parity)) machine::sleep_while(phase, phase);
  }
};

template <class T>
T load_relaxed(const T* from) {
  return *aligned(from);
}
template <class T>
void store_relaxed(T* to, const T& value) {
  *aligned(to) = value;
}
inline u32 load_acquire(const u32* flag) { return *flag; }
inline void raise_release(u32* flag, u32 value) { machine::yield(), *flag = std::max(*flag, value); }

template <int BYTES>
void copy_async(void* to, const void* from) {
  aligned(to, BYTES), aligned(from, BYTES);
  machine::fiber->open_group.push_back([=] { memcpy(to, from, BYTES); });
}

inline void wait_for_copies() { warpgroup_commit(), finish_groups<0>(); }
inline void fence_async_global() {}
inline void fence_async_shared() {}

inline void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  if (threadIdx.x % 32) return;
  aligned(to, 16), aligned(from, 16);
  ++landed.copies;
  memset(to, 0xff, bytes);
  machine::copies_in_flight.push_back([=, &landed] { memcpy(to, from, bytes), --landed.copies, landed.settle(); });
}

inline void bulk_commit(u32, PhaseBarrier& landed) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) landed.arrive();
}

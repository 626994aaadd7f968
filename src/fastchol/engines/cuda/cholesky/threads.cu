// n = SIZE <= 8. Each thread factors whole matrices in its registers. A warp's matrices are one run of memory, which it
// copies to shared memory and back in coalesced pieces; warps never wait for each other.
//
// Compile-time parameters: DOUBLE, SIZE, TURNS (matrices for each thread), WARPS (per block), ALIGNED (the batch starts
// on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "ptx/copies.cuh"
#include "tile/layouts.cuh"
#include "tile/pivots.cuh"
#include "tile/sound.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int ENTRIES = SIZE * SIZE, MATRICES = 32 * TURNS;
// A thread reads its matrix in units, and matrices lie an odd number of them apart, which is free of bank conflicts.
constexpr int UNIT = ENTRIES % PIECE<Real> == 0 ? PIECE<Real> : 1;
constexpr int PITCH = (ENTRIES / UNIT | 1) * UNIT;
constexpr int WIDTH = ALIGNED ? PIECE<Real> : 1;  // entries that a lane copies at once

template <int COUNT>
struct alignas(COUNT * sizeof(Real)) Run {
  Real entries[COUNT];
};

struct Staging {
  alignas(16) Real matrices[WARPS][MATRICES * PITCH];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 batch;
};

template <int COUNT>
DEVICE void copy_entries(Real* to, const Real* from) {
  *reinterpret_cast<Run<COUNT>*>(to) = *reinterpret_cast<const Run<COUNT>*>(from);
}

// Calls `wide` or, at a ragged end, `narrow`, with the places in global and in shared memory of this lane's share.
template <class Wide, class Narrow>
DEVICE void for_each_move(int entries, Wide wide, Narrow narrow) {
  const auto staged = [](u32 at) { return at + at / ENTRIES * (PITCH - ENTRIES); };
#pragma unroll 4
  for (int at = WIDTH * lane_index(); at + WIDTH <= entries; at += 32 * WIDTH) wide(at, staged(at));
  const int last = entries - 1 - lane_index();
  if (lane_index() < entries % WIDTH) narrow(last, staged(last));
}

// Returns LAPACK's `info`.
DEVICE int factor(Real* matrix) {
  alignas(16) Real given[ENTRIES], result[ENTRIES];
  each<ENTRIES / UNIT>([&](int i) { copy_entries<UNIT>(given + UNIT * i, matrix + UNIT * i); });
  const auto a = [&](int i, int k) -> Real& { return given[place_of<READS_COLUMNS>(i, k, SIZE)]; };
  const auto l = [&](int i, int k) -> Real& { return result[place_of<WRITES_COLUMNS>(i, k, SIZE)]; };
  int info = 0;
  each<SIZE>([&](int j) {
    const Divider<Real, true, true> divided(a(j, j));
    if (info == 0 && !is_sound(divided.root)) info = j + 1;
    each<SIZE>([&](int i) { l(i, j) = i < j ? 0 : i == j ? divided.root : divided(a(i, j)); });
    each<ENTRIES>([&](int at) {
      const int i = at / SIZE, k = at % SIZE;
      if (j < k && k <= i) a(i, k) = fma(-l(i, j), l(k, j), a(i, k));
    });
  });
  each<ENTRIES / UNIT>([&](int i) { copy_entries<UNIT>(matrix + UNIT * i, result + UNIT * i); });
  return info;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) cholesky_threads(const Arguments args) {
  const u64 first = (u64(blockIdx.x) * WARPS + warp_index()) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const Real* input = args.input + first * ENTRIES;
  Real* output = args.output + first * ENTRIES;
  Real* staged = shared_memory<Staging>().matrices[warp_index()];

  for_each_move(
      matrices * ENTRIES, [&](int at, int place) { copy_async<WIDTH * sizeof(Real)>(staged + place, input + at); },
      [&](int at, int place) { copy_async<sizeof(Real)>(staged + place, input + at); });
  wait_for_copies();
  __syncwarp();
  for (int matrix = lane_index(); matrix < matrices; matrix += 32) {
    const int info = factor(staged + matrix * PITCH);
    if (INFO) args.info[first + matrix] = info;
  }
  __syncwarp();
  for_each_move(
      matrices * ENTRIES, [&](int at, int place) { copy_entries<WIDTH>(output + at, staged + place); },
      [&](int at, int place) { output[at] = staged[place]; });
}

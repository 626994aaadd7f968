// One sweep of the estimate: L y = D^1/2 s, or with BACKWARD, L' z = y and x = D^1/2 z.
//
// A block finds the 128 unknowns of one tile, for all probes. Blocks draw their tiles by ticket, in dependency order.
// Each warp multiplies by its own 16 unknowns of every earlier tile, which it polls for, so the warps meet only to add
// up their products. In a warp, four neighbouring lanes hold one probe, with four unknowns each.
//
// Compile-time parameters: BACKWARD, ALIGNED (rows start on 16 bytes).
#include "estimate/arguments.cuh"
#include "ptx/bfloat16.cuh"
#include "ptx/prefetch.cuh"

constexpr int AHEAD = 3;  // steps by which a tile is fetched into L2 before it is used

struct Shared {
  alignas(8) float products[WARPS][(TILE + TILE / 4) * PROBES];  // a gap after every fourth row avoids bank conflicts
  u32 ticket;
};

DEVICE int place(int row, int probe) { return (row + row / 4) * PROBES + probe; }
DEVICE int own_probe() { return lane_index() / 4; }
DEVICE int first_own_unknown() { return threadIdx.x / 32 * 16 + lane_index() % 4 * 4; }

// A lane loads 16 of a tile's 128 equations, so chosen that its loads are four entries wide.
DEVICE int equation(int i) { return BACKWARD ? i / 4 * 32 + lane_index() / 4 * 4 + i % 4 : 8 * i + lane_index() / 4; }

// A lane's share of a tile, or with BACKWARD of its transpose: 16 equations' coefficients for its four unknowns.
struct Coefficients {
  float entries[16][4];

  // Rows of the tile from `rows` on count as zero.
  template <bool WIDE>
  DEVICE void load(const float* corner, u64 pitch, int rows) {
    each<16>([&](int i) {
      const int row = BACKWARD ? first_own_unknown() + i % 4 : equation(i);
      const float* from = corner + row * pitch + (BACKWARD ? equation(i / 4 * 4) : first_own_unknown());
      float4 four{};
      if (row < rows)
        four = WIDE ? __ldg(reinterpret_cast<const float4*>(from)) : make_float4(from[0], from[1], from[2], from[3]);
      const float parts[4] = {four.x, four.y, four.z, four.w};
      each<4>([&](int j) { (BACKWARD ? entries[i / 4 * 4 + j][i % 4] : entries[i][j]) = parts[j]; });
    });
  }

  DEVICE void round(uint4 (&operands)[8]) const {
    each<8>([&](int p) {
      const float *upper = entries[2 * p], *lower = entries[2 * p + 1];
      operands[p] = make_uint4(pack_bfloat16(upper[0], upper[1]), pack_bfloat16(lower[0], lower[1]),
                               pack_bfloat16(upper[2], upper[3]), pack_bfloat16(lower[2], lower[3]));
    });
  }
};

DEVICE uint2 rounded(const float (&x)[4]) { return make_uint2(pack_bfloat16(x[0], x[1]), pack_bfloat16(x[2], x[3])); }

DEVICE void multiply(float (&products)[8][4], const uint4 (&operands)[8], uint2 unknowns) {
  each<8>([&](int p) { mma_bfloat16(products[p], operands[p], unknowns.x, unknowns.y); });
}

// The sums of all warps' products, for this lane's four rows and its probe.
DEVICE void add_up(float (&sums)[4], const float (&products)[8][4], Shared& shared) {
  each<16>([&](int i) {
    const float* pair = products[i / 2] + i % 2 * 2;
    float* to = shared.products[threadIdx.x / 32] + place(equation(i), lane_index() % 4 * 2);
    *reinterpret_cast<float2*>(to) = float2{pair[0], pair[1]};
  });
  __syncthreads();
  each<4>([&](int j) {
    sums[j] = 0;
    each<WARPS>([&](int warp) { sums[j] += shared.products[warp][place(first_own_unknown() + j, own_probe())]; });
  });
}

// This lane's unknowns of another tile. Once a wait has run out they read as NaN, so the matrix is redone.
DEVICE uint2 receive(const u32* published, u32& polls) {
  uint2 words;
  do {
    words = make_uint2(load_relaxed(published + 2 * threadIdx.x), load_relaxed(published + 2 * threadIdx.x + 1));
  } while (__any_sync(ALL_LANES, words.x == UNWRITTEN || words.y == UNWRITTEN) && ++polls < POLL_LIMIT);
  return words;
}

// Uniform with unit variance, and the same in every call. Random signs would miss an eigenvector such as (1, -1).
DEVICE float probe_entry(int row) {
  u32 bits = PROBES * row + own_probe() + 1;
  each<3>([&](int) { bits *= 2654435761u, bits ^= bits >> 15; });
  return int(bits) * (1.7320508f * 0x1p-31f);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) estimate_sweep(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.ticket = atomicAdd(args.tickets + BACKWARD, 1u);
  __syncthreads();
  const int n = args.n, matrix = shared.ticket % u32(args.batch), earlier = shared.ticket / u32(args.batch);
  const auto tile_of = [&](int step) { return BACKWARD ? args.tiles() - 1 - step : step; };
  const int tile = tile_of(earlier), top = TILE * tile + first_own_unknown();

  Coefficients coefficients;
  const auto load = [&](int step) {
    if (step == earlier) return coefficients.load<true>(args.inverse(matrix, tile), TILE, TILE);
    const int row = TILE * max(tile, tile_of(step)), column = TILE * min(tile, tile_of(step));
    coefficients.load<ALIGNED>(args.factors + args.offset(matrix, row, column), n, n - row);
  };
  const auto prefetch = [&](int step) {
    const int row = min(TILE * max(tile, tile_of(step)) + int(threadIdx.x / 2), n - 1);
    const float* from = args.factors + args.offset(matrix, row, TILE * min(tile, tile_of(step)) + threadIdx.x % 2 * 64);
    prefetch_to_l2(from), prefetch_to_l2(from + 32);
  };
  load(0);

  u32 polls = 0;
  float roots[4], x[4];
  each<4>([&](int j) { roots[j] = top + j < n ? sqrtf(args.input[args.offset(matrix, top + j, top + j)]) : 0; });
  if (BACKWARD) {
    const uint2 y = receive(args.published(false, matrix, tile), polls);
    each<4>([&](int j) { x[j] = __uint_as_float((j < 2 ? y.x : y.y) >> j % 2 * 16 << 16); });
  } else {
    each<4>([&](int j) { x[j] = roots[j] * probe_entry(top + j); });
  }

  uint4 operands[8];
  float known[8][4] = {}, solved[8][4] = {}, sums[4];
#pragma unroll 1
  for (int step = 0; step < earlier; ++step) {
    coefficients.round(operands);
    load(step + 1);
    multiply(known, operands, receive(args.published(BACKWARD, matrix, tile_of(step)), polls));
    if (step + AHEAD < earlier) prefetch(step + AHEAD);
  }
  add_up(sums, known, shared);
  each<4>([&](int j) { x[j] -= sums[j]; });
  coefficients.round(operands);
  multiply(solved, operands, rounded(x));
  __syncthreads();
  add_up(x, solved, shared);
  u32* own = args.published(BACKWARD, matrix, tile) + 2 * threadIdx.x;
  store_relaxed(own, min(rounded(x).x, UNWRITTEN - 1)), store_relaxed(own + 1, min(rounded(x).y, UNWRITTEN - 1));

  if (BACKWARD) {
    each<4>([&](int j) { x[j] *= roots[j]; });
    reinterpret_cast<uint2*>(args.published(SOLUTIONS, matrix, tile))[threadIdx.x] = rounded(x);
  }
}

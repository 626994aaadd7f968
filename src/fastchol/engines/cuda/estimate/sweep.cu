// One sweep of the estimate: L y = D^1/2 s, or with BACKWARD, L' z = y and x = D^1/2 z.
//
// A block finds the 128 unknowns of one tile, for all probes, and a warp 16 of them. Four neighbouring lanes hold one
// probe, with four unknowns each. Blocks draw their tiles by ticket, in dependency order. Each step multiplies by one
// tile: first those of the factor, as their unknowns arrive, and last the inverse of the diagonal one.
//
// Compile-time parameters: BACKWARD, ALIGNED (rows start on 16 bytes).
#include "estimate/arguments.cuh"
#include "ptx/bfloat16.cuh"

struct Shared {
  uint2 unknowns[2][WARPS][32];  // of even and odd steps
  u32 ticket;
};

DEVICE int own_probe() { return lane_index() / 4; }

// A lane's share of a tile, or with BACKWARD of its transpose: for each warp's 16 unknowns, the coefficients of four of
// them in two neighbouring equations.
struct Coefficients {
  float entries[WARPS][2][4];

  // Rows of the tile from `rows` on count as zero.
  DEVICE void load(const float* corner, u64 pitch, int rows) {
    const int equation = threadIdx.x / 32 * 16 + lane_index() / 4 * 2, unknown = lane_index() % 4 * 4;
    each<WARPS>([&](int p) {
      if constexpr (BACKWARD) {
        each<4>([&](int j) {
          const int row = 16 * p + unknown + j;
          const float* from = corner + row * pitch + equation;
          float2 two{};
          if (row < rows) two = ALIGNED ? __ldg(reinterpret_cast<const float2*>(from)) : float2{from[0], from[1]};
          entries[p][0][j] = two.x, entries[p][1][j] = two.y;
        });
      } else {
        each<2>([&](int h) {
          const float* from = corner + (equation + h) * pitch + 16 * p + unknown;
          float4 four{};
          if (equation + h < rows)
            four = ALIGNED ? __ldg(reinterpret_cast<const float4*>(from)) : float4{from[0], from[1], from[2], from[3]};
          entries[p][h][0] = four.x, entries[p][h][1] = four.y, entries[p][h][2] = four.z, entries[p][h][3] = four.w;
        });
      }
    });
  }
};

DEVICE uint2 rounded(const float (&x)[4]) { return make_uint2(pack_bfloat16(x[0], x[1]), pack_bfloat16(x[2], x[3])); }

// The probes are the rows of the left operand, so the sums come out in the lanes that own their unknowns.
DEVICE void multiply(float (&sums)[4], const uint2 (&unknowns)[WARPS][32], const uint2 (&operands)[WARPS][2]) {
  float parts[2][2][4] = {};
  each<WARPS>([&](int p) {
    const uint2 x = unknowns[p][lane_index()];
    each<2>(
        [&](int h) { mma_bfloat16(parts[p % 2][h], make_uint4(x.x, 0, x.y, 0), operands[p][h].x, operands[p][h].y); });
  });
  each<4>([&](int j) { sums[j] = parts[0][j % 2][j / 2] + parts[1][j % 2][j / 2]; });
}

// This thread's unknowns of another tile. Once a wait has run out they read as NaN, so the matrix is redone.
DEVICE uint2 receive(const u32* published, u32& polls) {
  uint2 words;
#pragma unroll 1
  do {
    const uint4 both = load_relaxed(reinterpret_cast<const uint4*>(published) + threadIdx.x / 2);
    words = threadIdx.x % 2 ? make_uint2(both.z, both.w) : make_uint2(both.x, both.y);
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
  const int tile = tile_of(earlier), top = TILE * tile + threadIdx.x / 32 * 16 + lane_index() % 4 * 4;

  Coefficients coefficients;
  const auto load = [&](int step) {
    const int row = TILE * max(tile, tile_of(step)), column = TILE * min(tile, tile_of(step));
    const bool last = step == earlier;
    const float* corner = last ? args.inverse(matrix, tile) : args.factors + args.offset(matrix, row, column);
    coefficients.load(corner, last ? TILE : n, n - row);
  };
  load(0);

  u32 polls = 0;
  float roots[4], x[4];
  each<4>([&](int j) { roots[j] = args.input[args.offset(matrix, min(top + j, n - 1), min(top + j, n - 1))]; });
  each<4>([&](int j) { roots[j] = top + j < n ? sqrtf(roots[j]) : 0; });
  if (BACKWARD) {
    const uint2 y = receive(args.published(false, matrix, tile), polls);
    each<4>([&](int j) { x[j] = __uint_as_float((j < 2 ? y.x : y.y) >> j % 2 * 16 << 16); });
  } else {
    each<4>([&](int j) { x[j] = roots[j] * probe_entry(top + j); });
  }

  u32* own = args.published(BACKWARD, matrix, tile) + 2 * threadIdx.x;
#pragma unroll 1
  for (int step = 0; step <= earlier; ++step) {
    uint2 operands[WARPS][2], known = rounded(x);
    each<2 * WARPS>([&](int i) { operands[i / 2][i % 2] = rounded(coefficients.entries[i / 2][i % 2]); });
    if (step < earlier) {
      load(step + 1);
      known = receive(args.published(BACKWARD, matrix, tile_of(step)), polls);
    }
    shared.unknowns[step % 2][threadIdx.x / 32][lane_index()] = known;
    __syncthreads();
    float sums[4];
    multiply(sums, shared.unknowns[step % 2], operands);
    each<4>([&](int j) { x[j] = step < earlier ? x[j] - sums[j] : sums[j]; });
  }
  store_relaxed(own, min(rounded(x).x, UNWRITTEN - 1)), store_relaxed(own + 1, min(rounded(x).y, UNWRITTEN - 1));

  if (BACKWARD) {
    each<4>([&](int j) { x[j] *= roots[j]; });
    reinterpret_cast<uint2*>(args.published(SOLUTIONS, matrix, tile))[threadIdx.x] = rounded(x);
  }
}

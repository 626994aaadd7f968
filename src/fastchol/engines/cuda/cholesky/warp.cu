// 48 < n <= 64 in float32, with rows that start on 16 bytes. One warp holds a whole lower triangle as fragments, and
// takes the steps of tile/diagonal.cuh alone, to the same bits. That needs no barriers, and a quarter fewer
// instructions than a block.
//
// Compile-time parameters: WARPS (per block), RESIDENT (blocks to fit on a multiprocessor), SHARED_BYTES, and those of
// flags.py.
#include "numerics/halves.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = FullNumerics<true>;
using MatrixStrip = Strip<float, true, READS_COLUMNS, WRITES_COLUMNS>;

constexpr int STRIPS = 4;

struct Scratch {
  Elimination<Numerics> elimination;
  alignas(16) float backup[256], scales[16 * STRIPS];
};
static_assert(WARPS * sizeof(Scratch) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  int* info;
  u64 batch, n;
};

// Calls `visit(i)` for the strips from `first` on.
template <class Visit>
DEVICE void strips_from(int first, Visit visit) {
  each<STRIPS>([&](int i) INLINED {
    if (i >= first) visit(i);
  });
}

// The same with `visit(i, q)`, for the fragments of the lower triangle from step `first` on.
template <class Visit>
DEVICE void fragments_from(int first, Visit visit) {
  strips_from(first, [&](int q) INLINED { strips_from(q, [&](int i) INLINED { visit(i, q); }); });
}

struct Triangle {
  Scratch& scratch;
  MatrixStrip strips[STRIPS];
  Floats fragments[STRIPS][STRIPS];  // by strip and step; those above the diagonal take no registers
  bool repeating = false;            // whether the errors of approximate roots would repeat in the next pivots

  DEVICE void load(const float* input, float* output, int n) {
    each<STRIPS>([&](int i) {
      strips[i] = MatrixStrip(output + place_of<WRITES_COLUMNS>(16 * i, 0, n), n, 16 * i, 0, nullptr);
      each<STRIPS>([&](int q) {
        if (q <= i) strips[i].load(fragments[i][q], q, input + place_of<READS_COLUMNS>(16 * i, 0, n));
      });
    });
  }

  DEVICE void scale() {
    fragments_from(0, [&](int i, int q) {
      fragments[i][q] = strips[i].sorted(fragments[i][q]);
      if (i == q && lane_index() % 4 == lane_index() / 8)
        each<2>([&](int half) {
          scratch.scales[16 * i + Floats::row(half)] = Numerics::scale_for(on_diagonal(fragments[i][i], half));
        });
    });
    __syncwarp();
    fragments_from(0, [&](int i, int q) {
      fragments[i][q] = strips[i].scaled(fragments[i][q], scratch.scales + 16 * i, scratch.scales + 16 * q);
    });
  }

  DEVICE void eliminate(int p) {
    __syncwarp();
    scratch.elimination.prepare();
    if (__builtin_expect(scratch.elimination.factor<1>(fragments[p][p], scratch.backup, repeating), 0))
      scratch.elimination.factor_exactly(scratch.backup);
  }

  DEVICE void finish_step(int p) {
    const Elimination<Numerics>& pivots = scratch.elimination;
    const Split inverse = pivots.inverse();
    Split b[STRIPS], left[STRIPS];
    strips_from(p + 1, [&](int i) { b[i] = Numerics::right_hand_side(fragments[i][p]); });
    strips_from(p + 1, [&](int i) INLINED {
      if (i == p + 1) repeating = Numerics::repeats_errors(b[i]);
      left[i] =
          Numerics::rounded(Numerics::solve(fragments[i][p], b[i], inverse, [&] { return pivots.negated_lower(); }));
    });
    fragments_from(p + 1, [&](int i, int q) {
      const Split right = Numerics::negated(left[q]);
      fragments[i][q] = i == p + 1 ? Numerics::updated_promptly(fragments[i][q], left[i], right)
                                   : Numerics::updated(fragments[i][q], left[i], right);
    });
    strips[p].store(p, pivots.lower(), false);
    strips_from(p + 1, [&](int i) { strips[i].store(p, Numerics::value(left[i]), true), strips[p].store_zero(i); });
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) cholesky_warp(const Arguments args) {
  const int warp = warp_index(), row = lane_index() % 16, n = args.n;
  const u64 matrix = u64(blockIdx.x) * WARPS + warp;
  if (matrix >= args.batch) return;
  Triangle triangle{shared_memory<Scratch[WARPS]>()[warp]};
  triangle.load(args.input + matrix * n * n, args.output + matrix * n * n, n);
  triangle.scale();
  u32 failure = n;
  each<STRIPS>([&](int p) INLINED {
    triangle.eliminate(p);
    if (INFO && !is_sound(triangle.scratch.elimination.diagonal(row))) failure = min(failure, u32(16 * p + row));
    triangle.finish_step(p);
  });
  if constexpr (INFO) {
    failure = __reduce_min_sync(ALL_LANES, failure);
    if (lane_index() == 0) args.info[matrix] = failure < n ? failure + 1 : 0;
  }
}

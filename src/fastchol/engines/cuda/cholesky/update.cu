// The update between panels, on Hopper: `Update` in engines/panels.py says what it computes. It reads the dataflow
// kernel's own operands, so the panels write no planes.
//
// Persistent clusters of two blocks take the patches that reach the lower triangle in turn, row by row. A patch is two
// tiles tall, a row for each block, and ACROSS tiles wide. Both blocks need its columns' operands, so each loader
// fetches half of those for both, and refills a stage only when both have emptied it. Clusters never wait for each
// other.
//
// Compile-time parameters: FAST, ALIGNED (rows start on 16 bytes), STAGES and SHARED_BYTES.
#include "cholesky/protocol.cuh"
#include "flow/ring.cuh"
#include "numerics/halves.cuh"
#include "product/laps.cuh"
#include "ptx/cluster.cuh"
#include "ptx/warpgroup.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = Either<FAST, FastNumerics, FullNumerics<false>>;
using Rounded = Numerics::Rounded;
using TileStrip = Strip<float, ALIGNED>;

struct Variant {
  static constexpr bool resident = false;
};
#include "cholesky/operands.cuh"

constexpr int ACROSS = FAST ? 2 : 1;  // full precision keeps two more sums beside each entry
constexpr int DEPTH = 4;              // steps in a stage

struct Arguments {
  const float* input;
  float* output;
  char* operands;
  Control* control;
  u64 batch, n;
  u64 first, end;  // columns of tiles
  u64 patches;     // in one matrix

  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
  DEVICE int stages() const { return TILE_STEPS / DEPTH * int(first); }  // for one patch
};

struct Stage {
  Step left[DEPTH], right[DEPTH * ACROSS];
};

struct Shared {
  Stage stages[STAGES];
  PhaseBarrier filled[STAGES], emptied[STAGES];
  TileStrip::Sorter sorters[WORKERS];
  alignas(16) float scales[2][(1 + ACROSS) * TILE];  // of the rows and then the columns, for patches in turn
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A block's row of a patch. Its tiles may lie above the diagonal, or past the panel or the matrix.
struct Patch {
  int matrix, row, column;
};

// Calls `visit(patch)` for this block's. `update_patches` in update.py counts them the same way.
template <class Visit>
DEVICE void for_patches(const Arguments& args, Visit visit) {
  const int first = args.first, widest = (int(args.end) - first + ACROSS - 1) / ACROSS;
#pragma unroll 1
  for (u32 ticket = blockIdx.x / 2; ticket < args.batch * args.patches; ticket += gridDim.x / 2) {
    const int matrix = ticket / u32(args.patches);
    if (FAST && args.control->redo_marks[matrix]) continue;
    int place = ticket - matrix * u32(args.patches), line = 0;
#pragma unroll 1
    for (int length = 2 / ACROSS; length < widest && place >= length; length += 2 / ACROSS) place -= length, ++line;
    const int row = first + 2 * (line + place / widest) + blockIdx.x % 2;
    visit(Patch{matrix, row, first + ACROSS * (place % widest)});
  }
}

// The zeros that mirror a block's tiles, a few rows with each stage. Memory has time for them here, and none in a
// panel.
struct Mirror {
  static constexpr int WIDTH = ALIGNED ? 4 : 1;
  float* to;
  int n, room, rows, share;  // `room` is from this lane's first entry to the end of the row

  DEVICE Mirror(const Arguments& args, const Patch& patch) : n(args.n), share(ACROSS * TILE / args.stages() + 1) {
    const int place = TILE * patch.row + WIDTH * lane_index();
    to = args.output + (patch.matrix * args.n + TILE * patch.column) * args.n + place;
    room = n - place, rows = TILE * min(min(patch.row, int(args.end)) - patch.column, ACROSS);
  }

  DEVICE void write_share() {
#pragma unroll 1
    for (int count = min(share, rows); count > 0; --count, --rows, to += n)
      each<TILE / 32 / WIDTH>([&](int k) {
        if constexpr (ALIGNED)
          store_once_if(room > 0, to, float4{});
        else
          store_if(room > 32 * k, to + 32 * k, 0.0f);
      });
  }
};

DEVICE void run_loader(const Arguments& args, Shared& shared) {
  const int rank = blockIdx.x % 2;
  RingPlace<STAGES> place;
  for_patches(args, [&](const Patch& patch) {
    const auto steps_of = [&](int row) {
      return OperandRow(args.operands, patch.matrix, args.tiles(), min(row, args.tiles() - 1)).slabs(0);
    };
    // This block sends every other slab of `right`: one of the two columns, or of each two steps.
    const Step *left = steps_of(patch.row),
               *right = FAST ? steps_of(patch.column + rank) : steps_of(patch.column) + rank;
    Mirror mirror(args, patch);
#pragma unroll 1
    for (int count = args.stages(); count > 0; --count, left += DEPTH, right += DEPTH, place.next()) {
      mirror.write_share();
      Stage& stage = shared.stages[place.index];
      PhaseBarrier& filled = shared.filled[place.index];
      shared.emptied[place.index].wait(place.lap ^ 1);
      dawdle();
      if (!elected()) continue;
      bulk_copy(stage.left, left, sizeof(stage.left), filled);
      each<DEPTH * ACROSS / 2>(
          [&](int i) { bulk_copy_to_pair(stage.right + 2 * i + rank, right + 2 * i / ACROSS, sizeof(Step), filled); });
      bulk_commit(sizeof(Stage), filled);
    }
  });
  // The block must outlive the other's last arrivals.
  each<STAGES>([&](int) { shared.emptied[place.index].wait(place.lap ^ 1), place.next(); });
}

// The workers' end of the ring.
struct Multiplier {
  Shared& shared;
  u32 half;  // where this warpgroup's rows start in a slab
  RingPlace<STAGES> place = {};

  // Places are counted in 16 bytes.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, STEP = sizeof(Step) / 16, RIGHT = DEPTH * STEP;

  DEVICE u32 take() {
    shared.filled[place.index].wait(place.lap);
    const u32 stage = shared_address(shared.stages + place.index) / 16 % (1 << 14);
    place.next();
    return stage;
  }

  DEVICE void release(int older = 0) {
    arrive_in_both(shared.emptied[place.before(1 + older)]);
    dawdle();
  }

  // In fast precision the tensor cores add to the strip itself.
  DEVICE void subtract(Floats (&strip)[2 * TILE_STEPS], int stages) {
    pin_all(strip);
#pragma unroll 1
    for (int count = 0; count < stages; ++count) {
      const u32 stage = take();
      warpgroup_begin();
      each<DEPTH>(
          [&](int k) { wide_warpgroup_mma(strip[0].v, stage + half + k * STEP, stage + RIGHT + 2 * k * STEP); });
      warpgroup_commit();
      warpgroup_wait<1>();
      if (count > 0) release(1);
    }
    warpgroup_wait<0>();
    pin_all(strip);
    release();
  }

  // The factor for a stage's truncations, as TRUNCATION in engines/panels.py. A sum that ends in three zeros is taken
  // to be exact, and stays so.
  static DEVICE float amends_for(float sum) { return __float_as_uint(sum) & 7 ? 1 + 0x1p-23f : 1; }

  // In full precision a stage is summed apart. Small terms go first, and early columns tend to be the largest.
  DEVICE void subtract(Floats (&strip)[TILE_STEPS], int stages) {
    Floats terms[TILE_STEPS] = {};
    in_laps<1024 / 16 / DEPTH>(strip, stages, [&] {
      const u32 stage = take(), left = stage + half, right = stage + RIGHT;
      float* sums = terms[0].v;
      pin_all(terms);
      warpgroup_begin();
      warpgroup_mma<false>(sums, left + PART, right);
      each<DEPTH - 1>([&](int k) { warpgroup_mma<true>(sums, left + (k + 1) * STEP + PART, right + (k + 1) * STEP); });
      each<DEPTH>([&](int k) { warpgroup_mma<true>(sums, left + k * STEP, right + k * STEP + PART); });
      each<DEPTH>(
          [&](int k) { warpgroup_mma<true>(sums, left + (DEPTH - 1 - k) * STEP, right + (DEPTH - 1 - k) * STEP); });
      warpgroup_commit();
      warpgroup_wait<0>();
      pin_all(terms);
      release();
      each<8 * TILE_STEPS>([&](int i) {
        float& entry = strip[i / 8].v[i % 8];
        entry = fma(sums[i], amends_for(sums[i]), entry);
      });
    });
  }
};

DEVICE void run_worker(const Arguments& args, Shared& shared, int warp) {
  Multiplier multiplier{shared, warp / 4 * Multiplier::PART / 2};
  const int n = args.n;
  u32 turn = 0;
  for_patches(args, [&](const Patch& patch) INLINED {
    const u64 matrix = patch.matrix * args.n * args.n;
    const int top = TILE * patch.row + 16 * warp, left = TILE * patch.column;
    const auto scale_of = [&](int index) {
      return Numerics::scale_for(__ldg(args.input + matrix + min(index, n - 1) * (args.n + 1)));
    };
    float* scales = shared.scales[turn++ % 2];
    const float of_row = scale_of(top + lane_index() % 16), of_column = scale_of(left + threadIdx.x % (ACROSS * TILE));

    const auto share_scales = [&] {
      if (lane_index() < 16) scales[16 * warp + lane_index()] = of_row;
      if (threadIdx.x < ACROSS * TILE) scales[TILE + threadIdx.x] = of_column;
      barrier_sync(TASK_STARTED, 32 * WORKERS);
    };
    const u64 corner = matrix + top * args.n + left;
    TileStrip strip(args.output + corner, n, top, left, shared.sorters);
    Floats sums[ACROSS * TILE_STEPS] = {};
    const auto store = [&](int tile) {
      if (patch.column + tile <= min(patch.row, int(args.end) - 1))
        each<TILE_STEPS>([&](int q) { strip.store_scaled(TILE_STEPS * tile + q, sums[TILE_STEPS * tile + q]); });
    };

    // With registers for a third tile, the first loads during the products, and the second while the first is stored.
    if constexpr (FAST && ALIGNED) {
      Floats given[TILE_STEPS];
      strip.load(given, args.input + corner);
      multiplier.subtract(sums, args.stages());
      share_scales();
      each<ACROSS>([&](int tile) {
        strip.scale(given, scales + 16 * warp, scales + TILE + TILE * tile);
        each<TILE_STEPS>([&](int q) { sums[TILE_STEPS * tile + q] = sums[TILE_STEPS * tile + q] + given[q]; });
        pin_all(sums);
        const auto load = [&](int q) { strip.load(given[q], TILE_STEPS + q, args.input + corner); };
        if (tile == 0) each<TILE_STEPS - 2>(load);
        store(tile);
        if (tile == 0) load(TILE_STEPS - 2), load(TILE_STEPS - 1);  // these would spill
      });
    } else {
      strip.load(sums, args.input + corner);
      share_scales();
      strip.scale(sums, scales + 16 * warp, scales + TILE);
      multiplier.subtract(sums, args.stages());
      each<ACROSS>(store);
    }
  });
}

extern "C" __global__ IN_PAIRS void __launch_bounds__(BLOCK_THREADS, 1) cholesky_update(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  if (lane_index() == 0 && warp < STAGES) shared.filled[warp].init(1), shared.emptied[warp].init(2 * WORKERS);
  __syncthreads();
  arrive_in_pair();
  wait_in_pair();
  take_role<64>(
      warp, [&](int worker) INLINED { run_worker(args, shared, worker); },
      [&](int helper) INLINED {
        if (helper == 0) run_loader(args, shared);
      });
}

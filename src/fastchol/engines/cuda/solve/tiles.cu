// Any n, many lines, one sweep, after pack.cu. Lines go in bundles of 128. Persistent blocks take tiles of 128 unknowns
// of a bundle by ticket, left-looking: a tile is read once, collects its updates in registers as the bundle's earlier
// unknowns appear, is solved with the tile on T's diagonal, and is written once.
//
// The loader warp draws tickets, waits on the bundle's counter and fills the ring. Eight worker warps hold a strip
// each. The herald warp raises the counter as they finish their steps, and writes the zeros of a triangular inverse.
// The scout warp fetches the right-hand sides of the next task into L2.
//
// Compile-time parameters: STAGES (the ring's length), WARPGROUPS and TENSOR_MEMORY (product.cuh), DOUBLE.
#include "flow/mailbox.cuh"
#include "product/sums.cuh"
#include "ptx/prefetch.cuh"
#include "solve/product.cuh"

struct Arguments {
  Sweep sweep;
  Packed packed;
  u32* counters;  // of tickets, then of each bundle's finished steps
  u64 bundles;    // in the whole batch
  u64 group;      // bundles that take turns in the order of tickets
  u64 band;       // columns of tiles that go through a group together, and so share their unknowns in L2
};

struct Task {
  int bundle;  // in the whole batch; negative when the tickets have run out
  int matrix, row, column;

  DEVICE bool exists() const { return bundle >= 0; }
  DEVICE i64 top(int warp) const { return i64(TILE) * row + 16 * warp; }

  // The first column of tiles whose unknowns are not zeros.
  DEVICE int first_column(const Sweep& sweep) const { return sweep.extent == FROM_DIAGONAL ? row : 0; }
  DEVICE int own_steps(const Sweep& sweep) const { return min(TILE_STEPS, (int(sweep.n) - TILE * column + 15) / 16); }

  DEVICE bool has_readers(const Arguments& args) const {
    return !args.sweep.multiply && column < (args.sweep.extent == TO_DIAGONAL ? row : int(args.packed.tiles) - 1);
  }
};

struct Nothing {};
using Turn = Turns<Task, Nothing>;

struct Shared {
  ProductRing ring;
  Turn::Box mailboxes[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Tickets go group by group, band by band, bundle by bundle. Those of tiles outside the sweep's extent are blank.
DEVICE Task draw(const Arguments& args) {
  const u32 tiles = args.packed.tiles, bundles = args.bundles, group = args.group, band = args.band;
  const u32 rows = (args.sweep.lines + TILE - 1) / TILE;
#pragma unroll 1
  for (;;) {
    u32 ticket = draw_ticket(args.counters);
    if (ticket >= bundles * tiles) return {-1};
    if (args.sweep.multiply) ticket = bundles * tiles - 1 - ticket;  // nothing waits, so the longest tasks go first
    const u32 first = ticket / (group * tiles) * group, turns = min(group, bundles - first);
    ticket -= first * tiles;
    const u32 left = ticket / (turns * band) * band, width = min(band, tiles - left);
    ticket -= left * turns;
    const int bundle = first + ticket / width, row = bundle % rows, column = left + ticket % width;
    if (args.sweep.extent != (column < row ? FROM_DIAGONAL : TO_DIAGONAL) || column == row)
      return {bundle, int(bundle / rows), row, column};
  }
}

// Fills the ring with the steps of the tiles left of the diagonal, as the bundle's unknowns appear.
DEVICE void load_updates(const Arguments& args, const Task& task, RingCursor& cursor, Watch& watch) {
  const int first = task.first_column(args.sweep);
  const PackedTile* tile = args.packed.tile(task.matrix, task.column, first);
  const StoredFragment* unknowns = args.packed.fragments(task.bundle, 0);
  watch.follow(args.counters + 1 + task.bundle);
  if (args.sweep.multiply) watch.follow_nothing();
  Real unit = unit_of(tile);
#pragma unroll 1
  for (int k = first; k < task.column; ++k, ++tile) {
    const u32 bytes = unit != 0 ? sizeof(Stage::column) / 3 * 2 : sizeof(Stage::column);
    unit = unit_of(tile + 1);
    cursor.fill(watch, TILE_STEPS * k, TILE_STEPS * (k + 1), [&](u32 step, Stage& stage, PhaseBarrier& filled) {
      bulk_copy(stage.column, reinterpret_cast<const char*>(tile) + step % TILE_STEPS * bytes, bytes, filled);
      bulk_copy(stage.unknowns, unknowns + u64(step) * WORKERS, sizeof(stage.unknowns), filled);
      return bytes + u32(sizeof(stage.unknowns));
    });
  }
}

DEVICE void load_own_steps(const Arguments& args, const Task& task, RingCursor& cursor, Watch& watch) {
  const bool multiply = args.sweep.multiply;
  auto& diagonal = args.packed.diagonal(task.matrix, task.column, multiply)->diagonal;
  const StoredFragment* factors = args.packed.fragments(task.bundle, TILE_STEPS * task.column);
  watch.follow_nothing();
  cursor.fill(watch, 0, task.own_steps(args.sweep), [&](int p, Stage& stage, PhaseBarrier& filled) {
    const u32 bytes = (TILE_STEPS - p) * sizeof(RightOperand),
              more = multiply ? sizeof(stage.unknowns) : sizeof(Pivots);
    bulk_copy(stage.column, diagonal.column(p), bytes, filled);
    if (multiply)
      bulk_copy(stage.unknowns, factors + p * WORKERS, more, filled);
    else
      bulk_copy(&stage.pivots, diagonal.pivots + p, more, filled);
    return bytes + more;
  });
}

DEVICE void run_loader(const Arguments& args, Turn turn, RingCursor cursor) {
  Watch watch;
  for (;; ++turn.count) {
    turn.await_vacancy();
    turn.task = draw(args);
    turn.post();
    if (!turn.task.exists()) return;
    load_updates(args, turn.task, cursor, watch);
    load_own_steps(args, turn.task, cursor, watch);
  }
}

// A task is posted well before the workers start on it.
DEVICE void run_scout(const Sweep& sweep, Turn turn) {
  constexpr int RUN = 128 / sizeof(Real);
  const Task& task = turn.task;
  const bool along_lines = sweep.sides.across == 1 || sweep.sides.across == -1;
  for (; turn.receive(); turn.vacate()) {
    if (sweep.multiply || sweep.extent == FROM_DIAGONAL) continue;
#pragma unroll 1
    for (int i = lane_index(); i < TILE * TILE / RUN; i += 32) {
      const int outer = i % TILE, inner = i / TILE * RUN, unknown = TILE * task.column + (along_lines ? inner : outer);
      const i64 line = task.top(0) + (along_lines ? outer : inner);
      if (line < sweep.lines && unknown < (sweep.extent == TO_DIAGONAL ? line + 1 : sweep.n))
        prefetch_to_l2(sweep.sides.at(task.matrix, line, unknown));
    }
  }
}

DEVICE void run_herald(const Arguments& args, Turn turn) {
  const Task& task = turn.task;
  const Sweep& sweep = args.sweep;
  for (; turn.receive(); turn.vacate()) {
    if (task.has_readers(args))
      turn.relay_steps([&](int done) {
        if (lane_index() == 0) raise_release(args.counters + 1 + task.bundle, TILE_STEPS * task.column + done);
      });
    __syncwarp();
    if (!sweep.zeros || task.row == task.column) continue;
    // The tile's mirror image. Lanes lie along whichever way is contiguous.
    const int lines = min(TILE, int(sweep.n) - TILE * task.column);
    const bool along_lines = sweep.result.across == 1 || sweep.result.across == -1;
    const View view = along_lines ? sweep.result : sweep.result.transposed();
    Real* to = sweep.result.at(task.matrix, TILE * task.column, TILE * task.row) + lane_index() * view.across;
#pragma unroll 1
    for (int i = 0; i < (along_lines ? lines : TILE); ++i, to += view.down)
      each<TILE / 32>([&](int k) {
        if (along_lines || 32 * k + lane_index() < lines) to[32 * k * view.across] = 0;
      });
  }
}

// The steps through the tile on T's diagonal. Lane p has the fold of step p.
DEVICE void take_own_steps(const Arguments& args, const Turn& turn, RingCursor& cursor, Fragments& strip, Real folds,
                           int warp) {
  const Task& task = turn.task;
  const Sweep& sweep = args.sweep;
  const int steps = task.own_steps(sweep);
  const int end = sweep.extent == TO_DIAGONAL && task.row == task.column ? min(steps, (warp | 3) + 1) : steps;
  const Results results(sweep, task.matrix, task.top(warp), TILE * task.column);
  StoredFragment* published = args.packed.fragments(task.bundle, TILE_STEPS * task.column) + warp;
  Entries result = {};
#pragma unroll 1
  for (int p = 0; p < end; ++p) {
    const Real fold = __shfl_sync(ALL_LANES, folds, p);
    const Stage& stage = cursor.take();
    Entries x;
    if (sweep.multiply)
      x = stage.unknowns[warp].load();
    else if (fold != 0)
      x = strip[0] * fold, strip[0] = {};
    else
      x = stage.pivots.solve(strip[0]);
    result = finish_own_step(strip, x, stage, end - 1 - p, sweep.multiply || fold != 0, [&] {
      if (p > 0) results.store(p - 1, result);
    });
    if (WARPGROUPS && fold != 0)
      cursor.release_after_wgmma();
    else
      cursor.release();
    if (sweep.multiply) result = result * Real(sweep.multiply == 1 ? -0.5 : -1);
    if (task.has_readers(args)) published[p * WORKERS].store(result), turn.report(p);
  }
  results.store(end - 1, result);
#pragma unroll 1
  for (int p = end; p < steps; ++p) cursor.take(), cursor.release();
}

DEVICE void run_worker(const Arguments& args, Turn turn, RingCursor cursor, int warp) {
  const Task& task = turn.task;
  const Sweep& sweep = args.sweep;
  for (; turn.receive(); turn.vacate()) {
    const int first = task.first_column(sweep);
    const PackedTile* tiles = args.packed.tile(task.matrix, task.column, 0);
    const Real folds = sweep.multiply ? 0 : __ldg(tiles[task.column].folds + lane_index() % TILE_STEPS);
    Fragments strip;
    sweep.start(strip, task.matrix, task.top(warp), TILE * task.column);
    // Only steps that others read are reported one by one.
    turn.report_ahead(lane_index() == TILE_STEPS || (lane_index() < TILE_STEPS && !task.has_readers(args)));
    accumulate(strip, cursor, tiles + first, task.column - first, warp);
    take_own_steps(args, turn, cursor, strip, folds, warp);
  }
}

#if TENSOR_MEMORY
DEVICE void run_issuer(const Arguments& args, Turn turn, RingCursor cursor) {
  const Task& task = turn.task;
  for (; turn.receive(); turn.vacate())
    issue(cursor, TILE_STEPS * (task.column - task.first_column(args.sweep)), task.own_steps(args.sweep));
  cursor.sums.close();
}
#endif

enum Helper { LOADER, HERALD, SCOUT, BUSY_HELPERS };

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) solve_tiles(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  for (auto& mailbox : shared.mailboxes) mailbox.init(warp, WORKERS + BUSY_HELPERS - 1 + TENSOR_MEMORY);
  shared.ring.init(warp);
  fence_async_shared();
  __syncthreads();
  const Turn turn{shared.mailboxes};
  const RingCursor cursor{shared.ring};
  take_role<64>(
      warp, [&](int worker) { run_worker(args, turn, cursor, TENSOR_MEMORY ? reachable_strip(worker) : worker); },
      [&](int helper) {
        if (helper == LOADER) run_loader(args, turn, cursor);
        if (helper == HERALD) run_herald(args, turn);
        if (helper == SCOUT) run_scout(args.sweep, turn);
#if TENSOR_MEMORY
        if (helper == ISSUER) run_issuer(args, turn, cursor);
#endif
      });
}

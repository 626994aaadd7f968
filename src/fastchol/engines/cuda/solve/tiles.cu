// Any n, many lines, one sweep, after pack.cu. Lines go in bundles of 128. Persistent blocks take tiles of 128 unknowns
// of a bundle by ticket, left-looking: a tile is read once, collects its updates in registers as the bundle's earlier
// unknowns appear, is solved with the tile on T's diagonal, and is written once.
//
// The loader warp draws tickets, waits on the bundle's counter and fills the ring. Eight worker warps hold a strip
// each. The herald warp raises the counter as they finish their steps, and writes the zeros of a triangular inverse.
//
// Compile-time parameters: STAGES (the ring's length), WARPGROUPS and TENSOR_MEMORY (product.cuh), DOUBLE.
#include "flow/mailbox.cuh"
#include "product/sums.cuh"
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

  // The steps before the tile's own whose unknowns are not zeros start here.
  DEVICE int first_step(const Sweep& sweep) const { return sweep.extent == FROM_DIAGONAL ? TILE_STEPS * row : 0; }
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
    const u32 first = ticket / (group * tiles) * group, turns = min(group, bundles - first);
    ticket -= first * tiles;
    const u32 left = ticket / (turns * band) * band, width = min(band, tiles - left);
    ticket -= left * turns;
    const int bundle = first + ticket / width, row = bundle % rows, column = left + ticket % width;
    if (args.sweep.extent != (column < row ? FROM_DIAGONAL : TO_DIAGONAL) || column == row)
      return {bundle, int(bundle / rows), row, column};
  }
}

DEVICE void run_loader(const Arguments& args, Turn turn, RingCursor cursor) {
  const Task& task = turn.task;
  const Packed& packed = args.packed;
  const bool multiply = args.sweep.multiply;
  Watch watch;
  for (;; ++turn.count) {
    turn.await_vacancy();
    turn.task = draw(args);
    turn.post();
    if (!task.exists()) return;
    watch.follow(args.counters + 1 + task.bundle);
    const int own = TILE_STEPS * task.column, end = own + task.own_steps(args.sweep);
#pragma unroll 1
    for (int step = task.first_step(args.sweep); step < end; ++step) {
      const bool solving = step >= own && !multiply;
      cursor.fill(watch, solving || multiply ? 0 : step + 1, [&](Stage& stage, PhaseBarrier& filled) {
        const int skipped = max(step - own, 0);  // the blocks above the diagonal
        const u32 column_bytes = (TILE_STEPS - skipped) * sizeof(RightOperand);
        bulk_copy(stage.column + skipped, packed.blocks(task.matrix, task.column, step) + skipped, column_bytes,
                  filled);
        if (solving)
          bulk_copy(&stage.pivots, packed.pivots(task.matrix, step), sizeof(Pivots), filled);
        else
          bulk_copy(stage.unknowns, packed.fragments(task.bundle, step), sizeof(stage.unknowns), filled);
        return column_bytes + u32(solving ? sizeof(Pivots) : sizeof(stage.unknowns));
      });
    }
  }
}

DEVICE void run_herald(const Arguments& args, Turn turn) {
  const Task& task = turn.task;
  const Sweep& sweep = args.sweep;
  for (; turn.receive(); turn.vacate()) {
    if (lane_index() == 0 && task.has_readers(args))
      turn.relay_steps(
          [&](int done) { raise_release(args.counters + 1 + task.bundle, TILE_STEPS * task.column + done); });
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

DEVICE void run_worker(const Arguments& args, Turn turn, RingCursor cursor, int warp) {
  const Task& task = turn.task;
  const Sweep& sweep = args.sweep;
  for (; turn.receive(); turn.vacate()) {
    const int own = TILE_STEPS * task.column, steps = task.own_steps(sweep);
    const bool read = task.has_readers(args);
    Entries strip[TILE_STEPS];
    sweep.start(strip, task.matrix, task.top(warp), TILE * task.column);
    // Only steps that others read are reported one by one.
    if (lane_index() <= TILE_STEPS && (lane_index() == TILE_STEPS || !read))
      turn.mailbox().reports[lane_index()].arrive();
    accumulate(strip, cursor, own - task.first_step(sweep), warp);

    const int end = sweep.extent == TO_DIAGONAL && task.row == task.column ? min(steps, warp + 1) : steps;
    const Results results(sweep, task.matrix, task.top(warp), TILE * task.column);
    StoredFragment* published = args.packed.fragments(task.bundle, own) + warp;
#pragma unroll 1
    for (int p = 0; p < steps; ++p) {
      const Stage& stage = cursor.take();
      if (p >= end) {
        cursor.release();
        continue;
      }
      const Entries x = sweep.multiply ? stage.unknowns[warp].load() : stage.pivots.solve(strip[0]);
      if (read) published[p * WORKERS].store(x), warp_arrive(turn.mailbox().reports[p]);
      const Entries result = finish_step(strip, x, stage.column + p, end - 1 - p, sweep.multiply);
      cursor.release();
      results.store(p, result);
    }
  }
}

#if TENSOR_MEMORY
DEVICE void run_issuer(const Arguments& args, Turn turn, RingCursor cursor) {
  const Task& task = turn.task;
  for (; turn.receive(); turn.vacate())
    issue(cursor, TILE_STEPS * task.column - task.first_step(args.sweep), task.own_steps(args.sweep));
  cursor.sums.close();
}
#endif

enum Helper { LOADER, HERALD, BUSY_HELPERS };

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
#if TENSOR_MEMORY
        if (helper == ISSUER) run_issuer(args, turn, cursor);
#endif
      });
}

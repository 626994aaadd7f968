// n > 128, any batch, one launch. Persistent blocks take 128x128 tiles by ticket, left-looking: a tile is read once,
// collects its updates in registers as their operands appear, and is written once.
//
// The loader warp draws tickets, waits on progress counters and fills the ring. Eight worker warps hold a strip each;
// they wait only on the ring and on each other. The herald warp turns the workers' finished steps into progress, so that
// no worker stands at a fence, and zeroes the tile's mirror image. The loader may run one task ahead of the others.
//
// Compile-time parameters: FAST (one fp16 product, guarded), REDO (only the matrices that the guard listed), PANELS
// (some columns, with products in between), WARPGROUPS (wgmma), STAGES and DEPTH (the ring), ALIGNED (rows start on 16 bytes), STAMPS (record a timeline).
#include "diagonal.cuh"
#include "protocol.cuh"
#include "ring.cuh"

#ifndef GUARD_RATIO
#define GUARD_RATIO 0x1p-6f  // fast precision keeps a matrix only if every pivot is at least this share of its diagonal entry
#endif
#ifndef DRAW_STEP
#define DRAW_STEP 3
#endif

struct Mailbox {
  Task task;
  PhaseBarrier posted, vacated, step_done[TILE_STEPS];
  alignas(16) float column_scales[TILE];
};

struct Shared {
  Ring ring;
  DiagonalScratch<WORKERS> scratch;
  Mailbox mailboxes[2];

  DEVICE Mailbox& mailbox(u32 turn) { return mailboxes[turn % 2]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 parity(u32 turn) { return turn / 2 % 2; }

DEVICE void warp_arrive(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
}

enum Stamp { WHERE, STARTED, LOADED, ACCUMULATED, STEP, PUBLISHED = STEP + TILE_STEPS, FINISHED, STAMP_COUNT };

DEVICE void stamp(const Arguments& args, const Task& task, int event, bool here = true) {
  if (STAMPS && here && lane_index() == 0)
    args.stamps[u64(task.ticket) * STAMP_COUNT + event] =
        event == WHERE ? u64(blockIdx.x) << 32 | task.row << 16 | task.column : nanoseconds();
}

// ---- The loader

// Fills the next stage from up to two places, or with NaN if its wait ran out: the factor then shows the failure.
DEVICE void fill_stage(Cursor& cursor, Watch& watch, u32 steps, const void* first, u32 first_bytes, const void* second,
                       u32 second_bytes) {
  Stage& stage = cursor.next_empty();
  PhaseBarrier& filled = cursor.ring.filled[cursor.index()];
  if (watch.await(steps)) {
    if (first_bytes) bulk_copy(&stage, first, first_bytes, filled);
    if (second_bytes) bulk_copy(stage.slabs.right, second, second_bytes, filled);
    bulk_commit(first_bytes + second_bytes, filled);
  } else {
#pragma unroll 1
    for (u32 i = lane_index(); i < sizeof(Stage) / 4; i += 32) reinterpret_cast<u32*>(&stage)[i] = ~0u;
    fence_async_shared();
    warp_arrive(filled);
  }
  ++cursor.count;
}

DEVICE void prefetch_input(const Arguments& args, const Task& task) {
  const int n = args.n, top = TILE * task.row, left = TILE * task.column;
  const float* source = PANELS && args.first > 0 ? args.output : args.input;
  for (int row = top + lane_index(); row < top + TILE && row < n; row += 32)
    prefetch_to_l2(source + (u64(task.matrix) * n + row) * n + left, task.diagonal() ? (row - left) / 4 * 16 + 16 : 4 * TILE);
}

DEVICE void run_loader(const Arguments& args, Shared& shared, u32 members) {
  Cursor cursor{shared.ring};
  Watch watch;
  for (u32 turn = 0;; ++turn) {
    Mailbox& mailbox = shared.mailbox(turn);
    mailbox.vacated.wait(parity(turn) ^ 1);
    const Task task = draw_task(args, members);
    if (lane_index() == 0) mailbox.task = task;
    warp_arrive(mailbox.posted);
    if (task.matrix < 0) return;
#ifndef NO_PREFETCH
    if (ALIGNED && turn > 0) prefetch_input(args, task);
#endif

    const SideRow left(args.side, task.member, args.tiles(), task.row), right(args.side, task.member, args.tiles(), task.column);
    const int steps = TILE_STEPS * task.column;
    constexpr u32 BYTES = sizeof(Stage::slabs.left);
    u32* pivot_row = args.progress(task.member, task.column);
    watch.follow(args.progress(task.member, task.row), pivot_row);
#pragma unroll 1
    for (int step = TILE_STEPS * args.first; step < steps; step += DEPTH)
      fill_stage(cursor, watch, step + DEPTH, left.slabs(step), task.diagonal() ? 0 : BYTES, right.slabs(step), BYTES);
    if (task.diagonal()) {
      // A ticket drawn now would lie idle through the whole factorization, while another block might be free.
      mailbox.step_done[DRAW_STEP].wait(parity(turn));
      continue;
    }
    watch.follow(pivot_row, pivot_row);
#pragma unroll 1
    for (int p = 0; p < TILE_STEPS; ++p)
      fill_stage(cursor, watch, steps + p + 1, right.diagonal_step(p), blocks_in_step(p) * sizeof(StoredSplit), nullptr, 0);
  }
}

// ---- The herald

DEVICE void zero_mirror(const Arguments& args, const Task& task) {
  const int n = args.n, left = TILE * task.row;
  float* corner = args.output + (u64(task.matrix) * n + TILE * task.column) * n + left;
#pragma unroll 4
  for (int row = 0; row < TILE; ++row) {
    if constexpr (ALIGNED) {
      store_piece(corner + u64(row) * n + 4 * lane_index(), n - left - 4 * lane_index(), make_float4(0, 0, 0, 0));
    } else {
#pragma unroll
      for (int k = 0; k < TILE; k += 32)
        if (left + k + lane_index() < n) corner[u64(row) * n + k + lane_index()] = 0;
    }
  }
}

DEVICE bool has_readers(const Arguments& args, const Task& task) { return task.column + 1 < args.tiles(); }

DEVICE void run_herald(const Arguments& args, Shared& shared, u32 members) {
  for (u32 turn = 0;; ++turn) {
    Mailbox& mailbox = shared.mailbox(turn);
    mailbox.posted.wait(parity(turn));
    const Task task = mailbox.task;
    if (task.matrix < 0) return depart(args, members);
    if (!task.diagonal()) zero_mirror(args, task);
    if (lane_index() == 0 && has_readers(args, task)) {
      for (int done = 0; done < TILE_STEPS;) {
        mailbox.step_done[done++].wait(parity(turn));
        while (done < TILE_STEPS && mailbox.step_done[done].passed(parity(turn))) ++done;
        raise_release(args.progress(task.member, task.row), TILE_STEPS * task.column + done);
      }
    }
    stamp(args, task, PUBLISHED);
    warp_arrive(mailbox.vacated);
  }
}

// ---- The workers

DEVICE void finish_diagonal(const Arguments& args, Shared& shared, Mailbox& mailbox, const Task& task,
                            Block (&blocks)[TILE_STEPS], const Strip& strip, int warp) {
  const SideRow side(args.side, task.member, args.tiles(), task.row);
  const int rows = int(args.n) - TILE * task.row, warps = rows < TILE ? (rows + 15) / 16 : WORKERS;
  const bool wanted = has_readers(args, task);
  if (warp >= warps) {
    if (lane_index() < TILE_STEPS) mailbox.step_done[lane_index()].arrive();
    return;
  }
  if (lane_index() > warp && lane_index() < TILE_STEPS) mailbox.step_done[lane_index()].arrive();
  PivotBlock& pivots = shared.scratch.pivots[warp];
  StoredSplit* step = side.diagonal_step(0);
  const auto solved = [&](int p, const Split& right) {
    if (wanted) step[block_below(p, warp)].store(right);
    warp_arrive(mailbox.step_done[p]);
    step += blocks_in_step(p);
  };
  const auto factored = [&](const Block& lower) {
    stamp(args, task, STEP + warp);
    if (wanted) step[INVERSE].store(pivots.inverse());
    if (wanted && !FAST) step[PIVOT_BLOCK].store(opposite(split(lower)));
    warp_arrive(mailbox.step_done[warp]);
  };
  factor_tile<!FAST>(blocks, strip, shared.scratch, warp, warps, solved, factored);
  if constexpr (FAST) {
    // Anything that is not finite in a row reaches that row's pivot, and fails this comparison.
    const float root = pivots.diagonal(lane_index() % 16);
    const bool weak = lane_index() < 16 && 16 * warp + lane_index() < rows && !(root * root >= GUARD_RATIO * strip.diagonal);
    if (__any_sync(ALL_LANES, weak) && lane_index() == 0) request_redo(args, task.matrix);
  }
}

// Writes a solved block in plain rows too, for the product that updates later panels.
DEVICE void export_operand(const Arguments& args, const Task& task, int warp, int p, const Split& parts) {
  const u64 side = TILE * args.tiles(), pitch = 2 * side, plane = side * pitch;
  char* row = args.operands + task.member * PARTS * plane + (TILE * task.row + 16 * warp + fragment_row(0)) * pitch +
              2 * (TILE * task.column + 16 * p + fragment_column());
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const uint4& halves = part ? parts.low : parts.high;
    *reinterpret_cast<uint2*>(row + part * plane) = make_uint2(halves.x, halves.z);
    *reinterpret_cast<uint2*>(row + part * plane + 2 * pitch) = make_uint2(halves.y, halves.w);
  }
}

DEVICE void finish_below(const Arguments& args, Cursor& cursor, Mailbox& mailbox, const Task& task,
                         Block (&blocks)[TILE_STEPS], const Strip& strip, int warp) {
  Slab* slabs = SideRow(args.side, task.member, args.tiles(), task.row).slabs(TILE_STEPS * task.column);
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Split side = right_hand_side(blocks[0]);
    const StoredSplit* step = cursor.next_filled().blocks;
    const Block x = solve<!FAST>(blocks[0], side, step[INVERSE].load(), [&] { return step[PIVOT_BLOCK].load(); });
    const Split left = split(x);
    slabs[p * PARTS].store(warp, other_side(left.high));
    if (!FAST) slabs[p * PARTS + 1].store(warp, other_side(left.low));
    warp_arrive(mailbox.step_done[p]);
    stamp(args, task, STEP + p, warp == 0);
    if (PANELS && task.row >= args.end) export_operand(args, task, warp, p, left);
    advance(blocks, TILE_STEPS - 1 - p, [&](Block block, int q) {
      const StoredSplit& below = step[block_below(0, q)];
      if constexpr (FAST) multiply_add(block, left.high, below.high[lane_index()]);
      else block = sum_of(block, product(left, below.load()));
      return block;
    });
    cursor.release();
    strip.store(p, x);
  }
}

DEVICE void run_worker(const Arguments& args, Shared& shared, int warp) {
  Cursor cursor{shared.ring};
  for (u32 turn = 0;; ++turn) {
    Mailbox& mailbox = shared.mailbox(turn);
    mailbox.posted.wait(parity(turn));
    const Task task = mailbox.task;
    if (task.matrix < 0) return;
    stamp(args, task, WHERE, warp == 0);
    stamp(args, task, STARTED, warp == 0);

    const u64 offset = task.matrix * args.n * args.n;
    Block blocks[TILE_STEPS];
    Strip strip;
    strip.load(blocks, args.input + offset, args.output + offset, args.n, TILE * task.row, TILE * task.column, warp,
               mailbox.column_scales, PANELS && args.first > 0);
    if (task.diagonal()) shared.scratch.pivots[warp].prepare();
    stamp(args, task, LOADED, warp == 0);
    accumulate(blocks, cursor, TILE_STEPS * (task.column - int(args.first)), task.diagonal(), warp);
    stamp(args, task, ACCUMULATED, warp == 0);
    if (task.diagonal()) finish_diagonal(args, shared, mailbox, task, blocks, strip, warp);
    else finish_below(args, cursor, mailbox, task, blocks, strip, warp);
    stamp(args, task, FINISHED, warp == WORKERS - 1);
    warp_arrive(mailbox.vacated);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (WORKERS + 2), 1) cholesky_dataflow(const Arguments args) {
  const u32 members = REDO ? args.control->redo_count : args.batch;
  if (members == 0) return;
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), lane = lane_index();
  if (warp == 0 && lane < STAGES) shared.ring.filled[lane].init(1), shared.ring.emptied[lane].init(WORKERS);
  if (warp == 1 && lane < 2) shared.mailbox(lane).posted.init(1), shared.mailbox(lane).vacated.init(WORKERS + 1);
  if (warp == 2 && lane < 2 * TILE_STEPS) shared.mailbox(lane).step_done[lane / 2].init(WORKERS);
  fence_async_shared();
  __syncthreads();
  if (warp < WORKERS) run_worker(args, shared, warp);
  else if (warp == WORKERS) run_loader(args, shared, members);
  else run_herald(args, shared, members);
}

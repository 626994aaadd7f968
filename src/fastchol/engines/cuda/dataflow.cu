// n > 128, any batch, one launch. Persistent blocks take 128x128 tiles by ticket, left-looking: a tile is read once,
// collects its updates in registers as their operands appear, and is written once.
//
// The loader warp draws tickets, waits on progress counters and fills the ring. Eight worker warps hold a strip each.
// The herald warp turns the workers' finished steps into progress, so that no worker stands at a fence, and zeroes the
// tile's mirror image. Tasks pass from the loader to the others through two mailboxes in turn.
//
// Compile-time parameters:
//   FAST           single fp16 products, guarded      REDO      only the matrices that the guard listed
//   FOUR_PRODUCTS  the low parts' product too         PANELS    some columns of tiles only
//   WARPGROUPS     wgmma                              EXPRESS   a shorter pivot chain (express.cuh)
//   ALIGNED        rows start on 16 bytes             STAGES    the ring's length
//   STAMPS         record a timeline
#include "diagonal.cuh"
#include "express.cuh"
#include "ring.cuh"

// The guard's first test: every pivot must be at least this share of its diagonal entry.
constexpr float GUARD_RATIO = 0x1p-6f;
constexpr int TASK_STARTED = 1;  // a named barrier

struct Mailbox {
  Task task;
  bool failed;                                 // the wait for an express writer ran out
  PhaseBarrier posted, briefed;                // by the loader: the task, then the rest
  PhaseBarrier marked, step_done[TILE_STEPS];  // by the workers
  PhaseBarrier published;                      // by the herald
  PhaseBarrier vacated;                        // by the workers and the herald
  alignas(16) float row_scales[TILE], column_scales[TILE], weakest_pivots[TILE];
};

struct Shared {
  Ring ring;
  DiagonalScratch<WORKERS> scratch;
  Transposer transposers[WORKERS];
  Mailbox mailboxes[2];
#if EXPRESS
  union {
    StoredSplit inbox[2][TILE_STEPS + 1];
    float4 stash[WORKERS * (WORKERS + 1) / 2][2][32];  // a diagonal tile's output, since stores would slow its chain
  };
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A warp's view of its block's current task.
struct Turn {
  const Arguments& args;
  Shared& shared;
  u32 count = 0;
  Task task;

  DEVICE Mailbox& mailbox() const { return shared.mailboxes[count % 2]; }
  DEVICE u32 parity() const { return count / 2 % 2; }
  DEVICE void wait(PhaseBarrier& barrier) const { barrier.wait(parity()); }
  DEVICE SideRow side(int row) const { return SideRow(args.side, task.member, args.tiles(), row); }
  DEVICE u64 offset(int row, int column) const { return (task.matrix * args.n + row) * args.n + column; }

  // Whether there is another task.
  DEVICE bool receive() {
    wait(mailbox().posted);
    task = mailbox().task;
    return task.matrix >= 0;
  }
};

enum Stamp { WHERE, STARTED, LOADED, ACCUMULATED, STEP, PUBLISHED = STEP + TILE_STEPS, FINISHED, STAMP_COUNT };

DEVICE void stamp(const Turn& turn, int event, bool here = true) {
  if (STAMPS && here && lane_index() == 0)
    turn.args.stamps[u64(turn.task.ticket) * STAMP_COUNT + event] =
        event == WHERE ? u64(blockIdx.x) << 32 | turn.task.row << 16 | turn.task.column : nanoseconds();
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

// The guard's second test: whether the diagonal in a tile's rows exceeds that in its columns (n / 128)^2 times. Small
// early rows add little to the matrix's norm, yet can fill the factor with entries whose rounding errors outweigh it.
DEVICE bool rises_steeply(const float (&down)[4], const float (&across)[4], float n) {
  const float least = fminf(fminf(across[0], across[1]), fminf(across[2], across[3]));
  const float most = fmaxf(fmaxf(down[0], down[1]), fmaxf(down[2], down[3]));
  const float floor = __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(least)));
  return __any_sync(ALL_LANES, most > floor * fmaxf(n * n / (TILE * TILE), 16));
}

// Gives the workers their scales, once they may also poll what they get by express.
DEVICE void brief(const Turn& turn, Watch& watch) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  Mailbox& mailbox = turn.mailbox();
  const auto diagonal = [&](int tile, int i) {
    const int index = min(TILE * tile + 32 * i + lane_index(), int(args.n) - 1);
    return __ldg(args.input + turn.offset(index, index));
  };
  float down[4], across[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) down[i] = diagonal(task.row, i), across[i] = diagonal(task.column, i);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = 32 * i + lane_index();
    const float scale = scale_for(down[i]);
    mailbox.row_scales[at] = scale, mailbox.column_scales[at] = scale_for(across[i]);
    if (FAST) mailbox.weakest_pivots[at] = down[i] * scale * scale * GUARD_RATIO;
  }
  bool failed = false;
  if (reads_express(args, task)) {
    const u32* armed = args.armed(task.member, task.column, !task.diagonal());
    watch.follow(armed, armed);
    failed = !watch.await(1);
  }
  if (lane_index() == 0) mailbox.failed = failed;
  mailbox.briefed.arrive();
  if (FAST && rises_steeply(down, across, args.n) && lane_index() == 0) request_redo(args, task.matrix);
}

DEVICE void run_loader(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  Task& task = turn.task;
  Cursor cursor{turn.shared.ring};
  Watch watch;
  for (;; ++turn.count) {
    Mailbox& mailbox = turn.mailbox();
    mailbox.vacated.wait(turn.parity() ^ 1);
    task = draw_task(args, members);
    if (EXPRESS && turn.count == 0 && task.column > args.first && task.row > args.first + 1) {
      // At the start all blocks load at once. Tiles that are not needed for a while let the first column go ahead.
      watch.follow(args.progress(task.member, args.first), args.progress(task.member, args.first));
      watch.await(TILE_STEPS * args.first + 1);
    }
    if (lane_index() == 0) mailbox.task = task;
    warp_arrive(mailbox.posted);
    if (task.matrix < 0) return;
    brief(turn, watch);

    const SideRow left = turn.side(task.row), right = turn.side(task.column);
    const int end = ring_steps_end(args, task);
    constexpr u32 BYTES = sizeof(Stage::slabs.left);
    const u32* pivot_row = args.progress(task.member, task.column);
    watch.follow(args.progress(task.member, task.row), pivot_row);
#pragma unroll 1
    for (int step = TILE_STEPS * args.first; step < end; step += DEPTH)
      fill_stage(cursor, watch, step + DEPTH, left.slabs(step), task.diagonal() ? 0 : BYTES, right.slabs(step), BYTES);
    if (task.diagonal() || on_chain(task)) {
      // A ticket drawn now would lie idle for long, while another block might be free.
      turn.wait(mailbox.step_done[TILE_STEPS / 2]);
      continue;
    }
    watch.follow(pivot_row, pivot_row);
#pragma unroll 1
    for (int p = 0; p < TILE_STEPS; ++p)
      fill_stage(cursor, watch, end + p + 1, right.diagonal_step(p), blocks_in_step(p) * sizeof(StoredSplit), nullptr,
                 0);
  }
}

// ---- The herald

// Of a diagonal tile, the mirror image is the blocks above the diagonal.
DEVICE void zero_mirror(const Turn& turn) {
  const int n = turn.args.n, top = TILE * turn.task.column, left = TILE * turn.task.row;
  float* to = turn.args.output + turn.offset(top, 0);
#pragma unroll 4
  for (int row = top; row < top + TILE; ++row, to += n) {
#pragma unroll
    for (int k = 0; k < (ALIGNED ? 1 : 4); ++k) {
      const int column = left + (ALIGNED ? 4 * lane_index() : 32 * k + lane_index());
      const bool inside = column > (row | 15) && column < n;
      if constexpr (ALIGNED) store_once_if(inside, to + column, float4{});
      else store_if(inside, to + column, 0);
    }
  }
}

DEVICE void run_herald(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  for (; turn.receive(); ++turn.count) {
    Mailbox& mailbox = turn.mailbox();
    if (writes_express(args, task)) {
      turn.wait(mailbox.marked);
      if (lane_index() == 0) raise_release(args.armed(task.member, task.row, task.diagonal()), 1);
    }
    if (lane_index() == 0 && has_readers(args, task)) {
      for (int done = 0; done < TILE_STEPS;) {
        turn.wait(mailbox.step_done[done++]);
        while (done < TILE_STEPS && mailbox.step_done[done].passed(turn.parity())) ++done;
        raise_release(args.progress(task.member, task.row), TILE_STEPS * task.column + done);
      }
    }
    stamp(turn, PUBLISHED);
    warp_arrive(mailbox.published);
    zero_mirror(turn);
    mailbox.vacated.arrive();
  }
  depart(args, members);
}

// ---- The workers

DEVICE void finish_diagonal(const Turn& turn, Block (&blocks)[TILE_STEPS], const Strip& strip, int warp) {
  const Arguments& args = turn.args;
  Mailbox& mailbox = turn.mailbox();
  const int lane = lane_index(), rows = int(args.n) - TILE * turn.task.row, warps = min(WORKERS, (rows + 15) / 16);
  const bool wanted = has_readers(args, turn.task);
  if (lane < TILE_STEPS && (lane > warp || warp >= warps)) mailbox.step_done[lane].arrive();  // steps without this warp
  if (warp >= warps) return;

  PivotBlock& pivots = turn.shared.scratch.pivots[warp];
  StoredSplit* step = turn.side(turn.task.row).diagonal_step(0);
  const auto solved = [&](int p, const Split& right) {
    if (wanted) step[block_below(p, warp)].publish<!FAST>(right);
    warp_arrive(mailbox.step_done[p]);
    step += blocks_in_step(p);
  };
  const auto factored = [&] {
    stamp(turn, STEP + warp);
    if (wanted) step[INVERSE].publish<true>(pivots.inverse());
    if (wanted && !FAST) step[PIVOT_BLOCK].publish<true>(opposite(split(pivots.lower())));
    warp_arrive(mailbox.step_done[warp]);
  };
#if EXPRESS
  // Warp 0 may get here while the others still read the inbox, so its block lies at the far end.
  auto* stash = turn.shared.stash + triangle(WORKERS) - triangle(warp + 1);
  factor_tile<!FAST>(blocks, turn.shared.scratch, warp, warps, solved, factored, [&](int p, const Block& block) {
    if (wanted) stash[p][0][lane] = block.row(0), stash[p][1][lane] = block.row(1);
    else strip.store(p, block);
  });
  if (wanted) {
    turn.wait(mailbox.published);
#pragma unroll 1
    for (int p = 0; p <= warp; ++p) {
      Block block;
      block.set_row(0, stash[p][0][lane]), block.set_row(1, stash[p][1][lane]);
      strip.store(p, block);
    }
  }
#else
  factor_tile<!FAST>(blocks, turn.shared.scratch, warp, warps, solved, factored,
                     [&](int p, const Block& block) { strip.store(p, block); });
#endif

  if constexpr (FAST) {
    // Anything that is not finite in a row reaches that row's pivot, and fails this comparison.
    const int row = 16 * warp + lane % 16;
    const float root = pivots.diagonal(lane % 16);
    const bool weak = row < rows && !(root * root >= mailbox.weakest_pivots[row]);
    if (__any_sync(ALL_LANES, weak) && lane == 0) request_redo(args, turn.task.matrix);
  }
}

// Writes a solved block in plain rows too, for the product that updates later panels.
DEVICE void export_operand(const Turn& turn, int warp, int p, const Split& parts) {
  const Task& task = turn.task;
  const u64 side = TILE * turn.args.tiles(), pitch = 2 * side, plane = side * pitch;
  char* row = turn.args.operands + task.member * PARTS * plane +
              (TILE * task.row + 16 * warp + fragment_row(0)) * pitch +
              2 * (TILE * task.column + 16 * p + fragment_column());
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const uint4& halves = part ? parts.low : parts.high;
    *reinterpret_cast<uint2*>(row + part * plane) = make_uint2(halves.x, halves.z);
    *reinterpret_cast<uint2*>(row + part * plane + 2 * pitch) = make_uint2(halves.y, halves.w);
  }
}

// Solves a tile below the diagonal. `take(p)` waits for step p of the diagonal tile, and `done()` lets go of it.
template <class Take, class Done>
DEVICE void finish_below(const Turn& turn, Block (&blocks)[TILE_STEPS], const Strip& strip, int warp, Take take,
                         Done done) {
  Slab* slabs = turn.side(turn.task.row).slabs(TILE_STEPS * turn.task.column);
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p, slabs += PARTS) {
    const Split side = right_hand_side(blocks[0]);
    const StoredSplit* step = take(p);
    const Block x =
        solve<!FAST>(blocks[0], side, step[INVERSE].load<true>(), [&] { return step[PIVOT_BLOCK].load<true>(); });
    const Split left = split(x);
    slabs[0].publish(warp, other_side(left.high));
    if (!FAST) slabs[1].publish(warp, other_side(left.low));
    warp_arrive(turn.mailbox().step_done[p]);
    stamp(turn, STEP + p, warp == 0);
    if (PANELS && turn.task.row >= turn.args.end) export_operand(turn, warp, p, left);
    advance<!FAST>(blocks, TILE_STEPS - 1 - p, left, step + block_below(0, 1));
    done();
    strip.store(p, joined<!FAST>(left));
  }
}

// Marks what this warp will publish to an express reader.
DEVICE void mark_results(const Turn& turn, int warp) {
  const SideRow side = turn.side(turn.task.row);
  if (turn.task.diagonal()) {
#pragma unroll 1
    for (int p = 0; p <= warp; ++p) {
      StoredSplit& block = side.diagonal_step(p)[block_below(p, warp)];
      if constexpr (FAST) mark_unwritten(block.high);
      else mark_unwritten(block);
    }
    mark_unwritten(side.diagonal_step(warp)[INVERSE]);
  } else {
#pragma unroll
    for (int i = 0; i < TILE_STEPS * PARTS; ++i)
      mark_unwritten(side.slabs(TILE_STEPS * turn.task.column)[i].strips[warp]);
  }
}

DEVICE void run_worker(Turn turn, int warp) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  Shared& shared = turn.shared;
  Cursor cursor{shared.ring};
  for (; turn.receive(); ++turn.count) {
    Mailbox& mailbox = turn.mailbox();
    stamp(turn, WHERE, warp == 0);
    stamp(turn, STARTED, warp == 0);
    const int top = TILE * task.row + 16 * warp, left = TILE * task.column;
    const u64 corner = turn.offset(top, left);
    Block blocks[TILE_STEPS];
    Strip strip(args.output + corner, args.n, top, left, shared.transposers);
    strip.load(blocks, (args.resumed() ? args.output : args.input) + corner);
    if (writes_express(args, task)) mark_results(turn, warp);
    warp_arrive(mailbox.marked);
    if (task.diagonal() || on_chain(task)) barrier_sync(TASK_STARTED, 32 * WORKERS);  // the last task's scratch is free
    if (task.diagonal()) shared.scratch.pivots[warp].prepare();
    turn.wait(mailbox.briefed);
    strip.scale(blocks, mailbox.row_scales + 16 * warp, mailbox.column_scales, args.resumed());
    if (EXPRESS && mailbox.failed) blocks[0] = scaled(blocks[0], __uint_as_float(~0u));
    stamp(turn, LOADED, warp == 0);

    const int end = ring_steps_end(args, task);
    accumulate(blocks, cursor, end - TILE_STEPS * int(args.first), task.diagonal(), warp);
#if EXPRESS
    if (task.diagonal() && reads_express(args, task))
      accumulate_express(blocks, turn.side(task.row).slabs(end), shared.inbox, warp);
#endif
    stamp(turn, ACCUMULATED, warp == 0);

    if (task.diagonal()) {
      finish_diagonal(turn, blocks, strip, warp);
#if EXPRESS
    } else if (on_chain(task)) {
      ExpressSteps steps(turn.side(task.column).diagonal_step(0), warp);
      finish_below(turn, blocks, strip, warp, [&](int p) { return steps.receive(p, shared.inbox); }, [] {});
#endif
    } else {
      finish_below(
          turn, blocks, strip, warp, [&](int) { return cursor.next_filled().blocks; }, [&] { cursor.release(); });
    }
    // The next tile's loads would queue ahead of the herald's fence, and hold up everyone who waits for this tile.
    turn.wait(mailbox.published);
    stamp(turn, FINISHED, warp == WORKERS - 1);
    mailbox.vacated.arrive();
  }
}

extern "C" __global__ void __launch_bounds__(32 * (WORKERS + 4), 1) cholesky_dataflow(const Arguments args) {
  const u32 members = REDO ? args.control->redo_count : args.batch;
  if (members == 0) return;
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), lane = lane_index();
  Mailbox& mailbox = shared.mailboxes[lane % 2];
  if (warp == 0 && lane < STAGES) shared.ring.filled[lane].init(1), shared.ring.emptied[lane].init(32 * WORKERS);
  if (warp == 1 && lane < 2) mailbox.posted.init(1), mailbox.briefed.init(32), mailbox.published.init(1);
  if (warp == 2 && lane < 2) mailbox.marked.init(WORKERS), mailbox.vacated.init(32 * (WORKERS + 1));
  if (warp == 3 && lane < 2 * TILE_STEPS) mailbox.step_done[lane / 2].init(WORKERS);
  fence_async_shared();
  __syncthreads();
  const Turn turn{args, shared};
  // The third warpgroup, half of it idle, gives the workers part of its 168 registers.
  if (warp < WORKERS) {
    set_registers<208, true>();
    run_worker(turn, warp);
  } else {
    set_registers<88, false>();
    if (warp == WORKERS) run_loader(turn, members);
    if (warp == WORKERS + 1) run_herald(turn, members);
  }
}

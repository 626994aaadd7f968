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
//   TALL           tasks of two tiles (schedule.cuh)  STAMPS    record a timeline
#include "diagonal.cuh"
#include "express.cuh"
#include "ring.cuh"
#include "schedule.cuh"

// The guard's first test: every pivot must be at least this share of its diagonal entry.
constexpr float GUARD_RATIO = 0x1p-6f;
constexpr int TASK_STARTED = 1;  // a named barrier

DEVICE constexpr int triangle(int side) { return side * (side + 1) / 2; }

struct Mailbox {
  Task task;
  bool failed;                                 // the wait for an express writer ran out
  PhaseBarrier posted, briefed;                // by the loader: the task, then the rest
  PhaseBarrier marked, step_done[TILE_STEPS];  // by the workers
  PhaseBarrier published;                      // by the herald
  PhaseBarrier vacated;                        // by the workers and the herald
  alignas(16) float row_scales[TALLEST * TILE], column_scales[TILE], weakest_pivots[TILE];
};

struct Shared {
  Ring ring;
  DiagonalScratch<WORKERS> scratch;
  Transposer transposers[WORKERS];
  Mailbox mailboxes[2];
#if EXPRESS
  union {
    StoredSplit inbox[2][TILE_STEPS + 1];
    float4 stash[triangle(WORKERS)][2][32];  // a diagonal tile's output, since stores would slow its chain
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
        event == WHERE ? u64(turn.task.height) << 48 | u64(blockIdx.x) << 32 | turn.task.row << 16 | turn.task.column
                       : nanoseconds();
}

// ---- The loader

// Fills the next stage by `copy(stage, barrier)`, which returns its bytes, or with NaN if the wait for `steps` ran out:
// the factor then shows the failure.
template <class Copy>
DEVICE void fill_stage(Cursor& cursor, Watch& watch, u32 steps, Copy copy) {
  Stage& stage = cursor.next_empty();
  PhaseBarrier& filled = cursor.ring.filled[cursor.index()];
  if (watch.await(steps)) {
    bulk_commit(copy(stage, filled), filled);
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
DEVICE bool rises_steeply(const float (&down)[4 * TALLEST], const float (&across)[4], float n) {
  const float least = fminf(fminf(across[0], across[1]), fminf(across[2], across[3]));
  float most = down[0];
#pragma unroll
  for (int i = 1; i < 4 * TALLEST; ++i) most = fmaxf(most, down[i]);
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
  float down[4 * TALLEST], across[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    down[i] = diagonal(task.row, i), across[i] = diagonal(task.column, i);
    if constexpr (TALL) down[4 + i] = diagonal(task.last_row(), i);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = 32 * i + lane_index();
    const float scale = scale_for(down[i]);
    mailbox.row_scales[at] = scale, mailbox.column_scales[at] = scale_for(across[i]);
    if constexpr (TALL) mailbox.row_scales[TILE + at] = scale_for(down[4 + i]);
    if (FAST) mailbox.weakest_pivots[at] = down[i] * scale * scale * GUARD_RATIO;
  }
  bool failed = false;
  if (reads_express(args, task)) {
    watch.follow(args.armed(task.member, task.column, !task.diagonal()));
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
  Schedule schedule{args, members};
  Watch watch;
  for (;; ++turn.count) {
    Mailbox& mailbox = turn.mailbox();
    mailbox.vacated.wait(turn.parity() ^ 1);
    task = schedule.draw();
    if (EXPRESS && turn.count == 0 && task.column > args.first && task.row > args.first + 1) {
      // At the start all blocks load at once. Tiles that are not needed for a while let the first column go ahead.
      watch.follow(args.progress(task.member, args.first));
      watch.await(TILE_STEPS * args.first + 1);
    }
    if (lane_index() == 0) mailbox.task = task;
    warp_arrive(mailbox.posted);
    if (task.matrix < 0) return;
    brief(turn, watch);

    const SideRow upper = turn.side(task.row), lower = turn.side(task.last_row()), right = turn.side(task.column);
    const int end = ring_steps_end(args, task), lane = lane_index();
    watch.follow(args.progress(task.member, lane == 0 ? task.row : lane == 1 ? task.last_row() : task.column));
#pragma unroll 1
    for (int step = TILE_STEPS * args.first; step < end; step += DEPTH)
      fill_stage(cursor, watch, step + DEPTH, [&](Stage& stage, PhaseBarrier& filled) {
        constexpr u32 BYTES = sizeof(stage.slabs.right);
        bulk_copy(stage.slabs.right, right.slabs(step), BYTES, filled);
        if (task.diagonal()) return BYTES;
        bulk_copy(stage.slabs.left[0], upper.slabs(step), BYTES, filled);
        if (!task.tall()) return 2 * BYTES;
        bulk_copy(stage.slabs.left[TALLEST - 1], lower.slabs(step), BYTES, filled);
        return 3 * BYTES;
      });
    if (task.diagonal() || on_chain(task)) {
      // A ticket drawn now would lie idle for long, while another block might be free.
      turn.wait(mailbox.step_done[TILE_STEPS / 2]);
      continue;
    }
    watch.follow(args.progress(task.member, task.column));
#pragma unroll 1
    for (int p = 0; p < TILE_STEPS; ++p)
      fill_stage(cursor, watch, end + p + 1, [&](Stage& stage, PhaseBarrier& filled) {
        const u32 bytes = blocks_in_step(p) * sizeof(StoredSplit);
        bulk_copy(stage.blocks, right.diagonal_step(p), bytes, filled);
        return bytes;
      });
  }
}

// ---- The herald

// Of a diagonal tile, the mirror image is the blocks above the diagonal.
DEVICE void zero_mirror(const Turn& turn, int tile_row) {
  const int n = turn.args.n, top = TILE * turn.task.column, left = TILE * tile_row;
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
    if (lane_index() <= task.tall() && has_readers(args, task)) {
      for (int done = 0; done < TILE_STEPS;) {
        turn.wait(mailbox.step_done[done++]);
        while (done < TILE_STEPS && mailbox.step_done[done].passed(turn.parity())) ++done;
        raise_release(args.progress(task.member, task.row + lane_index()), TILE_STEPS * task.column + done);
      }
    }
    stamp(turn, PUBLISHED);
    warp_arrive(mailbox.published);
#pragma unroll 1
    for (int row = task.row; row <= task.last_row(); ++row) zero_mirror(turn, row);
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
DEVICE void export_operand(const Turn& turn, int tile_row, int warp, int p, const Split& parts) {
  const Task& task = turn.task;
  const u64 side = TILE * turn.args.tiles(), pitch = 2 * side, plane = side * pitch;
  char* row = turn.args.operands + task.member * PARTS * plane +
              (TILE * tile_row + 16 * warp + fragment_row(0)) * pitch +
              2 * (TILE * task.column + 16 * p + fragment_column());
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const uint4& halves = part ? parts.low : parts.high;
    *reinterpret_cast<uint2*>(row + part * plane) = make_uint2(halves.x, halves.z);
    *reinterpret_cast<uint2*>(row + part * plane + 2 * pitch) = make_uint2(halves.y, halves.w);
  }
}

// Solves tiles below the diagonal. `take(p)` waits for step p of the diagonal tile, and `done()` lets go of it.
template <int HEIGHT, class Take, class Done>
DEVICE void finish_below(const Turn& turn, Block (&blocks)[HEIGHT][TILE_STEPS], const Strip (&strips)[HEIGHT], int warp,
                         Take take, Done done) {
  const Task& task = turn.task;
  Slab* slabs[HEIGHT];
  each<HEIGHT>([&](int h) { slabs[h] = turn.side(task.row + h).slabs(TILE_STEPS * task.column); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    Split sides[HEIGHT], left[HEIGHT];
    each<HEIGHT>([&](int h) { sides[h] = right_hand_side(blocks[h][0]); });
    const StoredSplit* step = take(p);
    const Split inverse = step[INVERSE].load<true>();
    each<HEIGHT>([&](int h) {
      left[h] = split(solve<!FAST>(blocks[h][0], sides[h], inverse, [&] { return step[PIVOT_BLOCK].load<true>(); }));
    });
    each<HEIGHT>([&](int h) {
      slabs[h][0].publish(warp, other_side(left[h].high));
      if (!FAST) slabs[h][1].publish(warp, other_side(left[h].low));
      slabs[h] += PARTS;
    });
    warp_arrive(turn.mailbox().step_done[p]);
    stamp(turn, STEP + p, warp == 0);
    each<HEIGHT>([&](int h) {
      if (PANELS && task.row + h >= turn.args.end) export_operand(turn, task.row + h, warp, p, left[h]);
    });
    each<HEIGHT>([&](int h) { advance<!FAST>(blocks[h], TILE_STEPS - 1 - p, left[h], step + block_below(0, 1)); });
    done();
    each<HEIGHT>([&](int h) { strips[h].store(p, joined<!FAST>(left[h])); });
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

// A worker's strips of a task that is HEIGHT tiles tall. Tasks on the diagonal or on the chain are single tiles.
template <int HEIGHT>
DEVICE void work(const Turn& turn, Cursor& cursor, int warp) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  Shared& shared = turn.shared;
  Mailbox& mailbox = turn.mailbox();
  const bool diagonal = HEIGHT == 1 && task.diagonal(), chained = HEIGHT == 1 && on_chain(task);
  Block blocks[HEIGHT][TILE_STEPS];
  Strip strips[HEIGHT];
  each<HEIGHT>([&](int h) {
    const int top = TILE * (task.row + h) + 16 * warp, left = TILE * task.column;
    const u64 corner = turn.offset(top, left);
    strips[h] = Strip(args.output + corner, args.n, top, left, shared.transposers);
    strips[h].load(blocks[h], (args.resumed() ? args.output : args.input) + corner);
  });
  if (chained && writes_express(args, task)) mark_results(turn, warp);
  warp_arrive(mailbox.marked);
  if (diagonal || chained) barrier_sync(TASK_STARTED, 32 * WORKERS);  // the last task's scratch is free
  if (diagonal) shared.scratch.pivots[warp].prepare();
  turn.wait(mailbox.briefed);
  each<HEIGHT>([&](int h) {
    strips[h].scale(blocks[h], mailbox.row_scales + TILE * h + 16 * warp, mailbox.column_scales, args.resumed());
  });
  if (chained && mailbox.failed) blocks[0][0] = scaled(blocks[0][0], __uint_as_float(~0u));
  stamp(turn, LOADED, warp == 0);

  const int end = ring_steps_end(args, task);
  accumulate(blocks, cursor, end - TILE_STEPS * int(args.first), diagonal, warp);
#if EXPRESS
  if (diagonal && reads_express(args, task))
    accumulate_express(blocks[0], turn.side(task.row).slabs(end), shared.inbox, warp);
#endif
  stamp(turn, ACCUMULATED, warp == 0);

  if (diagonal) {
    finish_diagonal(turn, blocks[0], strips[0], warp);
#if EXPRESS
  } else if (chained) {
    ExpressSteps steps(turn.side(task.column).diagonal_step(0), warp);
    finish_below(turn, blocks, strips, warp, [&](int p) { return steps.receive(p, shared.inbox); }, [] {});
#endif
  } else {
    finish_below(
        turn, blocks, strips, warp, [&](int) { return cursor.next_filled().blocks; }, [&] { cursor.release(); });
  }
}

DEVICE void run_worker(Turn turn, int warp) {
  Cursor cursor{turn.shared.ring};
  for (; turn.receive(); ++turn.count) {
    stamp(turn, WHERE, warp == 0);
    stamp(turn, STARTED, warp == 0);
    if (turn.task.tall()) work<TALLEST>(turn, cursor, warp);
    else work<1>(turn, cursor, warp);
    // The next tile's loads would queue ahead of the herald's fence, and hold up everyone who waits for this tile.
    turn.wait(turn.mailbox().published);
    stamp(turn, FINISHED, warp == WORKERS - 1);
    turn.mailbox().vacated.arrive();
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
  constexpr int GIFT = TALL && !WARPGROUPS ? 48 : 40;  // to each; mma.sync needs its operands in registers too
  if (warp < WORKERS) {
    set_registers<168 + GIFT, true>();
    run_worker(turn, warp);
  } else {
    set_registers<168 - 2 * GIFT, false>();
    if (warp == WORKERS) run_loader(turn, members);
    if (warp == WORKERS + 1) run_herald(turn, members);
  }
}

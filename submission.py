#!POPCORN leaderboard cholesky
#!POPCORN gpu B200
"""fastchol: batched Cholesky factorization for GPU MODE's `cholesky` leaderboard.

Generated from src/fastchol by tools/bundle.py. Edit those sources, not this file.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import torch


# ======================================================================================================================
# fastchol.runtime.plan
#
# What an engine hands to the runtime: plain data that needs no GPU to build or inspect.
# ======================================================================================================================

@dataclass(frozen=True)
class Card:
    """The facts about a GPU that a plan may depend on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def architecture(self) -> str:
        """The compiler's name for it, with the card-specific instructions where it has any that we use."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability in ((9, 0), (10, 0)) else "")


class Kernel(Protocol):
    """Anything hashable that compiles to a cubin."""

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""

    def build(self, architecture: str) -> bytes:
        """The cubin, from the on-disk cache if it is there. Needs no GPU; raises `BuildError`."""


class Buffer(Enum):
    """The memory that a launch can point to."""

    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2  # allocated for each call, with any contents
    CONTROL = 3  # zero before a call, and the plan leaves it so


@dataclass(frozen=True)
class Address:
    """A kernel argument that is known only at call time."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Every argument is 64 bits wide."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int | Address, ...]
    # In a graph, may start under the launch before it. The kernel then waits for that one itself (`griddepcontrol`).
    early: bool = False


@dataclass(frozen=True)
class HostCall:
    """A step that a library launches: `run(handle, *arguments)`. A plan with one runs without a graph."""

    run: Callable[..., None]
    arguments: tuple[int | Address, ...]


@dataclass(frozen=True)
class Plan:
    """Launches that run one after the other."""

    name: str
    launches: tuple[Launch | HostCall, ...]
    workspace_bytes: int = 0
    control_words: int = 0


# ======================================================================================================================
# fastchol.engines.base
#
# The interface between dispatch and the engines.
# ======================================================================================================================

Options = Mapping[str, int | str]  # an engine's own choices, as a route table stores them


@dataclass(frozen=True)
class Problem:
    """All that a plan may know about its input: contiguous matrices, of which only the lower triangles are read."""

    batch: int
    n: int
    dtype: str = "float32"
    precision: str = "full"  # "fast" allows guarded single fp16 products; it never requires them
    aligned: bool = True  # the first matrix starts on 16 bytes
    portable: bool = False  # use no instruction that Hopper alone has


class Engine(Protocol):
    """A source of plans. It imports its compiler only when a kernel is built."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first; none if the engine cannot solve the problem on this card."""

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """Launches that write every entry of the output. A failed pivot makes that diagonal entry not finite."""


# ======================================================================================================================
# fastchol.engines.cuda.sources
#
# The CUDA source files, by name.
# ======================================================================================================================

CUDA_SOURCES: dict[str, str] = {
    "block.cu": r"""// n <= 16 * STRIPS <= 128. One block factors one matrix as a single diagonal tile.
//
// Compile-time parameters: STRIPS, RESIDENT (blocks to fit on a multiprocessor), ALIGNED (rows start on 16 bytes).
#include "diagonal.cuh"

struct Shared {
  DiagonalScratch<STRIPS> scratch;
  float column_scales[16 * STRIPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  u64 n;
};

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) cholesky_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  const u64 offset = blockIdx.x * args.n * args.n;
  Block blocks[STRIPS];
  Strip strip;
  shared.scratch.pivots[warp].prepare();
  strip.load(blocks, args.input + offset, args.output + offset, args.n, 0, 0, warp, shared.column_scales);
  factor_tile<true>(blocks, strip, shared.scratch, warp, STRIPS, [](int, const Split&) {}, [](const Block&) {});
}
""",
    "dataflow.cu": r"""// n > 128, any batch, one launch. Persistent blocks take 128x128 tiles by ticket, left-looking: a tile is read once,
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
""",
    "diagonal.cuh": r"""// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its diagonal block and inverts it on the way. Each warp below solves its block with that
// inverse and shares it. Warp p + 1 then updates its diagonal block from its own registers and starts its elimination at
// once; the others update the rest of their strips meanwhile.
#pragma once
#include "strip.cuh"

constexpr int PIVOTS_READY = 2, PANEL_READY = 3;  // named barriers
constexpr float INVERSE_SCALE = 128;              // puts the inverse of a perfectly conditioned block in (1, 2]

// One diagonal block's passage through `eliminate`. Lanes 16 to 31 carry an identity, which comes out as the inverse.
struct PivotBlock {
  static constexpr int ROW_PITCH = 20, COLUMN_PITCH = 48;  // free of bank conflicts
  float cell[16 * COLUMN_PITCH];

  DEVICE void prepare() {
    const int row = lane_index() / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = lane_index() % 2 * 8 + 4 * i;
      const auto entry = [&](int c) { return k + c == row ? INVERSE_SCALE : 0.0f; };
      four_at(cell + (16 + row) * ROW_PITCH + k) = make_float4(entry(0), entry(1), entry(2), entry(3));
    }
  }

  DEVICE void factor(const Block& block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) four_at(cell + fragment_row(half) * ROW_PITCH + fragment_column()) = block.row(half);
    __syncwarp();
    const float first_pivot = cell[0];
    float a[1][16], diagonal[1] = {cell[lane_index() % 16 * (ROW_PITCH + 1)]};
#pragma unroll
    for (int k = 0; k < 16; k += 4) load_four(a[0] + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    eliminate<16, 32, 1, COLUMN_PITCH, false>(a, diagonal, first_pivot, cell);
  }

  DEVICE float diagonal(int i) const { return cell[i * (COLUMN_PITCH + 1)]; }

  DEVICE Block lower() const {
    Block block;
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int row = fragment_row(half), column = fragment_column() + c;
        const float value = cell[column * COLUMN_PITCH + row];
        block.at(half, c) = column <= row ? value : 0.0f;
      }
    return block;
  }

  DEVICE Split inverse() {
    Block block;
#pragma unroll
    for (int half = 0; half < 2; ++half) block.set_row(half, four_at(cell + fragment_row(half) * COLUMN_PITCH + 16 + fragment_column()));
    return other_side(split(block));
  }
};

// Whether any entry of a scaled inverse reaches 8. Adding 0x3800 carries such an fp16 magnitude into the sign bit.
DEVICE bool amplifies(const uint4& inverse) {
  const auto carry = [](u32 pair) { return (pair & 0x7fff7fff) + 0x38003800; };
  return __any_sync(ALL_LANES, (carry(inverse.x) | carry(inverse.y) | carry(inverse.z) | carry(inverse.w)) & 0x80008000);
}

// What `solve` multiplies by the inverse. It can be made before the inverse is known.
DEVICE Split right_hand_side(const Block& b) { return split(scaled(b, 1 / INVERSE_SCALE)); }

// The X with X L' = B, from B and the inverse of L. The inverse of an ill-conditioned L amplifies rounding errors, so
// there the residual is solved once more, with the operand -L that `lower()` returns.
template <bool REFINE, class Lower>
DEVICE Block solve(const Block& b, const Split& side, const Split& inverse, Lower lower) {
  const Block x = prompt_product(side, inverse);
  if (!REFINE || __builtin_expect(!amplifies(inverse.high), 1)) return x;
  return sum_of(x, product(right_hand_side(sum_of(b, product(split(x), lower()))), inverse));
}

// Drops a strip's first block and moves the `remaining` others up, each as `updated(block, its old index)`. Loops over steps
// then stay rolled, which the instruction cache needs. Blocks go in pairs, so one past the end may be updated too.
template <int COUNT, class Updated>
DEVICE void advance(Block (&blocks)[COUNT], int remaining, Updated updated) {
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % 2 == 1 && q > remaining) break;
    blocks[q - 1] = updated(blocks[q], q);
  }
}

template <int WARPS>
struct DiagonalScratch {
  PivotBlock pivots[WARPS];
  StoredSplit panel[WARPS];  // step p keeps the block of warp p + 1 + i at i
};

// The first `warps` warps call this, each after `prepare()` on its own PivotBlock. `solved(p, the operand -X)` runs for
// each block that a warp finishes left of the diagonal, and `factored(L)` for its diagonal block.
template <bool REFINE, int WARPS, class Solved, class Factored>
DEVICE void factor_tile(Block (&blocks)[WARPS], const Strip& strip, DiagonalScratch<WARPS>& scratch, int warp, int warps,
                        Solved solved, Factored factored) {
  Block x = {};
  if (WARPS > 1) {
#pragma unroll 1
    for (int p = 0; p < warp; ++p) {
      PivotBlock& pivots = scratch.pivots[p];
      const Split side = right_hand_side(blocks[0]);
      // Zero, but the assembler cannot know: it would otherwise leave the split until after the wait, on the chain.
      const u32 after_split = (side.low.x | side.low.y | side.low.z | side.low.w) & warp >> 5;
      barrier_sync(PIVOTS_READY, 32 * (warps - p) + after_split);
      x = solve<REFINE>(blocks[0], side, pivots.inverse(), [&] { return opposite(split(pivots.lower())); });
      const Split left = split(x), right = opposite(left);
      scratch.panel[warp - p - 1].store(right);
      if (warp == p + 1) {
        blocks[0] = prompt_product(left, right, blocks[1 % WARPS]);
        barrier_arrive(PANEL_READY, 32 * (warps - p - 1));
        solved(p, right);
      } else {
        solved(p, right);
        strip.store(p, x);
        barrier_sync(PANEL_READY, 32 * (warps - p - 1));
        advance(blocks, warp - p, [&](const Block& block, int q) { return sum_of(block, product(left, scratch.panel[q - 1].load())); });
      }
    }
  }
  scratch.pivots[warp].factor(blocks[0]);
  barrier_arrive(PIVOTS_READY, 32 * (warps - warp));
  const Block lower = scratch.pivots[warp].lower();
  factored(lower);
  if (warp > 0) strip.store(warp - 1, x);
  strip.store(warp, lower);
}
""",
    "fragment.cuh": r"""// 16x16 blocks held by one warp in tensor-core layout, and their products.
//
// Rows and columns are both permuted against the hardware's numbering, which no product can see. That gives a lane four
// adjacent columns of two rows, so that it moves 16 bytes at a time.
#pragma once
#include "pivots.cuh"

DEVICE int fragment_row(int half) { return lane_index() / 8 * 4 + 2 * half + lane_index() / 4 % 2; }
DEVICE int fragment_column() { return lane_index() % 4 * 4; }

struct Block {
  float v[8];

  // The entry at fragment_row(half), fragment_column() + c.
  DEVICE float& at(int half, int c) { return v[c / 2 * 4 + 2 * half + c % 2]; }
  DEVICE float at(int half, int c) const { return v[c / 2 * 4 + 2 * half + c % 2]; }

  DEVICE float4 row(int half) const { return make_float4(at(half, 0), at(half, 1), at(half, 2), at(half, 3)); }
  DEVICE void set_row(int half, const float4& four) {
    at(half, 0) = four.x, at(half, 1) = four.y, at(half, 2) = four.z, at(half, 3) = four.w;
  }
};

// A block as the sum of two fp16 blocks, 22 bits in all.
struct Split {
  uint4 high, low;
};

DEVICE void split_pair(float first, float second, u32& high, u32& low) {
  high = pack_halves(first, second);
  const float2 rounded = unpack_halves(high);
  low = pack_halves(first - rounded.x, second - rounded.y);
}

// In the register order of a product's left operand.
DEVICE Split split(const Block& block) {
  Split parts;
  split_pair(block.v[0], block.v[1], parts.high.x, parts.low.x);
  split_pair(block.v[2], block.v[3], parts.high.y, parts.low.y);
  split_pair(block.v[4], block.v[5], parts.high.z, parts.low.z);
  split_pair(block.v[6], block.v[7], parts.high.w, parts.low.w);
  return parts;
}

// Turns a left operand into a right one, and back.
DEVICE uint4 other_side(const uint4& part) { return make_uint4(part.x, part.z, part.y, part.w); }
DEVICE Split other_side(const Split& parts) { return {other_side(parts.high), other_side(parts.low)}; }

// The same with the sign flipped: what an update multiplies by.
DEVICE uint4 opposite(const uint4& part) {
  constexpr u32 SIGNS = 0x80008000;
  return other_side(make_uint4(part.x ^ SIGNS, part.y ^ SIGNS, part.z ^ SIGNS, part.w ^ SIGNS));
}
DEVICE Split opposite(const Split& parts) { return {opposite(parts.high), opposite(parts.low)}; }

// A right operand in memory.
struct StoredSplit {
  uint4 high[32], low[32];

  DEVICE Split load() const { return {high[lane_index()], low[lane_index()]}; }
  DEVICE void store(const Split& parts) { high[lane_index()] = parts.high, low[lane_index()] = parts.low; }
};

// sum += left times right transposed.
DEVICE void multiply_add(Block& sum, const uint4& left, const uint4& right) {
  mma(sum.v, left, right.x, right.y);
  mma(sum.v + 4, left, right.z, right.w);
}

// Tensor cores truncate as they add. Small terms first and a fresh sum leave one truncation that matters.
DEVICE Block product(const Split& left, const Split& right) {
  Block sum = {};
  multiply_add(sum, left.low, right.high);
  multiply_add(sum, left.high, right.low);
  multiply_add(sum, left.high, right.high);
  return sum;
}

DEVICE Block sum_of(Block sum, const Block& term) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.v[i] += term.v[i];
  return sum;
}

DEVICE Block scaled(Block block, float by) {
#pragma unroll
  for (int i = 0; i < 8; ++i) block.v[i] *= by;
  return block;
}

// start + `product`, for the pivot chain: two products deep instead of three.
DEVICE Block prompt_product(const Split& left, const Split& right, Block start = {}) {
  Block small = {};
  multiply_add(small, left.low, right.high);
  multiply_add(start, left.high, right.high);
  multiply_add(small, left.high, right.low);
  return sum_of(start, small);
}
""",
    "pivots.cuh": r"""// The pivot chain: fp32 column elimination by LANES lanes that hold ROWS rows each. Every kernel's pivots go through it.
//
// Row `slot * LANES + lane` lives in `a[slot]`. Rows past N are solved against the factor like any row below it.
// Entries above the diagonal may hold anything, and so may trailing rows: neither reaches an earlier row.
#pragma once
#include "ptx.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is uniform, so branches on it need no reconvergence.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

DEVICE float4& four_at(float* where) { return *reinterpret_cast<float4*>(where); }

DEVICE void load_four(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

// `diagonal[slot]` repeats that row's diagonal entry. Column j of the result also lands at `columns[j * STRIDE + row]`.
//
// Each lane computes the next pivot for itself, from two entries fetched a column ahead. That leaves only multiply,
// FMA and inverse root on the recurrence; the column's trip through shared memory runs beside it.
template <int N, int LANES, int ROWS, int STRIDE, bool DENORMALS>
DEVICE void eliminate(float (&a)[ROWS][N], float (&diagonal)[ROWS], float first_pivot, float* columns) {
  const int lane = threadIdx.x % LANES;
  float root = inverse_root<DENORMALS>(first_pivot);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const int next = j + 1 < N ? j + 1 : j;
    const float below = __shfl_sync(ALL_LANES, a[next / LANES][j], next % LANES, LANES) * root;
    const float pivot = __shfl_sync(ALL_LANES, diagonal[next / LANES], next % LANES, LANES);
#pragma unroll
    for (int slot = j / LANES; slot < ROWS; ++slot) {
      a[slot][j] *= root;
      columns[j * STRIDE + slot * LANES + lane] = a[slot][j];
      diagonal[slot] = fmaf(-a[slot][j], a[slot][j], diagonal[slot]);
    }
    root = inverse_root<DENORMALS>(fmaf(-below, below, pivot));
    __syncwarp();
    float column[N];
#pragma unroll
    for (int k = (j + 2) / 4 * 4; k < N; k += 4) load_four(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = j + 1; k < N; ++k)
#pragma unroll
      for (int slot = k / LANES; slot < ROWS; ++slot)
        a[slot][k] = fmaf(-a[slot][j], k == j + 1 ? below : column[k], a[slot][k]);
  }
}
""",
    "protocol.cuh": r"""// What the blocks of a dataflow launch share: tickets, progress counters and the list of matrices to redo.
//
// Tickets name tiles in dependency order, so the oldest unfinished tile can always run, however few blocks are resident.
// Each row of tiles has one counter: how many of its steps are in the side copy. All control words are zero between
// calls; the last block to leave clears them.
#pragma once
#include "pivots.cuh"

#ifndef POLL_LIMIT
#define POLL_LIMIT (1 << 24)  // several seconds; an honest wait is under a millisecond
#endif

struct Control {
  u32 tickets, departed, redo_count, padding[29];
  u32 words[1];  // a redo mark for every matrix, then the progress counters
};

struct Arguments {
  const float* input;
  float* output;
  char* side;
  u32* redo_list;
  Control* control;
  char* operands;    // panels only: rows of the factor as scaled fp16, PARTS square planes a matrix
  u64* stamps;       // debug builds only
  u64 batch, n;
  u64 group;         // how many matrices take turns in the ticket order
  u64 band;          // how many columns of tiles go row by row together
  u64 first, end;    // the launch's columns of tiles

  DEVICE int tiles() const { return (u32(n) + 127) / 128; }
  DEVICE u32* progress(int member, int row) const { return control->words + batch + u64(member) * tiles() + row; }
};

struct Task {
  int matrix;  // in the batch; negative when the tickets have run out
  int member;  // among the matrices of this launch
  int row, column;
  u32 ticket;

  DEVICE bool diagonal() const { return row == column; }
};

DEVICE u32 triangle(u32 side) { return side * (side + 1) / 2; }

// The largest side whose triangle is at most `area`.
DEVICE u32 triangle_side(u32 area) {
  const float square = 2.0f * area + 0.25f;
  const u32 side = square * inverse_root<false>(square);  // right, or one too large
  return side - (triangle(side) > area);
}

// The tile at `position` in one matrix's ticket order. Columns are taken a band at a time, and a band row by row, so that
// tiles which run together share their row's operands in L2.
DEVICE void locate(const Arguments& args, u32 position, Task& task) {
  const u32 tiles = args.tiles(), first = args.first, band = args.band;
  const u32 after = triangle(tiles - first) - position - 1;
  const u32 left = first + (tiles - 1 - triangle_side(after) - first) / band * band;
  const u32 width = u32(args.end) - left < band ? u32(args.end) - left : band;
  const u32 within = triangle(tiles - left) - after - 1;
  if (within < triangle(width)) {
    const u32 row = triangle_side(within);
    task.row = left + row, task.column = left + within - triangle(row);
  } else {
    task.row = left + width + (within - triangle(width)) / width, task.column = left + (within - triangle(width)) % width;
  }
}

// A whole warp draws one ticket.
DEVICE Task draw_task(const Arguments& args, u32 members) {
  u32 ticket = 0;
  if (lane_index() == 0) ticket = atomicAdd(&args.control->tickets, 1u);
  Task task = {-1, -1, 0, 0, ticket = __shfl_sync(ALL_LANES, ticket, 0)};
  const u32 per_matrix = triangle(args.tiles() - args.first) - triangle(args.tiles() - args.end), group = args.group;
  if (ticket >= members * per_matrix) return task;
  const u32 first = ticket / (group * per_matrix) * group, within = ticket - first * per_matrix;
  const u32 turns = members - first < group ? members - first : group;
  task.member = first + within % turns;
  task.matrix = REDO ? args.redo_list[task.member] : task.member;
  locate(args, within / turns, task);
  return task;
}

// A warp's view of the two progress counters that its task reads behind.
struct Watch {
  const u32* counter;
  u32 seen;
  bool expired = false;

  DEVICE void follow(const u32* first, const u32* second) { counter = lane_index() % 2 ? first : second, seen = 0; }

  // Whether both counters reached `steps`. After one wait has run out, the block never waits again.
  DEVICE bool await(u32 steps) {
    if (seen >= steps) return true;
    u32 polls = 0;
#pragma unroll 1
    do {
      const u32 mine = load_acquire(counter), other = __shfl_xor_sync(ALL_LANES, mine, 1);
      seen = __shfl_sync(ALL_LANES, mine < other ? mine : other, 0);
      if (++polls == POLL_LIMIT) expired = true;
    } while (seen < steps && !expired);
    __syncwarp();
    fence_async_global();
    return seen >= steps;
  }
};

// One thread lists a matrix for the launch in full precision that follows.
DEVICE void request_redo(const Arguments& args, int matrix) {
  if (atomicExch(args.control->words + matrix, 1u) == 0) args.redo_list[atomicAdd(&args.control->redo_count, 1u)] = matrix;
}

// One warp of each block calls this once the block has stopped using tickets and counters.
DEVICE void depart(const Arguments& args, u32 members) {
  u32 before = 0;
  __threadfence();
  if (lane_index() == 0) before = atomicAdd(&args.control->departed, 1u);
  if (__shfl_sync(ALL_LANES, before, 0) + 1 < gridDim.x) return;
  __threadfence();
  for (u32 i = lane_index(); i < members * args.tiles(); i += 32) args.progress(0, 0)[i] = 0;
  args.control->tickets = args.control->departed = 0;
  if constexpr (REDO) {
    for (u32 i = lane_index(); i < members; i += 32) args.control->words[args.redo_list[i]] = 0;
    args.control->redo_count = 0;
  }
}
""",
    "ptx.cuh": r"""// Every line of inline PTX, behind plain functions. The tests swap this one file for a CPU emulation of it.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__

template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Keeps the compiler from moving the value's definition or its uses across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// ---- Arithmetic

// Without DENORMALS this is one instruction, and a denormal argument counts as zero.
template <bool DENORMALS>
DEVICE float inverse_root(float x) {
  float y;
  if constexpr (DENORMALS) asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  else asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float2 unpack_halves(u32 pair) {
  float2 values;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// d[0..3] += a (16x16) times b (16x8).
DEVICE void mma(float* d, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8x8 fp16 matrices; each lane names one 16-byte row.
DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
  return m;
}

// ---- Global memory that is touched once. Predicated here, since the compiler would branch.

DEVICE void store_once_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v4.f32 [%1], {%2,%3,%4,%5}; }"
               ::"r"(u32(wanted)), "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

// ---- Warpgroup products (sm_90a only)

DEVICE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void warpgroup_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The operand at a shared address, counted in 16 bytes: unswizzled 8x8 core matrices, 128 bytes apart along the depth and
// 256 along the rows.
DEVICE u64 operand_descriptor(u32 sixteens) { return u64(sixteens + (8u << 16)) | u64(16) << 32; }

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

// d[0..63] = (ADD ? d : 0) - left (64x16) times right (128x16) transposed, both in shared memory.
template <bool ADD>
DEVICE void warpgroup_mma(float* d, u32 left, u32 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, %66, -1, 1, 0, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)
      : "l"(operand_descriptor(left)), "l"(operand_descriptor(right)), "n"(int(ADD)));
}

// ---- Barriers inside a block

DEVICE void barrier_sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

DEVICE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

struct PhaseBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE bool passed(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
    return done;
  }

  DEVICE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#else
    while (!passed(parity)) __nanosleep(20);
#endif
  }
};

// ---- Flags between blocks

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void raise_release(u32* flag, u32 value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// ---- Asynchronous copies from global to shared memory

template <int BYTES>
DEVICE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A whole warp calls `bulk_copy` any number of times, then `bulk_commit` with the sum of the bytes. That makes one
// arrival on `landed`, whose phase ends when the bytes are there.
#if __CUDA_ARCH__ >= 900
// Orders plain accesses before bulk copies and wgmma. Naming the space avoids a device-wide memory barrier.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  if (elected())
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}

DEVICE void bulk_commit(u32 bytes, PhaseBarrier& landed) {
  if (elected())
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes) : "memory");
}

// Address and size are multiples of 16.
DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
#else
DEVICE void fence_async_global() {}
DEVICE void fence_async_shared() {}

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier&) {
  for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512)
    copy_async<16>(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
}

DEVICE void bulk_commit(u32, PhaseBarrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) landed.arrive();
}

DEVICE void prefetch_to_l2(const void*, u32) {}
#endif
""",
    "registers.cu": r"""// n <= SIZE <= 32. GROUP lanes own a matrix and hold its rows in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: SIZE, GROUP, WARPS (per block), ALIGNED (rows start on 16 bytes).
#include "pivots.cuh"

constexpr int MATRICES = 32 / GROUP, SLOTS = SIZE / GROUP;
constexpr int PITCH = SIZE + 4;  // rows of neighbouring lanes fall in different banks
constexpr int PIECE = ALIGNED ? 4 : 1;
static_assert(SIZE % GROUP == 0 && GROUP % 4 == 0 && 32 % SIZE == 0);

struct Staging {
  float matrix[WARPS][MATRICES][SIZE * PITCH + GROUP];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  u64 batch, n;
};

// Calls visit(matrix, row, column, offset in global memory) for this lane's share of the warp's matrices.
template <class Visit>
DEVICE void for_each_piece(int matrices, int n, Visit visit) {
  constexpr int ACROSS = SIZE / PIECE, DOWN = 32 / ACROSS;
  const int column = lane_index() % ACROSS * PIECE;
#pragma unroll
  for (int top = 0; top < MATRICES * SIZE; top += DOWN) {
    const int matrix = (top + lane_index() / ACROSS) / SIZE, row = (top + lane_index() / ACROSS) % SIZE;
    if (matrix < matrices && row < n && column < n) visit(matrix, row, column, (matrix * n + row) * n + column);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) cholesky_registers(const Arguments args) {
  const int warp = warp_index(), lane = threadIdx.x % GROUP, n = args.n;
  const u64 first = (u64(blockIdx.x) * WARPS + warp) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const float* input = args.input + first * n * n;
  float* output = args.output + first * n * n;
  auto& staged = shared_memory<Staging>().matrix[warp];
  float* own = staged[lane_index() / GROUP];

  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    if (column <= row) copy_async<4 * PIECE>(&staged[matrix][row * PITCH + column], input + offset);
  });
  wait_for_copies();
  __syncwarp();

  float a[SLOTS][SIZE], diagonal[SLOTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int row = slot * GROUP + lane;
    diagonal[slot] = own[row * PITCH + row];
#pragma unroll
    for (int k = 0; k < (slot + 1) * GROUP; k += 4) load_four(a[slot] + k, own + row * PITCH + k);
  }
  const float first_pivot = own[0];
  __syncwarp();
  eliminate<SIZE, GROUP, SLOTS, PITCH, true>(a, diagonal, first_pivot, own);
  __syncwarp();

#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int row = slot * GROUP + lane;
    const auto lower = [&](int k) { return k < slot * GROUP || k <= row ? a[slot][k] : 0.0f; };
#pragma unroll
    for (int k = 0; k < (slot + 1) * GROUP; k += 4)
      four_at(own + row * PITCH + k) = make_float4(lower(k), lower(k + 1), lower(k + 2), lower(k + 3));
  }
  __syncwarp();
  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    float* piece = &staged[matrix][row * PITCH + column];
    if constexpr (ALIGNED) four_at(output + offset) = column <= row ? four_at(piece) : make_float4(0, 0, 0, 0);
    else output[offset] = column <= row ? *piece : 0.0f;
  });
}
""",
    "ring.cuh": r"""// The ring of shared-memory stages between a block's loader warp and its eight worker warps, and the tile product that
// reads from it.
#pragma once
#include "side.cuh"

constexpr int WORKERS = 8;

// DEPTH steps of two rows of tiles, or one step of a diagonal tile.
union Stage {
  struct {
    Slab left[DEPTH * PARTS], right[DEPTH * PARTS];
  } slabs;
  StoredSplit blocks[TILE_STEPS + 1];
};

struct Ring {
  Stage stages[STAGES];
  PhaseBarrier filled[STAGES], emptied[STAGES];
};

// Every warp that uses the ring counts stages for itself.
struct Cursor {
  Ring& ring;
  u32 count = 0;

  DEVICE u32 index() const { return count % STAGES; }
  DEVICE u32 lap() const { return count / STAGES % 2; }

  DEVICE Stage& next_empty() {
    ring.emptied[index()].wait(lap() ^ 1);
    return ring.stages[index()];
  }

  DEVICE const Stage& next_filled() {
    ring.filled[index()].wait(lap());
    const Stage& stage = ring.stages[index()];
    ++count;
    return stage;
  }

  // Hands back the stage taken last, or `older` stages before it.
  DEVICE void release(int older = 0) {
    __syncwarp();
    if (lane_index() == 0) ring.emptied[(count - 1 - older) % STAGES].arrive();
  }
};

DEVICE void pin(Block (&blocks)[TILE_STEPS]) {
#pragma unroll
  for (int q = 0; q < TILE_STEPS; ++q)
#pragma unroll
    for (int i = 0; i < 8; ++i) pin(blocks[q].v[i]);
}

// Subtracts `steps` steps of left times right transposed from the workers' strips. On the diagonal, left is right.
DEVICE void accumulate(Block (&blocks)[TILE_STEPS], Cursor& cursor, int steps, bool diagonal, int warp) {
  if (steps == 0) return;
#if WARPGROUPS
  // Operands in units of 16 bytes from the start of a stage.
  constexpr u32 SLAB = sizeof(Slab) / 16, RIGHT = DEPTH * PARTS * SLAB;
  const u32 left = (diagonal ? RIGHT : 0) + warp / 4 * SLAB / 2;
#endif
#if WARPGROUPS && FAST
  pin(blocks);
#pragma unroll 1
  for (int step = 0; step < steps; step += DEPTH) {
    const u32 stage = shared_address(&cursor.next_filled()) / 16;
    warpgroup_begin();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) warpgroup_mma<true>(blocks[0].v, stage + left + k * SLAB, stage + RIGHT + k * SLAB);
    warpgroup_commit();
    warpgroup_wait<1>();
    if (step > 0) cursor.release(1);
  }
  warpgroup_wait<0>();
  pin(blocks);
  cursor.release();
#elif WARPGROUPS
  static_assert(DEPTH == 1, "a longer sum would let the tensor cores' truncation build up");
  Block terms[TILE_STEPS] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const u32 stage = shared_address(&cursor.next_filled()) / 16;
    pin(terms);
    warpgroup_begin();
    warpgroup_mma<false>(terms[0].v, stage + left + SLAB, stage + RIGHT);
    warpgroup_mma<true>(terms[0].v, stage + left, stage + RIGHT + SLAB);
    warpgroup_mma<true>(terms[0].v, stage + left, stage + RIGHT);
    warpgroup_commit();
    warpgroup_wait<0>();
    pin(terms);
    cursor.release();
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) blocks[q] = sum_of(blocks[q], terms[q]);
  }
#else
#pragma unroll 1
  for (int step = 0; step < steps; step += DEPTH) {
    const Stage& stage = cursor.next_filled();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const Slab *right = stage.slabs.right + k * PARTS, *left = diagonal ? right : stage.slabs.left + k * PARTS;
      const Split mine = opposite(Split{left[0].load(warp), FAST ? uint4{} : left[PARTS - 1].load(warp)});
#pragma unroll
      for (int q = 0; q < TILE_STEPS; ++q) {
        if constexpr (FAST) multiply_add(blocks[q], mine.high, right[0].load(q));
        else blocks[q] = sum_of(blocks[q], product(mine, Split{right[0].load(q), right[PARTS - 1].load(q)}));
      }
    }
    cursor.release();
  }
#endif
}
""",
    "side.cuh": r"""// The side copy: finished parts of the factor as scaled fp16 operands, laid out as their readers want them in shared
// memory, so that every read is one linear copy.
//
// Each row of tiles is a sequence of steps, one for every 16 columns. A step left of the diagonal tile is PARTS slabs. Step p
// of the diagonal tile is what a solve needs: the pivot block's inverse, then that block and those below it, negated.
#pragma once
#include "fragment.cuh"

constexpr int TILE = 128, TILE_STEPS = 8;
constexpr int PARTS = FAST ? 1 : 2;

// 128 rows by 16 columns: for each strip, four 8x8 core matrices in the register order of a right operand.
struct Slab {
  u32 strips[TILE_STEPS][4][32];

  DEVICE void store(int strip, const uint4& right) {
    auto& cores = strips[strip];
    const int lane = lane_index();
    cores[0][lane] = right.x, cores[1][lane] = right.y, cores[2][lane] = right.z, cores[3][lane] = right.w;
  }

  DEVICE uint4 load(int strip) const { return load_matrices(&strips[strip][lane_index() / 8][lane_index() % 8 * 4]); }
};

// Indices into a diagonal step.
constexpr int INVERSE = 0, PIVOT_BLOCK = 1;
DEVICE constexpr int block_below(int p, int q) { return PIVOT_BLOCK + q - p; }
DEVICE constexpr int blocks_in_step(int p) { return TILE_STEPS + 1 - p; }
DEVICE constexpr int blocks_before_step(int p) { return p * (2 * TILE_STEPS + 3 - p) / 2; }

struct SideRow {
  char* start;
  int row;

  // The offset of a row of tiles. The last diagonal tile has no readers and takes no room.
  static DEVICE u64 offset(u64 row) {
    return row * (row - 1) / 2 * TILE_STEPS * PARTS * sizeof(Slab) + row * blocks_before_step(TILE_STEPS) * sizeof(StoredSplit);
  }

  DEVICE SideRow(char* side, int matrix, int tiles, int row) : row(row) {
    start = side + matrix * (offset(tiles) - blocks_before_step(TILE_STEPS) * sizeof(StoredSplit)) + offset(row);
  }

  DEVICE Slab* slabs(int step) const { return reinterpret_cast<Slab*>(start) + step * PARTS; }

  DEVICE StoredSplit* diagonal_step(int p) const {
    return reinterpret_cast<StoredSplit*>(slabs(row * TILE_STEPS)) + blocks_before_step(p);
  }
};
""",
    "strip.cuh": r"""// A warp's 16 rows of a tile, between global memory and registers.
//
// In registers a strip is scaled. Row and column i are multiplied by the power of two that brings A[i][i]
// into [2^12, 2^14): exact, and every entry of the matrix and of its factor then fits fp16. Rows past the
// matrix's end load as zeros and are never stored.
#pragma once
#include "fragment.cuh"

DEVICE float scale_for(float diagonal) {
  const u32 exponent = __float_as_uint(diagonal) >> 23 & 0xff;
  return __uint_as_float((197 - (exponent + 1) / 2) << 23);
}

DEVICE float reciprocal_of_power(float power_of_two) { return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two)); }

// The first `count` of four adjacent floats; where rows are ALIGNED, all four or none.
DEVICE float4 load_piece(const float* from, int count) {
  float4 four = make_float4(0, 0, 0, 0);
  if constexpr (ALIGNED) {
    if (count > 0) four = __ldcs(reinterpret_cast<const float4*>(from));
  } else {
    if (count > 0) four.x = __ldg(from);
    if (count > 1) four.y = __ldg(from + 1);
    if (count > 2) four.z = __ldg(from + 2);
    if (count > 3) four.w = __ldg(from + 3);
  }
  return four;
}

DEVICE void store_piece(float* to, int count, const float4& four) {
  if constexpr (ALIGNED) {
    store_once_if(count > 0, to, four);
  } else {
    if (count > 0) to[0] = four.x;
    if (count > 1) to[1] = four.y;
    if (count > 2) to[2] = four.z;
    if (count > 3) to[3] = four.w;
  }
}

struct Strip {
  float* output[2];  // this lane's two rows, at its columns of the first block
  int room[2];       // columns from there to the end of the row; none in a row past the end
  float unscale[2];
  float diagonal;    // lanes 0 to 15: the scaled input diagonal of the strip's rows

  // Reads strip `warp` of the tile whose corner is (top, left): from the input, or, if `resumed`, from the factor's place,
  // where an update has left it scaled. All WARPS warps call this together.
  template <int WARPS>
  DEVICE void load(Block (&blocks)[WARPS], const float* input, float* factor, int n, int top, int left, int warp,
                   float* column_scales, bool resumed = false) {
    const float* source = resumed ? factor : input;
    const int lane = lane_index();
    const int index = (lane < 16 ? top : left) + 16 * warp + lane % 16;
    diagonal = index < n ? __ldg(input + u64(index) * (n + 1)) : 1.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = top + 16 * warp + fragment_row(half), column = left + fragment_column();
      const u64 offset = u64(row) * n + column;
      const int lower = row < n ? row + 1 - column : 0;
      output[half] = factor + offset;
      room[half] = row < n ? n - column : 0;
#pragma unroll
      for (int q = 0; q < WARPS; ++q) blocks[q].set_row(half, load_piece(source + offset + 16 * q, lower - 16 * q));
    }
    if (top == left) {
#pragma unroll
      for (int q = 1; q < WARPS; ++q)
        if (q > warp) store(q, Block{}, false);
    }

    const float scale = scale_for(diagonal);
    diagonal = diagonal * scale * scale;
    if (lane >= 16) column_scales[16 * warp + lane - 16] = resumed ? 1.0f : scale;
    barrier_sync(1, 32 * WARPS);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_scale = __shfl_sync(ALL_LANES, scale, fragment_row(half));
      unscale[half] = reciprocal_of_power(row_scale);
#pragma unroll
      for (int q = 0; q < WARPS; ++q) {
        float across[4];
        load_four(across, column_scales + 16 * q + fragment_column());
#pragma unroll
        for (int c = 0; c < 4; ++c) blocks[q].at(half, c) = blocks[q].at(half, c) * (resumed ? 1.0f : row_scale) * across[c];
      }
    }
  }

  // Writes block q of the factor.
  DEVICE void store(int q, const Block& block, bool scaled = true) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 four = block.row(half);
      const float by = scaled ? unscale[half] : 1.0f;
      store_piece(output[half] + 16 * q, room[half] - 16 * q, make_float4(four.x * by, four.y * by, four.z * by, four.w * by));
    }
  }
};
""",
}


# ======================================================================================================================
# fastchol.runtime.compiler
#
# NVRTC, behind an on-disk cache. Needs no GPU.
# ======================================================================================================================

class BuildError(RuntimeError):
    """A kernel could not be compiled. The message names the cause."""


def cache_directory() -> Path:
    """`FASTCHOL_CACHE_DIR`, or `fastchol` in the user's cache folder."""
    if chosen := os.environ.get("FASTCHOL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastchol"


def cached_build(recipe: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept on disk under the hash of `repr(recipe)`.

    An entry is its payload's SHA-256, then the payload. It is renamed into place, so readers never see half of one. A
    damaged entry is rebuilt, and a folder that cannot be written only costs the time to build again.
    """
    path = cache_directory() / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    payload = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
    return payload


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"the CUDA engine needs cuda-bindings and NVRTC (nvidia-cuda-nvrtc): {error}") from error
    return nvrtc, (major, minor)


@dataclass(frozen=True)
class CudaKernel:
    """One specialisation of a CUDA source file."""

    entry: str
    file: str
    defines: tuple[tuple[str, int], ...]
    sources: Mapping[str, str] = field(compare=False, repr=False)  # the file and all that it includes

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there."""
        recipe = (_load_nvrtc()[1], self, architecture, sorted(self.sources.items()))
        return cached_build(recipe, lambda: self.compile_with_log(architecture)[0])

    def compile_with_log(self, architecture: str, *extra_options: str) -> tuple[bytes, str]:
        """The cubin and the compiler's messages, without the cache."""
        nvrtc, _ = _load_nvrtc()
        names = [name.encode() for name in self.sources]
        texts = [text.encode() for text in self.sources.values()]
        defines = (f"-D{name}={value}" for name, value in self.defines)
        options = [o.encode() for o in (f"--gpu-architecture={architecture}", "--std=c++17", *defines, *extra_options)]
        source = self.sources[self.file].encode()
        status, program = nvrtc.nvrtcCreateProgram(source, self.entry.encode(), len(names), texts, names)
        if status:
            raise BuildError(f"NVRTC refused {self.file}: {status.name}")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, raw_log)
            log = raw_log.decode(errors="replace").rstrip("\0")
            if status:
                raise BuildError(f"{self.file} {dict(self.defines)} for {architecture}: {status.name}\n{log}")
            cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return cubin, log
        finally:
            nvrtc.nvrtcDestroyProgram(program)


# ======================================================================================================================
# fastchol.engines.cuda.plans
#
# Plans for the three families of CUDA kernels. Sizes here mirror the kernels' structs, which assert that they fit.
# ======================================================================================================================

TILE = 128
STAMP_WORDS = 14
_STRIP_SCRATCH_BYTES = 4096  # a PivotBlock and a panel block
_SLAB_BYTES = 4096
_DIAGONAL_STEPS_BYTES = 44 * 1024
_MAILBOX_AND_BARRIER_BYTES = 1536
_MATRICES = (Address(Buffer.INPUT), Address(Buffer.OUTPUT))


def _cuda_kernel(name: str, problem: Problem, **defines: int) -> CudaKernel:
    defines["ALIGNED"] = problem.aligned and problem.n % 4 == 0
    return CudaKernel(f"cholesky_{name}", f"{name}.cu", tuple((k, int(v)) for k, v in defines.items()), CUDA_SOURCES)


def registers_plan(problem: Problem, lanes: int = 32, warps: int = 4) -> Plan:
    """For n <= 32: up to `lanes` lanes a matrix."""
    batch, n = problem.batch, problem.n
    size = 8 if n <= 8 else 16 if n <= 16 else 32
    lanes = min(lanes, size)
    matrices = warps * 32 // lanes
    shared = 4 * matrices * (size * (size + 4) + lanes)
    kernel = _cuda_kernel("registers", problem, SIZE=size, GROUP=lanes, WARPS=warps, SHARED_BYTES=shared)
    return Plan("registers", (Launch(kernel, -(-batch // matrices), 32 * warps, shared, (*_MATRICES, batch, n)),))


def block_plan(problem: Problem, resident: int = 0) -> Plan:
    """For n <= 128: one block a matrix, one warp for every 16 rows."""
    strips = -(-problem.n // 16)
    shared = strips * (_STRIP_SCRATCH_BYTES + 64)
    resident = resident or {1: 16, 2: 10, 3: 6, 4: 5, 5: 3, 6: 2, 7: 2, 8: 2}[strips]
    kernel = _cuda_kernel("block", problem, STRIPS=strips, RESIDENT=resident, SHARED_BYTES=shared)
    return Plan("block", (Launch(kernel, problem.batch, 32 * strips, shared, (*_MATRICES, problem.n)),))


@dataclass(frozen=True)
class Dataflow:
    """The dataflow family for one problem: any n, but meant for n > 128."""

    problem: Problem
    card: Card
    fast: bool = False  # one guarded fp16 product, then a launch that redoes the flagged matrices
    group: int = 1 << 30  # matrices whose tiles take turns
    band: int = 1  # columns of tiles that go row by row together
    stages: int = 8
    stamps: bool = False  # append a timeline to the workspace

    @property
    def tiles(self) -> int:
        """Tiles along a side."""
        return -(-self.problem.n // TILE)

    def side_bytes(self, fast: bool) -> int:
        """The side copy, at the start of the workspace after the redo list."""
        below = self.tiles * (self.tiles - 1) // 2 * 8 * _SLAB_BYTES * (1 if fast else 2)
        return self.problem.batch * (below + (self.tiles - 1) * _DIAGONAL_STEPS_BYTES)

    @property
    def side_at(self) -> int:
        """Where the side copy starts in the workspace."""
        return -(-self.problem.batch // 256) * 1024

    @property
    def workspace_bytes(self) -> int:
        """Sized for full precision, which a fast plan may need for every matrix. A timeline comes after it."""
        return self.side_at + self.side_bytes(fast=False)

    @property
    def control_words(self) -> int:
        """A header, a redo mark for each matrix and a counter for each row of tiles."""
        return 32 + self.problem.batch * (self.tiles + 1)

    def tickets(self, first: int, end: int) -> int:
        """The number of tiles in columns `first` to `end`."""
        return self.problem.batch * (end - first) * (2 * self.tiles - first - end + 1) // 2

    def launch(self, panel: tuple[int, int] | None = None, operands_at: int = 0, redo: bool = False) -> Launch:
        """Factors everything, or the columns of tiles in `panel`, whose operands then also go to `operands_at`."""
        problem, card = self.problem, self.card
        first, end = panel or (0, self.tiles)
        fast = self.fast and not redo
        fixed_bytes = 8 * _STRIP_SCRATCH_BYTES + _MAILBOX_AND_BARRIER_BYTES
        stages = min(self.stages, (card.shared_bytes - fixed_bytes) // (4 * _SLAB_BYTES))
        shared = stages * 4 * _SLAB_BYTES + fixed_bytes
        kernel = _cuda_kernel(
            "dataflow",
            problem,
            FAST=fast,
            REDO=redo,
            PANELS=panel is not None,
            WARPGROUPS=card.capability == (9, 0) and not problem.portable,
            STAGES=stages,
            DEPTH=2 if fast else 1,
            STAMPS=self.stamps and not redo,
            SHARED_BYTES=shared,
        )
        side, redo_list, operands, stamps = (
            Address(Buffer.WORKSPACE, offset) for offset in (self.side_at, 0, operands_at, self.workspace_bytes)
        )
        places = (*_MATRICES, side, redo_list, Address(Buffer.CONTROL), operands, stamps)
        numbers = (problem.batch, problem.n, min(problem.batch, self.group), self.band, first, end)
        return Launch(kernel, min(self.tickets(first, end), card.multiprocessors), 320, shared, (*places, *numbers))

    def redo_launches(self) -> tuple[Launch, ...]:
        """What must end a plan that used `launch`: in fast precision, the redo of flagged matrices."""
        return (self.launch(redo=True),) if self.fast else ()

    def plan(self) -> Plan:
        """The whole factorization in one launch."""
        return Plan(
            "dataflow/fast" if self.fast else "dataflow/full",
            (self.launch(), *self.redo_launches()),
            self.workspace_bytes + (8 * STAMP_WORDS * self.tickets(0, self.tiles) if self.stamps else 0),
            self.control_words,
        )


# ======================================================================================================================
# fastchol.engines.cuda.engine
#
# The inline CUDA engine: which kernel family serves a problem, and with which settings.
# ======================================================================================================================

# Rounding errors of single fp16 products can line up to 2^-10, which the leaderboard's tolerance covers from n = 410.
FAST_FROM = 512


def dataflow_options(problem: Problem, card: Card) -> dict[str, int | str]:
    """The dataflow kernel's default settings."""
    batch, n = problem.batch, problem.n
    tiles = -(-n // TILE)
    # Below this much work for each step of the pivot chain, full precision is as quick as a second launch.
    fast = problem.precision == "fast" and n >= FAST_FROM and (batch * tiles * tiles > 400 or tiles >= 12)
    # Enough matrices at once to keep every block busy, and few enough for their side copies to stay in L2.
    groups = max(1, round(batch * tiles / (2 * card.multiprocessors)))
    band = 2 if tiles >= 64 else 1
    return {"family": "dataflow", "fast": int(fast), "group": -(-batch // groups), "band": band}


def dataflow_from(problem: Problem, card: Card, options: Options) -> Dataflow:
    """Options may come from a table: they choose fast precision only where the problem allows it."""
    fast = bool(options.get("fast")) and problem.precision == "fast" and problem.n >= FAST_FROM
    return Dataflow(problem, card, fast, int(options.get("group", problem.batch)), int(options.get("band", 1)))


class CudaEngine:
    """float32, any batch and n, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        if problem.dtype != "float32" or card.capability < (8, 0):
            return []
        if problem.n <= 32:
            return [{"family": "registers", "lanes": lanes} for lanes in (32, 16)]
        if problem.n <= TILE:
            return [{"family": "block"}]
        default = dataflow_options(problem, card)
        changes: list[Options] = [{}, {"band": 2 * int(default["band"])}]
        if problem.precision == "fast" and problem.n >= FAST_FROM:
            changes.append({"fast": 1 - int(default["fast"])})
        if problem.batch > 16:
            changes.append({"group": -(-int(default["group"]) // 2)})
        return [{**default, **change} for change in changes]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for one of the candidates."""
        family = options.get("family")
        if family == "registers" and problem.n <= 32:
            return registers_plan(problem, int(options.get("lanes", 32)))
        if family == "block" and problem.n <= TILE:
            return block_plan(problem)
        if family == "dataflow":
            return dataflow_from(problem, card, options).plan()
        raise ValueError(f"the CUDA engine has no kernel family {family!r} for n = {problem.n}")


# ======================================================================================================================
# fastchol.dispatch
#
# From a problem and a card to a plan. Pure: it needs no GPU and compiles nothing.
# ======================================================================================================================

LARGEST_N = 1 << 18
LARGEST_BATCH = (1 << 31) - 1

ENGINES: dict[str, Engine] = {"cuda": CudaEngine()}


def choose_plan(problem: Problem, card: Card) -> Plan:
    """The default plan for a problem with at least one entry."""
    if problem.n > LARGEST_N or problem.batch > LARGEST_BATCH:
        raise ValueError(
            f"expected n <= {LARGEST_N} and batch <= {LARGEST_BATCH}, got n = {problem.n} and batch = {problem.batch}"
        )
    for engine in ENGINES.values():
        if candidates := engine.candidates(problem, card):
            return engine.plan(problem, card, candidates[0])
    raise RuntimeError(f"no engine factors {problem.dtype} matrices of n = {problem.n} on {card.architecture}")


# ======================================================================================================================
# fastchol.runtime.launch
#
# A plan's step, made ready for the driver.
# ======================================================================================================================

Buffers = tuple[int, int, int, int]  # device addresses, in the order of `Buffer`


def driver_result(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status, if any. Raises on a bad status."""
    if result[0]:
        raise RuntimeError(f"CUDA driver error: {result[0].name}")
    return result[1] if len(result) > 1 else None


class BoundStep:
    """A step with its argument words laid out. `function` is a launch's loaded kernel."""

    def __init__(self, step: Launch | HostCall, function: Any = None) -> None:
        count = len(step.arguments)
        self.step = step
        self.words = (ctypes.c_uint64 * count)(*(0 if isinstance(a, Address) else a for a in step.arguments))
        self._places = [(i, a.buffer.value, a.offset) for i, a in enumerate(step.arguments) if isinstance(a, Address)]
        # A kernel that takes the words as one struct reads only the first of these pointers.
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self.words) + 8 * i for i in range(count)))
        self.parameters = ctypes.addressof(self._pointers)
        self.shape: tuple[Any, ...] = ()
        if isinstance(step, Launch):
            self.shape = (function, step.blocks, 1, 1, step.threads, 1, 1, step.shared_bytes)

    def point_at(self, buffers: Buffers) -> None:
        """Fills in the arguments that are addresses."""
        words = self.words
        for index, buffer, offset in self._places:
            words[index] = buffers[buffer] + offset


# ======================================================================================================================
# fastchol.runtime.graphs
#
# CUDA graphs for plans of several launches, cached by the addresses that they hold.
# ======================================================================================================================

GRAPH_LIMIT = 256


class GraphCache:
    """The most recently used graphs of one GPU. It holds addresses, never tensors."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._graphs: OrderedDict[tuple[Sequence[BoundStep], Buffers], Any] = OrderedDict()

    def __len__(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    def find(self, steps: tuple[BoundStep, ...], buffers: Buffers) -> Any:
        """The graph of `steps` on `buffers`, or None the first time: addresses that never return cost no graph."""
        key = (steps, buffers)
        if key not in self._graphs:
            self._graphs[key] = None
            self._trim(GRAPH_LIMIT)
            return None
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            self._graphs[key] = self._build(steps, buffers)
        return self._graphs[key]

    def clear(self) -> None:
        """Destroys every graph. The driver lets one that is running finish."""
        self._trim(0)

    def _trim(self, limit: int) -> None:
        while len(self._graphs) > limit:
            _, graph = self._graphs.popitem(last=False)
            if graph is not None:
                driver_result(self._driver.cuGraphExecDestroy(graph))

    def _build(self, steps: Sequence[BoundStep], buffers: Buffers) -> Any:
        """A linear chain, built node by node, since work on CUDA's default handle cannot be captured."""
        driver = self._driver
        graph = driver_result(driver.cuGraphCreate(0))
        try:
            previous = None
            for bound in steps:
                bound.point_at(buffers)
                node = driver.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.gridDimX, node.gridDimY, node.gridDimZ = bound.shape[:4]
                node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = bound.shape[4:]
                node.kernelParams = bound.parameters
                added = driver_result(driver.cuGraphAddKernelNode(graph, None, 0, node))
                if previous is not None:
                    edge = driver.CUgraphEdgeData()
                    if isinstance(bound.step, Launch) and bound.step.early:
                        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
                        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                    driver_result(driver.cuGraphAddDependencies(graph, [previous], [added], [edge], 1))
                previous = added
            return driver_result(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver_result(driver.cuGraphDestroy(graph))


# ======================================================================================================================
# fastchol.runtime.device
#
# One GPU, as the CUDA driver sees it: its limits, its context and the kernels loaded into it.
# ======================================================================================================================

class Device:
    """Use `open_device`, which keeps one of these for each GPU."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(f"the CUDA engine needs the cuda-bindings package: {error}") from error
        self.driver: Any = driver
        self.place = torch.device("cuda", index)
        # Held while argument words are filled and launched, since the driver call releases the interpreter's lock.
        self.lock = threading.RLock()
        driver_result(driver.cuInit(0))
        handle = driver_result(driver.cuDeviceGet(index))
        self.context = driver_result(driver.cuDevicePrimaryCtxRetain(handle))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(driver_result(driver.cuDeviceGetAttribute(which, handle)))

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._functions: dict[Kernel, Any] = {}
        self._controls: dict[int, torch.Tensor] = {}
        self.graphs = GraphCache(driver)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context the thread's for a while."""
        driver_result(self.driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver_result(self.driver.cuCtxPopCurrent())

    def function(self, kernel: Kernel, shared_bytes: int) -> Any:
        """The loaded kernel, compiled on first use."""
        with self.lock, self.current():
            if kernel not in self._functions:
                driver = self.driver
                module = driver_result(driver.cuModuleLoadData(kernel.build(self.card.architecture)))
                function = driver_result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver_result(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[kernel] = function
            return self._functions[kernel]

    def control(self, handle: int, words: int) -> torch.Tensor:
        """Zeroed words for the calls that run in order on `handle`. Calls that may overlap never share them."""
        held = self._controls.get(handle)
        if held is None or held.numel() < words:
            held = self._controls[handle] = torch.zeros(max(words, 1 << 14), dtype=torch.int32, device=self.place)
        return held

    def release(self) -> None:
        """Drops the graphs and the device memory kept between calls."""
        with self.lock, self.current():
            self.graphs.clear()
            self._controls.clear()


@functools.cache
def open_device(index: int) -> Device:
    """The GPU that torch calls `cuda:index`."""
    return Device(index)


# ======================================================================================================================
# fastchol.runtime.executor
#
# Runs a plan. All that can be prepared is, so that a call is an allocation or two and one driver call.
# ======================================================================================================================

class Executor:
    """A plan bound to one GPU.

    `handle` is where the work is queued, 0 being CUDA's default. `captured` says that the caller is recording it into
    a graph of their own, which may then run at any time.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self._steps = tuple(
            BoundStep(step, device.function(step.kernel, step.shared_bytes) if isinstance(step, Launch) else None)
            for step in plan.launches
        )
        self._graphed = len(plan.launches) > 1 and all(isinstance(step, Launch) for step in plan.launches)
        self._context = int(device.context)

    def __call__(self, data: torch.Tensor, handle: int = 0, captured: bool = False) -> torch.Tensor:
        """The plan's result for contiguous `data`, in a new tensor."""
        output = torch.empty_like(data)
        size = self.plan.workspace_bytes
        self.run(data, output, data.new_empty(size, dtype=torch.uint8) if size else None, handle, captured)
        return output

    def run(
        self,
        data: torch.Tensor,
        output: torch.Tensor,
        workspace: torch.Tensor | None,
        handle: int = 0,
        captured: bool = False,
    ) -> None:
        """Launches the plan on memory that the caller provides."""
        device, words = self.device, self.plan.control_words
        driver = device.driver
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with device.current():
                self.run(data, output, workspace, handle, captured)
            return
        with device.lock:
            control = None
            if words:
                control = data.new_zeros(words, dtype=torch.int32) if captured else device.control(handle, words)
            buffers = (
                data.data_ptr(),
                output.data_ptr(),
                0 if workspace is None else workspace.data_ptr(),
                0 if control is None else control.data_ptr(),
            )
            if self._graphed and not captured and (graph := device.graphs.find(self._steps, buffers)) is not None:
                driver_result(driver.cuGraphLaunch(graph, handle))
                return
            try:
                for bound in self._steps:
                    bound.point_at(buffers)
                    if isinstance(bound.step, HostCall):
                        bound.step.run(handle, *bound.words)
                    else:
                        driver_result(driver.cuLaunchKernel(*bound.shape, handle, bound.parameters, 0))
            except BaseException:
                device.release()  # a plan cut short leaves its control words dirty
                raise


# ======================================================================================================================
# fastchol.core
#
# Factors a batch of CUDA matrices: the per-call path that the leaderboard entry and the public API share.
# ======================================================================================================================

PRECISIONS = ("fast", "full")


def describe_problem(batch: int, n: int, dtype: torch.dtype, precision: str, aligned: bool) -> Problem:
    """`FASTCHOL_PORTABLE=1` keeps a Hopper card to the routes that other cards take."""
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")
    portable = os.environ.get("FASTCHOL_PORTABLE") == "1"
    return Problem(batch, n, str(dtype).removeprefix("torch."), precision, aligned, portable)


@functools.lru_cache(maxsize=512)
def executor_for(batch: int, n: int, dtype: torch.dtype, precision: str, aligned: bool, index: int) -> Executor:
    """The compiled and loaded plan for such inputs on `cuda:index`."""
    device = open_device(index)
    return Executor(device, choose_plan(describe_problem(batch, n, dtype, precision, aligned), device.card))


def factorize(data: torch.Tensor, precision: str, handle: int = 0, captured: bool = False) -> torch.Tensor:
    """The lower factors of a CUDA tensor `(batch, n, n)` in a new contiguous one. See `Executor` for the last two."""
    batch, n, _ = data.shape
    if not (batch and n):
        return data.new_empty(data.shape)
    data = data.contiguous()
    executor = executor_for(batch, n, data.dtype, precision, data.data_ptr() % 16 == 0, data.get_device())
    return executor(data, handle, captured)


# ======================================================================================================================
# fastchol.leaderboard
#
# The entry for GPU MODE's `cholesky` leaderboard.
# ======================================================================================================================

ENTRY_PRECISION = os.environ.get("FASTCHOL_PRECISION", "fast")


def custom_kernel(data: torch.Tensor) -> torch.Tensor:
    """The lower Cholesky factors of float32 matrices `(batch, n, n)`, in a new tensor.

    Only the lower triangles are read. A matrix that is not positive definite gets a factor that is not finite. The work
    is queued on CUDA's default handle; a CPU tensor goes to torch.
    """
    if not isinstance(data, torch.Tensor) or data.dtype != torch.float32:
        raise TypeError(f"expected a float32 tensor, got {getattr(data, 'dtype', type(data).__name__)}")
    shape = data.shape
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"expected square matrices of shape (batch, n, n), got {tuple(shape)}")
    if data.is_cuda:
        return factorize(data, ENTRY_PRECISION)
    factor, failed = torch.linalg.cholesky_ex(data)
    return torch.where(failed[:, None, None] != 0, torch.nan, factor)


def route_name(batch: int, n: int) -> str:
    """What `custom_kernel` runs for such a batch on the current GPU."""
    if not torch.cuda.is_available():
        return "torch (CPU)"
    problem = describe_problem(batch, n, torch.float32, ENTRY_PRECISION, aligned=True)
    return choose_plan(problem, open_device(torch.cuda.current_device()).card).name

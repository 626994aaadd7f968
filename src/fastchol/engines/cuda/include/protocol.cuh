// What the blocks of a dataflow launch share: tickets, progress counters and the list of matrices to redo.
//
// Tickets name tiles in dependency order, so the oldest unfinished tile can always run, however few blocks are
// resident. Each row of tiles has one counter: how many of its steps are in the side copy. All control words are zero
// between calls; the last block to leave clears them.
#pragma once
#include "pivots.cuh"

#ifndef POLL_LIMIT
#define POLL_LIMIT (1 << 24)  // several seconds; an honest wait is under a millisecond
#endif

constexpr int WORDS_PER_ROW = EXPRESS ? 4 : 1;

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
  char* operands;  // panels only: rows of the factor as scaled fp16, PARTS square planes a matrix
  u64* stamps;     // debug builds only
  u64 batch, n;
  u64 group;       // how many matrices take turns in the ticket order
  u64 band;        // how many columns of tiles go down the matrix together
  u64 first, end;  // the launch's columns of tiles
  u64 tickets;     // for one matrix

  DEVICE bool resumed() const { return PANELS && first > 0; }
  DEVICE int tiles() const { return (u32(n) + 127) / 128; }
  DEVICE u32* progress(int member, int row) const {
    return control->words + batch + (u64(member) * tiles() + row) * WORDS_PER_ROW;
  }

  // Set once the express reader may poll what the diagonal tile of this row, or the tile left of it, will write.
  DEVICE u32* armed(int member, int row, bool diagonal) const { return progress(member, row) + 1 + diagonal; }
};

struct Task {
  int matrix;  // in the batch; negative when the tickets have run out
  int member;  // among the matrices of this launch
  int row, column;
  int height;  // tiles, one below the other
  u32 ticket;

  DEVICE bool diagonal() const { return row == column; }
  DEVICE bool tall() const { return TALL && height > 1; }
  DEVICE int last_row() const { return row + tall(); }
};

// Whether any later tile reads this one.
DEVICE bool has_readers(const Arguments& args, const Task& task) { return task.column + 1 < args.tiles(); }

// A task on the pivot chain may hand its result on, and get its last operand, by express.
DEVICE bool on_chain(const Task& task) { return EXPRESS && task.row <= task.column + 1; }
DEVICE bool writes_express(const Arguments& args, const Task& task) {
  return on_chain(task) && has_readers(args, task);
}
DEVICE bool reads_express(const Arguments& args, const Task& task) { return on_chain(task) && task.row > args.first; }

// The steps of the updates that reach a task through the ring are those from the launch's first up to this one.
DEVICE int ring_steps_end(const Arguments& args, const Task& task) {
  return 8 * (task.column - (task.diagonal() && reads_express(args, task)));
}

// A warp's view of the progress counters that its task reads behind.
struct Watch {
  const u32* counter;
  u32 seen;
  bool expired = false;

  // Each lane may name its own.
  DEVICE void follow(const u32* own) { counter = own, seen = 0; }

  // Whether all counters reached `steps`. After one wait has run out, the block never waits again.
  DEVICE bool await(u32 steps) {
    dawdle();
    if (seen >= steps) return true;
    u32 polls = 0;
#pragma unroll 1
    do {
      seen = __reduce_min_sync(ALL_LANES, load_acquire(counter));
      if (++polls == POLL_LIMIT) expired = true;
    } while (seen < steps && !expired);
    __syncwarp();
    fence_async_global();
    return seen >= steps;
  }
};

// One thread lists a matrix for the launch in full precision that follows.
DEVICE void request_redo(const Arguments& args, int matrix) {
  if (atomicExch(args.control->words + matrix, 1u) == 0)
    args.redo_list[atomicAdd(&args.control->redo_count, 1u)] = matrix;
}

// One warp of each block calls this once the block has stopped using tickets and counters.
DEVICE void depart(const Arguments& args, u32 members) {
  u32 before = 0;
  __threadfence();
  if (lane_index() == 0) before = atomicAdd(&args.control->departed, 1u);
  if (__shfl_sync(ALL_LANES, before, 0) + 1 < gridDim.x) return;
  __threadfence();
  for (u32 i = lane_index(); i < members * args.tiles() * WORDS_PER_ROW; i += 32) args.progress(0, 0)[i] = 0;
  args.control->tickets = args.control->departed = 0;
  if constexpr (REDO) {
    for (u32 i = lane_index(); i < members; i += 32) args.control->words[args.redo_list[i]] = 0;
    args.control->redo_count = 0;
  }
}

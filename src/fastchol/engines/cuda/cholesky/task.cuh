// The arguments of a dataflow launch, and one task of it.
#pragma once
#include "cholesky/protocol.cuh"
#include "cholesky/variant.cuh"

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  const Real* diagonals;  // in place only: a copy of the input's, which tasks still need when it has been overwritten
  char* operands;         // see operands.cuh
  u32* redo_list;
  char* notes;  // for each row of tiles: fast precision's ledger (guard.cuh), or full precision's LowSquares
  Control* control;
  char* planes;         // panels only: the factor's rows as scaled fp16, in one square plane for each part
  const char* updated;  // eight bits only: what the update has made of the panel, from its first row on (see loose.py)
  const Real* shifts;   // shifted builds only: one for each matrix
  u64* stamps;          // debug builds only
  u64 batch, n;
  u64 group;       // how many matrices take turns in the ticket order
  u64 band;        // how many columns of tiles go down the matrix together
  u64 calm;        // from this column of tiles on the chain sets the pace, and every single tile hurries
  u64 paired;      // only bands that start before this column have tall tasks
  u64 discarded;   // how many matrices, from the first on, take their operands out of L2 when they finish
  u64 first, end;  // the launch's columns of tiles
  u64 tickets;     // for one matrix

  // Whether an update has left these columns scaled: in the output, or with eight bits in `updated`.
  DEVICE bool resumed() const { return Variant::panels && first > 0; }
  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
  DEVICE RowState& state(int member, int row) const { return control->rows(batch)[u64(member) * tiles() + row]; }
};

struct Task {
  int matrix;  // in the batch; negative when the tickets have run out
  int member;  // among the matrices of this launch
  int row, column;
  int height;  // tiles, one below the other
  u32 ticket;

  DEVICE bool exists() const { return matrix >= 0; }
  DEVICE bool diagonal() const { return row == column; }
  DEVICE bool tall() const { return Variant::tall && height > 1; }
  DEVICE int last_row() const { return row + tall(); }
};

// Whether any later tile reads this one.
DEVICE bool has_readers(const Arguments& args, const Task& task) { return task.column + 1 < args.tiles(); }

// A task on the pivot chain may hand its result on, and get its last operand, by express.
DEVICE bool on_chain(const Task& task) { return Variant::express && task.row <= task.column + 1; }
DEVICE bool writes_express(const Arguments& args, const Task& task) {
  return on_chain(task) && has_readers(args, task);
}

// In fast precision with express, single tiles near the diagonal are solved twice: first in a hurry, for their readers.
DEVICE bool hurries(const Arguments& args, const Task& task) {
  const int below = task.row - task.column;
  return Variant::fast && Variant::express && !task.tall() && below > 0 &&
         (below <= 2 || task.column >= int(args.calm));
}
DEVICE bool reads_express(const Arguments& args, const Task& task) {
  return (on_chain(task) || hurries(args, task)) && task.row > args.first;
}

// The steps of the updates that reach a task through the ring are those from the launch's first up to this one.
DEVICE int ring_steps_end(const Arguments& args, const Task& task) {
  return TILE_STEPS * (task.column - (task.diagonal() && reads_express(args, task)));
}

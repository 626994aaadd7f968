// What the blocks of a dataflow launch share in their control words, and the list of matrices to redo.
#pragma once
#include "flow/progress.cuh"

// One for each row of tiles.
struct alignas(16) RowState {
  u32 steps;     // how many of its steps are among the operands
  u32 armed[2];  // set once an express reader may poll what the tile left of the diagonal, or on it, will write
};

struct Control {
  u32 tickets, departed, redo_count, padding[29];
  u32 redo_marks[1];  // one for each matrix; the RowStates follow

  DEVICE RowState* rows(u64 batch) { return reinterpret_cast<RowState*>(redo_marks + (batch + 3) / 4 * 4); }
};

// One thread lists a matrix for the redo launch that follows.
DEVICE void request_redo(Control* control, u32* redo_list, int matrix) {
  if (atomicExch(control->redo_marks + matrix, 1u) == 0) redo_list[atomicAdd(&control->redo_count, 1u)] = matrix;
}

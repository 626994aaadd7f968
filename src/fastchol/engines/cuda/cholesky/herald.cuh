// The herald warp turns the workers' reports into progress that other blocks can see. Then it writes the zeros that
// mirror the task above the diagonal.
#pragma once
#include "cholesky/schedule.cuh"
#include "cholesky/timeline.cuh"

// Of a diagonal tile, the mirror image is the fragments above the diagonal.
DEVICE void zero_mirror(const Turn& turn, int tile_row) {
  constexpr int WIDTH = Variant::aligned ? PIECE<Real> : 1;
  const int n = turn.args.n, top = TILE * turn.task.column, left = TILE * tile_row;
  Real* to = turn.args.output + turn.offset(top, 0);
#pragma unroll 4
  for (int row = top; row < top + TILE; ++row, to += n)
    each<TILE / 32 / WIDTH>([&](int k) {
      const int column = left + WIDTH * (32 * k + lane_index());
      const bool inside = column > (row | 15) && column < n;
      if constexpr (Variant::aligned)
        store_once_if(inside, to + column, Piece<Real>{});
      else
        store_if(inside, to + column, Real(0));
    });
}

DEVICE void run_herald(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  for (; turn.receive(); turn.vacate()) {
    if (writes_express(args, task)) {
      turn.wait(turn.mailbox().reports[LOADS_ISSUED]);
      if (lane_index() == 0) raise_release(turn.state(task.row).armed + task.diagonal(), 1);
    }
    if (lane_index() <= task.tall() && has_readers(args, task))
      turn.relay_steps([&](int done) {
        raise_release(&turn.state(task.row + lane_index()).steps, TILE_STEPS * task.column + done);
      });
    stamp(turn, PUBLISHED);
    warp_arrive(turn.mailbox().published);
#pragma unroll 1
    for (int row = task.row; row <= task.last_row(); ++row) zero_mirror(turn, row);
  }
  depart(args, members);
}

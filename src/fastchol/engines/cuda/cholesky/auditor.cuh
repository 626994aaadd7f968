// The auditor warp enters each task's residual in the guard's ledger. See guard.cuh.

constexpr int SAMPLED_ENTRIES = 1024;
constexpr float LEAST_NORM = 0x1p-115f;  // below this, underflow in float32 takes a real share of the tolerance

// The row of A to measure: the last, since the lower triangle has all of it side by side, unless one of the task's
// columns has a far larger diagonal entry.
DEVICE int row_to_sample(const Turn& turn) {
  const int last = int(turn.args.n) - 1;
  const float last_scale = Numerics::scale_for(turn.given(last, last));
  u32 least = ~0u;  // a power of two leaves its low bits free for the column
  each<4>([&](int i) {
    const int at = 32 * i + lane_index(), column = min(TILE * turn.task.column + at, last);
    const float scale =
        resumed(turn.args) ? Numerics::scale_for(turn.given(column, column)) : turn.briefing().column_scales[at];
    least = min(least, __float_as_uint(scale) | at);
  });
  least = __reduce_min_sync(ALL_LANES, least);
  return 3 * __uint_as_float(least) < last_scale ? TILE * turn.task.column + least % TILE : last;
}

// Any sum of magnitudes in one row of A is a lower bound on its 1-norm.
DEVICE float sampled_norm(const Turn& turn) {
  const int n = turn.args.n, row = row_to_sample(turn);
  const int first = max(0, min(row - SAMPLED_ENTRIES / 2, n - SAMPLED_ENTRIES)), end = min(n, first + SAMPLED_ENTRIES);
  float sum = 0;
#pragma unroll 8
  for (int column = first + lane_index(); column < end; column += 32)
    sum += fabs(turn.given(max(row, column), min(row, column)));
  return fminf(sum_over_lanes<1, 16>(sum), 0x1p127f);
}

DEVICE void run_auditor(Turn turn) {
  const Task& task = turn.task;
  for (; turn.receive(); turn.vacate()) {
    const Briefing& briefing = turn.briefing();
    turn.wait(turn.mailbox().briefed);
    // In the tallies' units, the task's largest diagonal entry is at least 2^28, unless it is denormal.
    const float sampled = sampled_norm(turn), scale = briefing.least_scale;
    const float norm = fmaxf(sampled * scale * scale, 0x1p28f), tolerance = 20 * 0x1p-23f * u32(turn.args.n) * norm;
    const float per_unit = WHOLE_TOLERANCE / tolerance;
    const bool underflows = norm < LEAST_NORM * scale * scale;

    turn.wait(turn.briefing().tallied);
    float row = 0, column = 0;
    each<WORKERS>([&](int warp) { row = fmaxf(row, briefing.tallies[warp].x), column += briefing.tallies[warp].y; });
    // Lane 0 charges the task's column of tiles, and the next lanes its rows.
    const int lane = lane_index();
    const float tally = task.diagonal() ? row + column : lane == 0 ? column : row;
    u32 charge = underflows ? WHOLE_TOLERANCE : u32(ceilf(fminf(tally * per_unit, WHOLE_TOLERANCE)));
    if (task.diagonal()) charge -= min(charge, DIAGONAL_ALLOWANCE);
    if (charge > 0 && lane <= (task.diagonal() ? 0 : task.height)) {
      u32* word = ledger_of(turn) + (lane == 0 ? task.column : task.row + lane - 1);
      if (atomicAdd(word, charge) + charge > LEDGER_LIMIT) turn.ask_for_redo();
    }
  }
}

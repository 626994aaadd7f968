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
#pragma unroll 1
  for (int start = first; start < end; start += 256)
    each<8>([&](int i) {
      const int column = start + 32 * i + lane_index(), inside = min(column, end - 1);
      const float entry = turn.given(max(row, inside), min(row, inside));
      sum += column < end ? fabs(entry) : 0;
    });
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
    // The first lanes charge the task's columns of tiles, and the next its rows.
    const int lane = lane_index(), columns = 1 + task.abreast();
    const float tally = task.diagonal() ? row + column : lane < columns ? column : row;
    u32 charge = underflows ? WHOLE_TOLERANCE : u32(ceilf(fminf(tally * per_unit, WHOLE_TOLERANCE)));
    if (task.diagonal()) charge -= min(charge, DIAGONAL_ALLOWANCE);
    if (charge > 0 && lane <= (task.diagonal() ? 0 : task.tiles)) {
      u32* word = ledger_of(turn) + (lane < columns ? task.column + lane : task.row + lane - columns);
      if (atomicAdd(word, charge) + charge > LEDGER_LIMIT) turn.ask_for_redo();
    }
  }
}

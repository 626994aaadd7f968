// Fast precision's guard. It lists a matrix for the redo in full precision unless its residual is proved to be within
// the leaderboard's tolerance, 20 n 2^-23 times the 1-norm of A, and all its pivots are strong.
//
// Updates use the factor exactly as it is returned. So apart from float32 rounding, a fragment's residual is what its
// own solve or factorization leaves, B - X L', and the workers compute that. A column of the symmetric residual runs
// along a row of the lower triangle and then down a column. Each task therefore bounds the sums of magnitudes along its
// rows and down its columns. Its auditor warp divides them by a lower bound on the tolerance, and adds these shares to
// a ledger, which has a word for each row of tiles. The sums are integers, so the verdict does not depend on their
// order.

constexpr float WEAKEST_PIVOT = 0x1p-6f;  // as a share of its diagonal entry

// In the ledger's units. An eighth of the tolerance is left for float32 rounding. A diagonal tile is charged only for
// what exceeds its allowance, so that the last task of a matrix seldom has to wait for the ledger.
constexpr u32 WHOLE_TOLERANCE = 1 << 18, DIAGONAL_ALLOWANCE = WHOLE_TOLERANCE / 16 * 3;
constexpr u32 LEDGER_LIMIT = WHOLE_TOLERANCE / 8 * 7 - DIAGONAL_ALLOWANCE;

DEVICE u32* ledger_of(const Turn& turn) {
  return reinterpret_cast<u32*>(turn.args.notes) + u64(turn.task.member) * turn.args.tiles();
}

// For numbers that are not negative. NaN counts as the largest.
DEVICE float warp_max(float value) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value))); }
DEVICE float warp_min(float value) { return __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(value))); }

// The sum over the lanes whose numbers differ only in the bits from FIRST to LAST.
template <int FIRST, int LAST>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit <= LAST; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// ---- The loader

// Every other task of a matrix comes after its first, so that one can clear the ledger.
DEVICE void open_ledger(const Turn& turn) {
  if (turn.task.exists() && turn.task.row == 0)
    for (int row = lane_index(); row < turn.args.tiles(); row += 32) store_relaxed(ledger_of(turn) + row, 0u);
}

// `down` and `across` are this lane's share of the diagonal, in the task's rows and columns. Tallies are in the units
// of the largest of these once it is scaled, which keeps them from overflowing.
template <class Real>
DEVICE void brief_guard(const Turn& turn, const Real (&down)[4 * TALLEST], const Real (&across)[4 * WIDEST]) {
  Briefing& briefing = turn.briefing();
  float least = Numerics::scale_for(across[0]);
  each<4 * WIDEST>([&](int i) { least = fminf(least, Numerics::scale_for(across[i])); });
  each<4 * TALLEST>([&](int i) { least = fminf(least, Numerics::scale_for(down[i])); });
  least = warp_min(least);
  if (lane_index() == 0) briefing.least_scale = least;
  each<4 * WIDEST>([&](int i) {
    if (i >= 4 && !turn.task.abreast()) return;
    const float scale = Numerics::scale_for(across[i]);
    briefing.column_weights[32 * i + lane_index()] = reciprocal_of_power(scale) * least * least;
    if (i < 4) briefing.weakest_pivot(32 * i + lane_index()) = across[i] * scale * scale * WEAKEST_PIVOT;
  });
}

// ---- The workers

// One worker's bounds on the residual of a task. Without a guard it does nothing.
template <class Numerics>
struct Tally {
  float rows = 0;    // the sum of all this lane's entries
  float column = 0;  // the most that it has in any one column

  // Adds the residuals of step p in each of the task's tiles.
  template <int HEIGHT>
  DEVICE void add(const Turn& turn, int p, const Floats (&residuals)[HEIGHT], const TileStrip (&strips)[HEIGHT]) {
    const float4 weights = piece_at(turn.briefing().column_weights + 16 * p + Floats::column(0));
    each<4>([&](int c) {
      float sum = fabs(residuals[0].at(0, c)) * strips[0].unscale[0];
      each<2 * HEIGHT>([&](int i) {
        if (i > 0) sum = fma(fabs(residuals[i / 2].at(i % 2, c)), strips[i / 2].unscale[i % 2], sum);
      });
      sum *= entry_of(weights, c);
      rows += sum, column = fmaxf(column, sum);
    });
  }

  // Four lanes share a row, and eight a column.
  DEVICE void hand_in(const Turn& turn, int warp) const {
    if constexpr (Numerics::NEEDS_GUARD) {
      const float2 bounds = {warp_max(sum_over_lanes<1, 2>(rows)), warp_max(sum_over_lanes<4, 16>(column))};
      if (lane_index() == 0) turn.briefing().tallies[warp] = bounds;
      warp_arrive(turn.briefing().tallied);
    }
  }
};

// A weak pivot means an ill-conditioned matrix, which rounding to fp16 could make indefinite. Anything that is not
// finite in a row reaches that row's pivot, and fails the comparison too. The fragment has the pivots' ROOTS on its
// diagonal, or is still to be factored, which can only lower that. Returns whether the matrix must be redone.
template <bool ROOTS>
DEVICE bool check_pivots(const Turn& turn, const Floats& fragment, int warp) {
  bool weak = false;
  each<2>([&](int half) {
    const int row = 16 * warp + Floats::row(half);
    const float entry = on_diagonal(fragment, half), pivot = ROOTS ? entry * fabs(entry) : entry;
    const bool counts = lane_index() % 4 == lane_index() / 8 && TILE * turn.task.row + row < int(turn.args.n);
    weak |= counts && !(pivot >= turn.briefing().weakest_pivot(row));
  });
  weak = __any_sync(ALL_LANES, weak);
  if (weak && lane_index() == 0) turn.ask_for_redo();
  return weak;
}

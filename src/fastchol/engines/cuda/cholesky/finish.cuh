// How the workers finish a task once it has all its updates: they factor a diagonal tile, and solve any other against
// the diagonal tile above it. Either way each step is published as soon as it is done.
#pragma once
#include "cholesky/guard.cuh"
#include "cholesky/timeline.cuh"

DEVICE void factor_diagonal(const Turn& turn, Entries (&fragments)[TILE_STEPS], const TileStrip& strip, int warp) {
  const int lane = lane_index(), rows = int(turn.args.n) - TILE * turn.task.row, warps = min(WORKERS, (rows + 15) / 16);
  if (lane < TILE_STEPS && (lane > warp || warp >= warps))
    turn.mailbox().reports[lane].arrive();  // steps without this warp
  if (warp >= warps) return;

  const bool wanted = has_readers(turn.args, turn.task), stashed = Variant::express && wanted;
  const Elimination<Numerics>& pivots = turn.shared.diagonal.eliminations[warp];
  Slot* step = turn.operands(turn.task.row).diagonal_step(0);
  // Warp 0 may get here while the others still read the inbox, so its part of the stash lies at the far end.
  auto* stash = turn.shared.express.stash + triangle(WORKERS) - triangle(warp + 1);
  const auto solved = [&](int p, const Rounded& right) {
    if (wanted) publish(step[slot_of_strip(p, warp)], right);
    turn.report(p);
    step += slots_in_step(p);
  };
  const auto factored = [&] {
    stamp(turn, STEP + warp);
    if (wanted) publish(step[INVERSE], pivots.inverse());
    if (wanted && !Numerics::NEEDS_GUARD) publish(step[PIVOT_FRAGMENT], pivots.negated_lower());
    turn.report(warp);
  };
  const auto keep = [&](int p, const Entries& fragment) {
    if (stashed)
      each<Entries::PIECES>([&](int i) { stash[p][i][lane] = fragment.piece(i); });
    else
      strip.store(p, fragment);
  };
  factor_tile(fragments, turn.shared.diagonal, warp, warps, solved, factored, keep);

  if (stashed) {
    turn.wait(turn.mailbox().published);
#pragma unroll 1
    for (int p = 0; p <= warp; ++p) {
      Entries fragment;
      each<Entries::PIECES>([&](int i) { fragment.set_piece(i, stash[p][i][lane]); });
      strip.store(p, fragment);
    }
  }
  if constexpr (Numerics::NEEDS_GUARD) check_pivots(turn, warp, rows);
}

// Writes a solved fragment in plain rows too, for the product that updates later panels.
DEVICE void export_to_planes(const Turn& turn, int tile_row, int warp, int p, const Rounded& left) {
  const u64 padded = TILE * turn.args.tiles(), pitch = 2 * padded, plane = padded * pitch;
  char* row = turn.args.planes + turn.task.member * Rounded::PARTS * plane +
              (TILE * tile_row + 16 * warp + Entries::row(0)) * pitch +
              2 * (TILE * turn.task.column + 16 * p + Entries::column(0));
  each<Rounded::PARTS>([&](int i) {
    const uint4& part = left.parts[i];
    *reinterpret_cast<uint2*>(row + i * plane) = make_uint2(part.x, part.z);
    *reinterpret_cast<uint2*>(row + i * plane + 2 * pitch) = make_uint2(part.y, part.w);
  });
}

// The diagonal tile's steps as the loader brings them.
struct RingSteps {
  RingCursor& cursor;

  DEVICE const Slot* take(int) { return cursor.take().slots; }
  DEVICE void release() { cursor.release(); }
};

// `steps` is RingSteps or ExpressSteps.
template <int HEIGHT, class Steps>
DEVICE void solve_below(const Turn& turn, Entries (&fragments)[HEIGHT][TILE_STEPS], const TileStrip (&strips)[HEIGHT],
                        int warp, Steps steps) {
  const Task& task = turn.task;
  Step* slabs[HEIGHT];
  each<HEIGHT>([&](int h) { slabs[h] = turn.operands(task.row + h).slabs(TILE_STEPS * task.column); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    Precise b[HEIGHT];
    Rounded left[HEIGHT];
    each<HEIGHT>([&](int h) { b[h] = Numerics::right_hand_side(fragments[h][0]); });
    const Slot* step = steps.take(p);
    const Precise inverse = load<Precise>(step[INVERSE]);
    const auto lower = [&] { return load<Precise>(step[PIVOT_FRAGMENT]); };
    each<HEIGHT>([&](int h) { left[h] = Numerics::rounded(Numerics::solve(fragments[h][0], b[h], inverse, lower)); });
    each<HEIGHT>([&](int h) { slabs[h]++->publish(warp, Numerics::flipped(left[h])); });
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
    each<HEIGHT>([&](int h) {
      if (Variant::panels && task.row + h >= turn.args.end) export_to_planes(turn, task.row + h, warp, p, left[h]);
    });
    each<HEIGHT>(
        [&](int h) { advance<Numerics>(fragments[h], TILE_STEPS - 1 - p, left[h], step + slot_of_strip(0, 1)); });
    steps.release();
    each<HEIGHT>([&](int h) { strips[h].store(p, Numerics::value(left[h])); });
  }
}

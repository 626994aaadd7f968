// How the workers solve a tile below the diagonal in fast precision.
//
// Each tile of a row waits for all eight steps of the one to its left, so with few matrices these solves set the pace
// as much as the pivots do. Such a tile is first solved in a hurry, and then again for the guard and the output.

// Solves a copy of the strip, and only publishes the results.
template <class Numerics>
DEVICE void hurry(const Turn& turn, const Entries (&strip)[TILE_STEPS], int warp) {
  HurriedSteps steps(turn.operands(turn.task.column).diagonal_step(0), turn.shared.express.inbox, warp);
  Entries fragments[TILE_STEPS];
  each<TILE_STEPS>([&](int q) { fragments[q] = strip[q]; });
  Step* slabs = turn.operands(turn.task.row).slabs(TILE_STEPS * turn.task.column);
  each<TILE_STEPS>([&](int p) {
    const Slot* step = steps.take(p);
    const Precise inverse = Numerics::load_near_diagonal(step[INVERSE]);
    Rounded left[1], right[TILE_STEPS];
    each<TILE_STEPS>([&](int q) {
      if (q > p) right[q] = load<Rounded>(step[slot_of_strip(p, q)]);
    });
    Numerics::solve({fragments[p]}, inverse, step[INVERSE], left);
    slabs[p].publish(warp, Numerics::flipped(left[0]));
    each<TILE_STEPS>([&](int q) {
      if (q > p) fragments[q] = Numerics::updated(fragments[q], left[0], right[q]);
    });
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
  });
  turn.wait(turn.mailbox().published);  // or the herald's fence would wait for the output too
}

// The diagonal tile's steps come from the ring. The strips move up as in `advance`.
template <class Numerics, int HEIGHT>
DEVICE void solve_and_tally(const Turn& turn, Entries (&fragments)[HEIGHT][TILE_STEPS],
                            const TileStrip (&strips)[HEIGHT], Tally<Numerics>& tally, int warp, RingCursor& cursor,
                            bool published) {
  constexpr bool ROOMY = HEIGHT == 1;  // there are registers to load early, and to tally late
  const Task& task = turn.task;
  Step* slabs[HEIGHT];
  each<HEIGHT>([&](int h) { slabs[h] = turn.operands(task.row + h).slabs(TILE_STEPS * task.column); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Slot* step = cursor.take().slots;
    const Precise inverse = Numerics::load_near_diagonal(step[INVERSE]);
    Rounded left[HEIGHT], right[TILE_STEPS - 1];
    const auto fetch = [&](int q) { right[q] = load<Rounded>(step[slot_of_strip(0, q + 1)]); };
    const auto update = [&](int q) {
      each<HEIGHT>([&](int h) { fragments[h][q] = Numerics::updated(fragments[h][q + 1], left[h], right[q]); });
    };
    Precise lower;
    if (ROOMY) each<3>(fetch), lower = load<Precise>(step[PIVOT_FRAGMENT]);
    Entries residuals[HEIGHT];
    each<HEIGHT>([&](int h) { residuals[h] = fragments[h][0]; });
    Numerics::solve(residuals, inverse, step[INVERSE], left);
    if (!ROOMY) lower = load<Precise>(step[PIVOT_FRAGMENT]);
    if (Variant::resident)
      slabs[0][p].store(warp, Numerics::flipped(left[0]));
    else if (!published)
      each<HEIGHT>([&](int h) { slabs[h][p].publish(warp, Numerics::flipped(left[h])); });
    each<HEIGHT>([&](int h) { residuals[h] = Numerics::residual(residuals[h], left[h], lower); });
    if (!ROOMY) tally.add(turn, p, residuals, strips), each<3>(fetch);
    each<3>(update);
    if (p < 4) {
      each<4>([&](int q) { fetch(3 + q); });
      each<4>([&](int q) { update(3 + q); });
    }
    if (!published) turn.report(p), stamp(turn, STEP + p, warp == 0);
    cursor.release();
    if (ROOMY) tally.add(turn, p, residuals, strips);
    each<HEIGHT>([&](int h) { keep_solved(turn, task.row + h, strips[h], warp, p, left[h]); });
  }
}

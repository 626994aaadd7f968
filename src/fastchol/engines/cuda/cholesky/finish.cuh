// How the workers finish a task once it has all its updates: they factor a diagonal tile, and solve any other against
// the diagonal tile above it. Either way each step is published as soon as it is done. Fast precision has its own way
// to do each, in fast_diagonal.cuh and fast_solve.cuh.

// What a worker carries through the steps of a task, besides its strips.
struct Accounts {
  Omitted omitted;
  Tally<Numerics> tally;
};

// Lowers the matrix's `info` to the tile's first failed pivot, if that is among its `rows`. Zero stands for none.
DEVICE void note_failure(const Turn& turn, int failure, int rows) {
  const int order = TILE * turn.task.row + failure + 1;
  int* info = turn.args.info + turn.task.matrix;
  if (failure < rows && lane_index() == 0 && atomicCAS(info, 0, order) != 0) atomicMin(info, order);
  __syncwarp();
}

// What a worker can do for a diagonal tile before its updates.
template <class Numerics>
DEVICE void prepare_diagonal(DiagonalScratch<Numerics, WORKERS>& scratch, Entries (&)[TILE_STEPS], int warp) {
  scratch.eliminations[warp].prepare();
}

template <class Numerics, class Scratch>
DEVICE void factor_diagonal(const Turn& turn, Scratch& scratch, Entries (&fragments)[TILE_STEPS],
                            const TileStrip& strip, Accounts& accounts, int warp) {
  const int lane = lane_index(), rows = min(TILE, int(turn.args.n) - TILE * turn.task.row), warps = (rows + 15) / 16;
  // The steps that go on without this warp.
  turn.report_ahead(lane < TILE_STEPS && (lane > warp || warp >= warps));
  if (warp >= warps) return;
  const DiagonalPublisher publisher{turn, strip, warp};
  if constexpr (Variant::fast) {
    IteratedTile<Numerics, Scratch>{turn, scratch, publisher, accounts.tally, warp, warps}.factor(fragments);
  } else {
    factor_tile(fragments, accounts.omitted, scratch, warp, warps, publisher);
    publisher.empty_stash();
    if (Variant::info && warp == warps - 1) note_failure(turn, scratch.first_failure(rows), rows);
  }
}

// The diagonal tile's steps as the loader brings them.
struct RingSteps {
  RingCursor& cursor;

  DEVICE const Slot* take(int) { return cursor.take().slots; }
  DEVICE void release() { cursor.release(); }
};

// In the form of RoomyAdvance, for which doubles have too few registers.
template <class Numerics>
struct PlainAdvance {
  int remaining;
  const Slot* right;

  DEVICE void operator()(Entries (&strip)[TILE_STEPS], const Rounded& left) const {
    advance<Numerics>(&strip, remaining, &left, right);
  }
};

// In full precision. `steps` is RingSteps or ExpressSteps. Stores would slow the chain, so a tile on it STORES_LATE,
// from what it has published.
template <class Numerics, bool STORES_LATE, class Steps>
DEVICE void solve_below(const Turn& turn, Entries (&fragments)[TILE_STEPS], const TileStrip& strip, Omitted& omitted,
                        int warp, Steps steps) {
  const Task& task = turn.task;
  // A diagonal tile that gets this one by express adds up for itself what the update omits.
  const bool saves_omitted = !on_chain(task) || task.row >= turn.args.end;
  Step* slabs = turn.operands(task.row).slabs(TILE_STEPS * task.column);
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    const Precise b = Numerics::right_hand_side(fragments[0]);
    const Slot* step = steps.take(p);
    const auto lower = [&] { return load<Precise>(step[PIVOT_FRAGMENT]); };
    const Entries x = Numerics::solve(fragments[0], b, load<Precise>(step[INVERSE]), lower);
    const Either<sizeof(Real) == 4, RoomyAdvance<Numerics, TILE_STEPS>, PlainAdvance<Numerics>> advance_by{
        TILE_STEPS - 1 - p, step + slot_of_strip(0, 1)};
    const Rounded left = Numerics::rounded(x);
    slabs[p].publish(warp, unmistakable(Numerics::flipped(left)));
    omitted.add(left);
    if (p == TILE_STEPS - 1 && saves_omitted) omitted.save(turn.omitted_of(warp));
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
    advance_by(fragments, left);
    steps.release();
    if (!STORES_LATE) keep_solved(turn, task.row, strip, warp, p, left);
  }
  if constexpr (STORES_LATE) {
    Rounded solved[TILE_STEPS];
    each<TILE_STEPS>([&](int p) { solved[p] = Numerics::flipped(slabs[p].peek(warp)); });
    turn.wait(turn.mailbox().published);
    each<TILE_STEPS>([&](int p) { keep_solved(turn, task.row, strip, warp, p, solved[p]); });
  }
}

// A task of two tiles side by side, in fast precision with wgmma. It reads its row's operands once for both, and the
// row waits for a hand-off only after every second column.
//
// Its products start from zero, while the first tile loads. That tile is then solved, and updates the second straight
// from the workers' registers. The two count as one strip of sixteen steps, with a report for every other step.

// A diagonal tile comes in two stages, which part at this step.
constexpr int PARTING_STEP = 3;

// For the loader: the updates, and then in two stages each, a diagonal tile, the tile below it, and the next diagonal
// one.
template <class Cursor>
DEVICE void load_abreast(const Turn& turn, Cursor& cursor, Watch& watch) {
  using Stage = typename Cursor::Stage;
  constexpr int DEPTH = SlabsAbreast::DEPTH;
  const int column = turn.task.column, lane = lane_index();
  const u32 end = TILE_STEPS * column;
  const OperandRow own = turn.operands(turn.task.row), right[2] = {turn.operands(column), turn.operands(column + 1)};
  watch.follow(&turn.state(lane < 2 ? column + lane : turn.task.row).steps);
  cursor.template fill<DEPTH>(watch, 0, end, [&](u32 step, Stage& stage, PhaseBarrier& filled) {
    SlabsAbreast& slabs = reinterpret_cast<SlabsAbreast&>(stage);
    bulk_copy(slabs.left, own.slabs(step), sizeof(slabs.left), filled);
    each<2 * DEPTH>(
        [&](int i) { bulk_copy(&slabs.right[i / 2][i % 2], right[i % 2].slabs(step) + i / 2, sizeof(Step), filled); });
    return u32(sizeof(slabs));
  });

  constexpr u32 EARLY = slots_before_step(PARTING_STEP) * sizeof(Slot);
  constexpr u32 LATE = slots_before_step(TILE_STEPS) * sizeof(Slot) - EARLY, HALF = TILE_STEPS / 2;
  static_assert(!Variant::abreast || (EARLY <= sizeof(Stage) && LATE <= EARLY));
  const u32 seen_of_second = watch.seen_by(1);
  watch.follow(&turn.state(column).steps, watch.seen_by(0));
  const char* from = reinterpret_cast<const char*>(right[0].diagonal_step(0));
#pragma unroll 1
  for (int i = 0; i < 6; ++i) {
    // The second row's diagonal tile follows its last slab.
    if (i == 2) {
      watch.follow(&turn.state(column + 1).steps, seen_of_second);
      from = reinterpret_cast<const char*>(right[1].slabs(end));
    }
    const bool slabs = i / 2 == 1;
    const u32 bytes = slabs ? HALF * sizeof(Step) : i % 2 ? LATE : EARLY;
    const u32 needed = end + TILE_STEPS * (i / 4) + (i % 2 ? TILE_STEPS : slabs ? HALF : PARTING_STEP);
    cursor.fill(watch, needed - 1, needed, [&](u32, Stage& stage, PhaseBarrier& filled) {
      bulk_copy(&stage, from, bytes, filled);
      return bytes;
    });
    from += bytes;
  }
}

// Solves the eight steps from `first` on. Each is settled while the next is solved.
template <class Numerics, class Cursor>
DEVICE void solve_in_place(const Turn& turn, Entries (&b)[TILE_STEPS], Rounded (&x)[TILE_STEPS][1], int first,
                           const TileStrip& strip, Tally<Numerics>& tally, int warp, Cursor& cursor) {
  Step* slabs = turn.operands(turn.task.row).slabs(TILE_STEPS * turn.task.column + first);
  const Slot* step = nullptr;
  const auto settle = [&](int p) {
    each<TILE_STEPS>([&](int q) {
      if (q > p) b[q] = Numerics::updated(b[q], x[p][0], load<Rounded>(step[slot_of_strip(p, q)]));
    });
    slabs[p].publish(warp, Numerics::flipped(x[p][0]));
    if (p % 2) turn.report((first + p) / 2), stamp(turn, STEP + (first + p) / 2, warp == 0);
    const Entries residual = Numerics::residual(b[p], x[p][0], load<Precise>(step[PIVOT_FRAGMENT]));
    tally.template add<1>(turn, first + p, {residual}, {strip});
    strip.store(first + p, Numerics::value(x[p][0]), true);
  };
  each<TILE_STEPS>([&](int p) {
    const Slot* next = p == 0 || p == PARTING_STEP ? cursor.take().slots : step + slots_in_step(p - 1);
    const Precise inverse = Numerics::load_near_diagonal(next[INVERSE]);
    if (p > 0) settle(p - 1);
    step = next;
    Numerics::solve({b[p]}, inverse, step[INVERSE], x[p]);
    if (p == PARTING_STEP) cursor.release(1);
  });
  settle(TILE_STEPS - 1);
  cursor.release();
}

// A template, so that only the variants which have such tasks compile it.
template <class Numerics, class Product, class Cursor>
DEVICE void work_abreast(const Turn& turn, Cursor& cursor, int warp) {
  if constexpr (Variant::abreast) {
    const Briefing& briefing = turn.briefing();
    const int top = TILE * turn.task.row + 16 * warp, left = TILE * turn.task.column;
    TileStrip strip = turn.strip_at(top, left);
    Entries b[TILE_STEPS], sums[2][TILE_STEPS] = {};
    const auto load_tile = [&](int first) {
      each<TILE_STEPS>([&](int q) { strip.load(b[q], first + q, turn.args.input + turn.offset<false>(top, left)); });
    };
    load_tile(0);
    turn.report(LOADS_ISSUED);
    stamp(turn, LOADED, warp == 0);
    Product::subtract_abreast(sums, cursor, TILE_STEPS * turn.task.column, warp);
    turn.wait(turn.mailbox().briefed);
    // Adding zero parts these from the first tile's. Otherwise the assembler runs every wgmma of the kernel in turn.
    each<TILE_STEPS>([&](int q) { sums[1][q] = sums[1][q] + Entries{}; });
    stamp(turn, ACCUMULATED, warp == 0);

    Tally<Numerics> tally;
#pragma unroll 1
    for (int first = 0;; first += TILE_STEPS) {
      strip.scale(b, briefing.row_scales + 16 * warp, briefing.column_scales + 16 * first);
      each<TILE_STEPS>([&](int q) { b[q] = b[q] + sums[0][q]; });
      Rounded solved[TILE_STEPS][1];
      solve_in_place(turn, b, solved, first, strip, tally, warp, cursor);
      if (first > 0) break;
      load_tile(TILE_STEPS);
      Product::subtract_held(sums[1], solved, cursor);
      each<TILE_STEPS>([&](int q) { sums[0][q] = sums[1][q]; });
    }
    tally.hand_in(turn, warp);
  }
}

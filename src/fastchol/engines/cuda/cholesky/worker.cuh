// The dataflow algorithm, as the eight worker warps see it.

DEVICE void add_to_diagonal(Entries (&fragments)[TILE_STEPS], const Turn& turn, int warp) {
  each<2>([&](int half) {
    const Real scale = turn.briefing().row_scales[16 * warp + Entries::row(half)], shift = turn.shift() * scale * scale;
    each<4 * TILE_STEPS>([&](int i) {
      if (i / 4 == warp && Entries::column(i % 4) == Entries::row(half)) fragments[i / 4].at(half, i % 4) += shift;
    });
  });
}

// The entries are in fp16, over 2^15, in rows as long as the panel is wide.
DEVICE void load_updated(Entries (&fragments)[TILE_STEPS], const Turn& turn, int top, int left) {
  const Arguments& args = turn.args;
  const int first = TILE * args.first, pitch = 2 * (TILE * args.end - first);
  const u64 row = u64(turn.task.member) * (TILE * args.tiles() - first) + top - first + Entries::row(0);
  const char* from = args.updated + row * pitch + 2 * (left - first + Entries::column(0));
  each<2 * TILE_STEPS>([&](int i) {
    const uint2 four = __ldcs(reinterpret_cast<const uint2*>(from + Entries::row_offset(i % 2) * pitch + i / 2 * 32));
    const float2 one = unpack_halves(four.x), other = unpack_halves(four.y);
    const float entries[4] = {one.x, one.y, other.x, other.y};
    each<4>([&](int c) { fragments[i / 2].at(i % 2, c) = entries[c] * 0x1p15f; });
  });
}

// A worker's strips of a task that is HEIGHT tiles tall. Tasks on the diagonal or on the chain are single tiles.
// The numerics are a parameter, so that only one precision's branches are compiled.
template <int HEIGHT, class Numerics, class Cursor>
DEVICE void work(const Turn& turn, Cursor& cursor, int warp) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  const Briefing& briefing = turn.briefing();
  Shared& shared = turn.shared;
  const bool diagonal = HEIGHT == 1 && task.diagonal(), chained = HEIGHT == 1 && on_chain(task);
  const bool hurried = HEIGHT == 1 && hurries(args, task), in_halves = Variant::eight_bits && resumed(args);

  // Load A[row][column], and use the wait to get ready.
  Entries fragments[HEIGHT][TILE_STEPS];
  TileStrip strips[HEIGHT];
  each<HEIGHT>([&](int h) {
    const int top = TILE * (task.row + h) + 16 * warp, left = TILE * task.column;
    strips[h] = turn.strip_at(top, left);
    if (in_halves)
      load_updated(fragments[h], turn, top, left);
    else
      strips[h].load(fragments[h],
                     (resumed(args) ? args.output : args.input) + turn.offset<Variant::reads_columns>(top, left));
  });
  if (chained && writes_express(args, task)) {
    if (diagonal)
      mark_diagonal_results(turn.operands(task.row), warp);
    else
      mark_solved_results(turn.operands(task.row).slabs(TILE_STEPS * task.column), warp);
  }
  turn.report(LOADS_ISSUED);
  const int end = ring_steps_end(args, task), steps = end - TILE_STEPS * int(args.first);
  EarlyUpdates<Product, HEIGHT> early(steps);
  // After this the last task's scratch is free, and resident operands are there as far as this column needs them.
  if (Variant::resident) fence_async_shared();
  if (diagonal || chained || hurried || early.takes_scratch() || (Variant::resident && task.row == task.column + 1))
    barrier_sync(TASK_STARTED, 32 * WORKERS);
  if constexpr (Variant::resident) cursor.start(shared.diagonal, task);
  early.sum(shared, cursor, diagonal, warp);

  // Scale it.
  turn.wait(turn.mailbox().briefed);
  each<HEIGHT>([&](int h) {
    const Real* row_scales = briefing.row_scales + TILE * h + 16 * warp;
    if (in_halves)
      strips[h].take_scales(row_scales);
    else
      strips[h].scale(fragments[h], row_scales, briefing.column_scales, resumed(args));
  });
  early.add_to(fragments[0]);
  if (Variant::shifted && diagonal) add_to_diagonal(fragments[0], turn, warp);
  if ((chained || hurried) && briefing.failed) fragments[0][0] = fragments[0][0] * Real(__uint_as_float(~0u));
  if (diagonal) prepare_diagonal(shared.diagonal, fragments[0], warp);
  stamp(turn, LOADED, warp == 0);

  // Subtract L[row][k] times L[column][k] transposed, for every other k left of the column.
  Product::subtract(fragments, cursor, steps - early.steps, diagonal, warp);
  if (Variant::resident && !diagonal && replaces_a_tile(task)) barrier_sync(TASK_STARTED, 32 * WORKERS);
  Accounts accounts;
  if (end > 0) accounts.omitted.resume(turn.omitted_of(warp));
  if (diagonal) accounts.omitted.start_from(briefing.diagonal, warp);
  if (diagonal && reads_express(args, task))
    subtract_by_express(fragments[0], accounts.omitted, turn.operands(task.row).slabs(end), shared.express.inbox, warp);
  stamp(turn, ACCUMULATED, warp == 0);

  // Factor what is left, or solve it against L[column][column].
  if (diagonal) {
    factor_diagonal<Numerics>(turn, shared.diagonal, fragments[0], strips[0], accounts, warp);
  } else if constexpr (Variant::fast) {
    if (hurried) hurry<Numerics>(turn, fragments[0], warp);
    solve_and_tally(turn, fragments, strips, accounts.tally, warp, cursor, hurried);
  } else if (chained) {
    solve_below<Numerics, STASHES>(
        turn, fragments[0], strips[0], accounts.omitted, warp,
        ExpressSteps(turn.operands(task.column).diagonal_step(0), shared.express.inbox, warp));
  } else {
    solve_below<Numerics, false>(turn, fragments[0], strips[0], accounts.omitted, warp, RingSteps{cursor});
  }
  accounts.tally.hand_in(turn, warp);
}

DEVICE void run_worker(Turn turn, u32 members, int warp) {
  RingCursor cursor{turn.shared.ring};
  for (; turn.receive(); turn.vacate()) {
    stamp(turn, WHERE, warp == 0);
    stamp(turn, STARTED, warp == 0);
    if (turn.task.abreast())
      work_abreast<Numerics, Product>(turn, cursor, warp);
    else if (turn.task.tall())
      work<TALLEST, Numerics>(turn, cursor, warp);
    else
      work<1, Numerics>(turn, cursor, warp);
    // The next tile's loads would queue ahead of the herald's fence, and hold up everyone who waits for this tile.
    if (!Variant::resident) turn.wait(turn.mailbox().published);
    stamp(turn, FINISHED, warp == WORKERS - 1);
  }
  if (WRITES_ZEROS_LATE) write_late_zeros(turn, members, warp);
}

// The loader warp draws tasks, waits until other blocks have published their operands, and copies those into the ring.

// Gives the workers their scales, once they may also poll what they get by express.
DEVICE void brief(const Turn& turn, Watch& watch) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  Briefing& briefing = turn.briefing();
  const auto diagonal = [&](int tile, int i) {
    const int index = min(TILE * tile + 32 * i + lane_index(), int(args.n) - 1);
    const Real entry =
        Variant::in_place ? __ldg(args.diagonals + task.matrix * args.n + index) : turn.given(index, index);
    return Variant::shifted ? entry + turn.shift() : entry;
  };
  Real down[4 * TALLEST], across[4 * WIDEST];
  each<4>([&](int i) {
    down[i] = diagonal(task.row, i), across[i] = diagonal(task.column, i);
    if constexpr (Variant::tall) down[4 * (TALLEST - 1) + i] = diagonal(task.last_row(), i);
    if constexpr (Variant::abreast) across[4 * (WIDEST - 1) + i] = diagonal(task.last_column(), i);
  });
  each<4 * TALLEST>([&](int i) { briefing.row_scales[32 * i + lane_index()] = Numerics::scale_for(down[i]); });
  each<4 * WIDEST>([&](int i) {
    briefing.column_scales[32 * i + lane_index()] = resumed(args) ? 1 : Numerics::scale_for(across[i]);
  });
  if constexpr (sizeof(Real) == 8)
    each<4>([&](int i) {
      const Real scale = Numerics::scale_for(across[i]);
      briefing.diagonal[32 * i + lane_index()] = across[i] * scale * scale;
    });
  if constexpr (Numerics::NEEDS_GUARD) brief_guard(turn, down, across);
  bool failed = false;
  if (reads_express(args, task)) {
    watch.follow(turn.state(task.column).armed + !task.diagonal());
    failed = !watch.await(1);
  }
  if (lane_index() == 0) briefing.failed = failed;
  turn.mailbox().briefed.arrive();
}

// The steps left of the task's tiles, from its rows and from the row of its column.
template <class RingCursor>
DEVICE void load_updates(const Turn& turn, RingCursor& cursor, Watch& watch) {
  constexpr int DEPTH = decltype(Stage::slabs)::DEPTH;
  const Task& task = turn.task;
  const OperandRow upper = turn.operands(task.row), lower = turn.operands(task.last_row());
  const OperandRow right = turn.operands(task.column);
  const int end = ring_steps_end(turn.args, task), lane = lane_index();
  watch.follow(&turn.state(lane == 0 ? task.row : lane == 1 ? task.last_row() : task.column).steps);
  const int first = TILE_STEPS * turn.args.first;
  cursor.template fill_slabs<DEPTH>(watch, first, end, [&](u32 step, Stage& stage, PhaseBarrier& filled) {
    constexpr u32 BYTES = sizeof(stage.slabs.right);
    bulk_copy(stage.slabs.right, right.slabs(step), BYTES, filled);
    if (task.diagonal()) return BYTES;
    bulk_copy(stage.slabs.left[0], upper.slabs(step), BYTES, filled);
    if (!task.tall()) return 2 * BYTES;
    bulk_copy(stage.slabs.left[TALLEST - 1], lower.slabs(step), BYTES, filled);
    return 3 * BYTES;
  });
}

// The steps of the diagonal tile above the task.
template <class RingCursor>
DEVICE void load_diagonal_steps(const Turn& turn, RingCursor& cursor, Watch& watch) {
  const int column = turn.task.column, first = TILE_STEPS * column;
  const OperandRow row = turn.operands(column);
  watch.follow(&turn.state(column).steps, watch.seen_by(2));  // as in `load_updates`
  cursor.fill(watch, first, first + TILE_STEPS, [&](u32 step, typename RingCursor::Stage& stage, PhaseBarrier& filled) {
    const int p = step % TILE_STEPS;
    const u32 bytes = slots_in_step(p) * sizeof(Slot);
    bulk_copy(stage.slots, row.diagonal_step(p), bytes, filled);
    return bytes;
  });
}

// A matrix that is to be redone needs no more work. Tasks of it that are under way may be waiting for this one, so it
// passes for done, and leaves nothing that an express reader would take for a mark.
DEVICE bool abandon(const Turn& turn) {
  const Task& task = turn.task;
  if (!Numerics::NEEDS_GUARD || !task.exists()) return false;
  if (!__any_sync(ALL_LANES, load_relaxed(turn.args.control->redo_marks + task.matrix))) return false;
  if (writes_express(turn.args, task)) {
    const OperandRow row = turn.operands(task.row);
    uint4* words = reinterpret_cast<uint4*>(row.slabs(TILE_STEPS * task.column));
    const u32 bytes = task.diagonal() ? slots_before_step(TILE_STEPS) * sizeof(Slot) : TILE_STEPS * sizeof(Step);
    for (u32 i = lane_index(); i < bytes / 16; i += 32) store_relaxed(words + i, uint4{});
    __syncwarp();
    if (lane_index() == 0) raise_release(turn.state(task.row).armed + task.diagonal(), 1);
  }
  if (!Variant::resident && lane_index() <= task.tall())
    raise_release(&turn.state(task.row + lane_index()).steps, TILE_STEPS * (task.last_column() + 1));
  __syncwarp();
  return true;
}

// At the start all blocks would load at once. Tiles that are not needed for a while let the first column go ahead, and
// in fast precision the later ones wait long enough for a matrix that is hard from its start to be flagged. Returns
// whether that may have happened.
DEVICE bool hold_back(const Turn& turn, Watch& watch) {
  const int first = turn.args.first, columns = turn.task.column - first;
  if (!Variant::express || !turn.task.exists() || columns == 0) return false;
  if (turn.task.row == first + 1) {  // the second diagonal tile waits only for the first one's loads
    watch.follow(turn.state(first).armed + 1);
    watch.await(1);
    return false;
  }
  watch.follow(&turn.state(first).steps);
  watch.await(TILE_STEPS * first + (Variant::fast ? min(5 * columns - 4, TILE_STEPS) : 1));
  return true;
}

// The next task that is worth doing. Most of the first ones come too early for any matrix to have been flagged.
DEVICE void draw_task(Turn& turn, Schedule& schedule, Watch& watch) {
  do turn.task = schedule.draw();
  while ((turn.count > 0 || hold_back(turn, watch) || resumed(turn.args)) && abandon(turn));
}

template <class RingCursor>
DEVICE void run_loader(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  RingCursor cursor{turn.shared.ring};
  Schedule schedule{args, members};
  Watch watch;
  for (;; ++turn.count) {
    turn.await_vacancy();
    draw_task(turn, schedule, watch);
    if constexpr (Numerics::NEEDS_GUARD) open_ledger(turn);
    if (Variant::info && task.exists() && task.row == 0) args.info[task.matrix] = 0;
    if (turn.count == 0) barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);  // the block is set up while this draws
    turn.post();
    if (!task.exists()) return;
    brief(turn, watch);
    if (task.abreast()) {
      if constexpr (Variant::abreast) load_abreast(turn, cursor, watch);
    } else if constexpr (!Variant::resident) {
      load_updates(turn, cursor, watch);
      // The ring is no part of a solve on the chain. A ticket drawn now would lie idle, while another block might be
      // free.
      if (task.diagonal() || (on_chain(task) && !Variant::fast))
        turn.wait(turn.mailbox().reports[TILE_STEPS / 2]);
      else
        load_diagonal_steps(turn, cursor, watch);
    }
  }
}

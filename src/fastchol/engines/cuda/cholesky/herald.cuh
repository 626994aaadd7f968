// The herald warp turns the workers' reports into progress that other blocks can see. Then it writes the zeros that
// mirror the task above the diagonal.

// Once the last tile has its updates, a matrix's operands are dead. L2 would otherwise write them all to memory. An
// express reader of an abandoned matrix could still be polling, and must not find an old mark.
constexpr bool DISCARDS = !Variant::express && !Variant::panels && !Variant::redo && !Variant::resident;

DEVICE void discard_operands(const Turn& turn) {
  turn.wait(turn.mailbox().reports[0]);
  char* end = reinterpret_cast<char*>(turn.operands(turn.task.row).diagonal_step(0));
#pragma unroll 4
  for (char* line = turn.operands(0).start + L2_LINE * lane_index(); line < end; line += 32 * L2_LINE)
    discard_line(line);
}

DEVICE void run_herald(Turn turn, u32 members) {
  const Arguments& args = turn.args;
  const Task& task = turn.task;
  while (turn.receive()) {
    if (writes_express(args, task)) {
      turn.wait(turn.mailbox().reports[LOADS_ISSUED]);
      if (lane_index() == 0) raise_release(turn.state(task.row).armed + task.diagonal(), 1);
    }
    u32* steps = &turn.state(task.row + (lane_index() & task.tall())).steps;
    if (!Variant::resident && has_readers(args, task))
      turn.relay_steps([&](int done) {
        if (lane_index() <= task.tall()) raise_release(steps, TILE_STEPS * task.column + (done << task.abreast()));
      });
    stamp(turn, PUBLISHED);
    if (!Variant::resident) warp_arrive(turn.mailbox().published);
    if (DISCARDS && task.member < int(args.discarded) && !has_readers(args, task)) discard_operands(turn);
    turn.vacate();
    write_own_zeros(turn);
  }
  depart(args, members);
}

// One task of a dataflow launch.

// Whether an update has left the launch's columns scaled: in the output, or with eight bits in `updated`.
DEVICE bool resumed(const Arguments& args) { return Variant::panels && args.first > 0; }

DEVICE RowState& row_state(const Arguments& args, int member, int row) {
  return args.control->rows(args.batch)[(SECOND * args.batch + member) * args.tiles() + row];
}

struct Task {
  int matrix;  // in the batch; negative when the tickets have run out
  int member;  // among the matrices of this launch
  int row, column;
  int tiles;  // one, or two in the way of the variant
  u32 ticket;

  DEVICE bool exists() const { return matrix >= 0; }
  DEVICE bool diagonal() const { return row == column; }
  DEVICE bool single() const { return MOST_TILES == 1 || tiles == 1; }
  DEVICE bool tall() const { return Variant::tall && !single(); }
  DEVICE bool abreast() const { return Variant::abreast && !single(); }
  DEVICE int last_row() const { return row + tall(); }
  DEVICE int last_column() const { return column + abreast(); }
};

// Whether any later tile reads this one.
DEVICE bool has_readers(const Arguments& args, const Task& task) { return task.column + 1 < args.tiles(); }

// A task on the pivot chain may hand its result on, and get its last operand, by express.
DEVICE bool on_chain(const Task& task) { return Variant::express && task.row <= task.column + 1; }
DEVICE bool writes_express(const Arguments& args, const Task& task) {
  return on_chain(task) && has_readers(args, task);
}

// In fast precision with express, single tiles near the diagonal are solved twice: first in a hurry, for their readers.
DEVICE bool hurries(const Arguments& args, const Task& task) {
  constexpr int NEAR = Variant::tall ? 2 : 4;  // rows in which a tile that has fallen behind can catch up
  const int below = task.row - task.column;
  return Variant::fast && Variant::express && task.single() && below > 0 &&
         (below <= NEAR || task.column >= int(args.calm));
}
DEVICE bool reads_express(const Arguments& args, const Task& task) {
  return (on_chain(task) || hurries(args, task)) && task.row > args.first;
}

// The steps of the updates that reach a task through the ring are those from the launch's first up to this one.
DEVICE int ring_steps_end(const Arguments& args, const Task& task) {
  return TILE_STEPS * (task.column - (task.diagonal() && reads_express(args, task)));
}

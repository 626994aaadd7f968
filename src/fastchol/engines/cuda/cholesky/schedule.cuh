// The order of a launch's tasks. `Dataflow.tickets` in dataflow.py counts them the same way.
//
// Columns of tiles are taken a band at a time, so that tasks which run together share operands in L2. A band goes
// line by line. Its top lines, where the pivot chain runs, are rows of single tiles. Further down, a variant may pair
// rows (tall) or columns (abreast): such a task loads three rows of operands for two tiles. The last bands may have no
// pairs. Tickets above the diagonal are blank.

struct Band {
  u32 left, width;     // its columns
  u32 singles, lines;  // its rows

  DEVICE Band(const Arguments& args, u32 left) : left(left) {
    const bool paired = left < u32(args.paired);
    const u32 rows = args.tiles() - left;
    width = Variant::abreast && !paired ? 1 : min(u32(args.band), u32(args.end) - left);
    const u32 pairs = Variant::tall && paired && rows > width ? (rows - width - 1) / 2 : 0;
    singles = Variant::abreast ? min(rows, width + 2) : rows - 2 * pairs, lines = rows - pairs;
  }

  // Tickets in each of the lower lines.
  DEVICE u32 across() const { return (width + WIDEST - 1) / WIDEST; }
  DEVICE u32 tickets() const { return lines * across() + singles * (width - across()); }
};

// A warp's place in the order. Its tickets only grow, so it walks on from the band of the last.
struct Schedule {
  const Arguments& args;
  u32 members;
  u32 left = args.first, passed = 0;  // that band, and a matrix's tickets before it
  u32 ticket = ~0u;                   // the last. A resident block draws all of a matrix's at once.
  u64 addend = Variant::joined && !SECOND && args.passes == BOTH_PASSES ? BUSY + STORING + 1 : 1;

  // A whole warp draws one task.
  DEVICE Task draw() {
    const u32 group = args.group, per_matrix = SECOND ? args.second_tickets : args.tickets;
#pragma unroll 1
    for (;;) {
      const bool in_hand = Variant::resident && ++ticket % per_matrix;
      if (!in_hand)
        ticket = draw_ticket(&args.control->passes[SECOND].tickets, Variant::resident ? per_matrix : addend);
      addend = 1;
      Task task = {-1, -1, 0, 0, 1, ticket};
      if (ticket >= members * per_matrix) return task;
      const u32 first = ticket / (group * per_matrix) * group, within = ticket - first * per_matrix;
      const u32 turns = min(members - first, group);
      task.member = first + within % turns;
      task.matrix = Variant::redo ? load_relaxed(args.redo_list + task.member) : task.member;
      if (locate(within / turns, task)) return task;
    }
  }

 private:
  // Finds the tiles at `position` in one matrix's order, unless that is blank.
  DEVICE bool locate(u32 position, Task& task) {
    if (position < passed) left = args.first, passed = 0;
    Band band(args, left);
#pragma unroll 1
    while (position - passed >= band.tickets()) passed += band.tickets(), band = Band(args, left += band.width);
    const int past_singles = position - passed - band.singles * band.width;
    const bool single = MOST_TILES == 1 || past_singles < 0;
    const u32 place = single ? position - passed : past_singles, across = single ? band.width : band.across();
    const u32 down = single ? place / across : band.singles + place / across * TALLEST;
    const u32 column = place % across * (single ? 1 : WIDEST);
    task.row = left + down, task.column = left + column;
    task.tiles = single ? 1 : TALLEST * min(u32(WIDEST), band.width - column);
    return down >= column;
  }
};

// One warp of each block calls this once the block has finished. The last to do so clears the control words.
DEVICE void depart(const Arguments& args, u32 members) {
  PassState& pass = args.control->passes[SECOND];
  if (!is_last_to_leave(&pass.departed)) return;
  uint4* states = reinterpret_cast<uint4*>(&row_state(args, 0, 0));
  for (u32 i = lane_index(); i < members * args.tiles(); i += 32) states[i] = uint4{};
  pass.departed = 0;
  if (lane_index() == 0) atomicAnd(&pass.tickets, -BUSY);
  if constexpr (Variant::redo) {
    for (u32 i = lane_index(); i < members; i += 32) args.control->redo_marks[args.redo_list[i]] = 0;
    args.control->redo_count = 0;
    if (lane_index() == 0) atomicAnd(&args.control->passes[0].tickets, ~FLAGGED);
  }
}

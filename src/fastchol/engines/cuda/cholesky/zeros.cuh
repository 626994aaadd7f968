// The zeros above the diagonal. A task's herald writes those that mirror it, unless they are left for later: the first
// columns keep memory busy, and the last ones leave it and most blocks idle.

constexpr bool WRITES_ZEROS_LATE = Variant::express && !Variant::panels;

// So many LINES of a tile's mirror image, from line `from` on. Lines are what lies together in memory: rows, or
// columns. Of a diagonal tile, the mirror image is the fragments above the diagonal.
template <int LINES = TILE>
DEVICE void zero_mirror(const Turn& turn, int tile_row, int tile_column, int from = 0) {
  constexpr int WIDTH = Variant::aligned ? PIECE<Real> : 1;
  constexpr bool COLUMNS = Variant::writes_columns;
  const int n = turn.args.n, top = TILE * tile_column, left = TILE * tile_row;
  const int first_line = (COLUMNS ? left : top) + from, first_place = COLUMNS ? top : left;
  Real* to = turn.args.output + turn.offset<false>(first_line, 0);
#pragma unroll 4
  for (int line = first_line; line < first_line + LINES; ++line, to += n)
    each<TILE / 32 / WIDTH>([&](int k) {
      const int place = first_place + WIDTH * (32 * k + lane_index());
      const int row = COLUMNS ? place : line, column = COLUMNS ? line : place;
      const bool inside = column > (row | 15) && column < n;
      if constexpr (Variant::aligned)
        store_once_if(inside, to + place, Piece<Real>{});
      else
        store_if(inside, to + place, Real(0));
    });
}

DEVICE void write_own_zeros(const Turn& turn) {
  const Task& task = turn.task;
  if (!Variant::planes && resumed(turn.args) && !task.diagonal()) return;  // update.cu has written those
#pragma unroll 1
  for (int i = 0; i <= !task.single(); ++i) {
    const int row = task.row + i * Variant::tall, column = task.column + i * Variant::abreast;
    if (!WRITES_ZEROS_LATE || task.diagonal() || column >= int(turn.args.late)) zero_mirror(turn, row, column);
  }
}

// For the workers, once their block has found no task. Every block draws one such ticket, and the first few of those
// take the tiles in turn.
DEVICE void write_late_zeros(Turn turn, u32 members, int warp) {
  const Arguments& args = turn.args;
  Task& task = turn.task;
  u32 place = task.ticket - members * u32(SECOND ? args.second_tickets : args.tickets);
  if (place >= u32(args.writers)) return;
  // The redo writes a matrix's zeros for itself.
  if (Variant::fast && __any_sync(ALL_LANES, load_relaxed(&args.control->redo_count) == members)) return;
#pragma unroll 1
  for (u32 member = 0; member < members; ++member)
#pragma unroll 1
    for (int column = 0; column < int(args.late); ++column) {
      const u32 below = args.tiles() - 1 - column;
#pragma unroll 1
      for (; place < below; place += u32(args.writers)) {
        task.matrix = Variant::redo ? load_relaxed(args.redo_list + member) : member;
        zero_mirror<16>(turn, column + 1 + place, column, 16 * warp);
      }
      place -= below;
    }
}

// A dataflow block's shared memory, and a warp's view of the task in hand.

using TileStrip = Strip<Real, Variant::aligned, Variant::reads_columns, Variant::writes_columns>;

// What the loader finds out for the workers while their loads are under way.
struct Briefing {
  bool failed;                                                                // the wait for an express writer ran out
  alignas(16) Real row_scales[TALLEST * TILE], column_scales[WIDEST * TILE];  // the latter are ones once `resumed`
  Real diagonal[sizeof(Real) == 8 ? TILE : 1];                                // scaled, for row_squares.cuh

  // For the guard, and from the workers back to it.
  float least_scale;
  float2 tallies[WORKERS];
  PhaseBarrier tallied;
  alignas(16) float column_weights[2 * TILE];  // a diagonal tile has one half of them, and its weakest pivots

  DEVICE float& weakest_pivot(int row) { return column_weights[TILE + row]; }
};

// Steps of the rows of tiles that a task multiplies, or one step of a diagonal tile.
union Stage {
  Slabs<Numerics, TALLEST> slabs;
  Slot slots[Variant::abreast ? sizeof(SlabsAbreast) / sizeof(Slot) : MOST_SLOTS];
};

// Where products are issued, that ring carries only their slabs, and this one the steps of diagonal tiles.
struct SolveStage {
  Slot slots[MOST_SLOTS];
};
using StageRing = Ring<Stage, Variant::stages, FAST_BY_LANES>;
using Rings = Either<Variant::issued, IssuedRings<StageRing, Ring<SolveStage, 6>, TALLEST>, StageRing>;

DEVICE constexpr int triangle(int rows) { return rows * (rows + 1) / 2; }

// Stores would slow a diagonal tile's chain, so its output waits in a stash. Doubles leave no room for one.
constexpr bool STASHES = Variant::express && sizeof(Real) == 4;

// Fast precision stashes a fragment from before and after its solve, all but the last two of each strip.
struct Unsettled {
  float4 given[2][32];
  StoredOperand<1> solved;
};

union ExpressScratch {
  Inbox inbox;
  Unsettled unsettled[Variant::fast ? triangle(WORKERS - 2) : 1];
  Piece<Real> stash[STASHES ? triangle(WORKERS) : 1][Entries::PIECES][32];
};

struct Shared {
  Either<Variant::resident, NoRing, Rings> ring;
  union {
    Either<Variant::resident, Residence,
           Either<Variant::fast, IterationScratch<Numerics, WORKERS>, DiagonalScratch<Numerics, WORKERS>>>
        diagonal;
    PairedSums pairs;
  };
  TileStrip::Sorter sorters[WORKERS];
  Mailbox<Task, Briefing> mailboxes[2];
  bool flagged;            // whether a second pass must follow
  ExpressScratch express;  // last, so that other variants can leave it out
};

// A second pass lies a little further on, since racecheck cannot follow a barrier that is set up twice in one place.
constexpr int PASS_OFFSET = 1024 * SECOND;
DEVICE Shared& memory_of_pass() { return *reinterpret_cast<Shared*>(&shared_memory<char>() + PASS_OFFSET); }
static_assert(PASS_OFFSET + sizeof(Shared) - !Variant::express * sizeof(ExpressScratch) <= Variant::shared_bytes);

using RingCursor = Either<Variant::resident, ResidentCursor, Cursor<Rings>>;

struct Turn : Turns<Task, Briefing> {
  const Arguments& args;
  Shared& shared;

  DEVICE Turn(const Arguments& args, Shared& shared) : Turns{shared.mailboxes}, args(args), shared(shared) {}

  DEVICE OperandRow operands(int row) const {
    if (Variant::resident) return OperandRow(reinterpret_cast<char*>(&shared.diagonal), row);
    return OperandRow(args.operands, task.member, args.tiles(), row);
  }
  DEVICE RowState& state(int row) const { return row_state(args, task.member, row); }
  template <bool COLUMNS>
  DEVICE u64 offset(int row, int column) const {
    return (task.matrix * args.n + (COLUMNS ? column : row)) * args.n + (COLUMNS ? row : column);
  }
  DEVICE Real given(int row, int column) const {
    return __ldg(args.input + offset<Variant::reads_columns>(row, column));
  }
  DEVICE TileStrip strip_at(int top, int left) const {
    return TileStrip(args.output + offset<Variant::writes_columns>(top, left), args.n, top, left, shared.sorters);
  }
  DEVICE Real* omitted_of(int warp) const {
    constexpr int NOTES = 4 * sizeof(Real);  // for a strip
    return reinterpret_cast<Real*>(args.notes) + (u64(task.member) * args.tiles() + task.row) * (WORKERS * NOTES) +
           NOTES * warp;
  }
  DEVICE Real shift() const { return args.shifts[task.matrix]; }
  DEVICE void ask_for_redo() const { request_redo(args.control, args.redo_list, task.matrix); }
};

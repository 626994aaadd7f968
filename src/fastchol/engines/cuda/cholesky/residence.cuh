// In a resident build a block takes a whole matrix of four tiles a side, and keeps its operands in shared memory. That
// stands in for the ring and for the workspace: no block waits for another, and L2 holds only the input and the output.

struct Residence {
  Step tiles[RESIDENT_TILES][TILE_STEPS];
  Slot diagonal[slots_before_step(TILE_STEPS)];
  Elimination<Numerics> elimination;

  // As IterationScratch. A diagonal tile is factored right where its readers look.
  DEVICE Slot& inverse(int p) { return diagonal[slots_before_step(p) + INVERSE]; }
  DEVICE Slot& pivot(int p) { return diagonal[slots_before_step(p) + PIVOT_FRAGMENT]; }
  DEVICE Slot* panel(int p) { return &pivot(p) + 1; }
};

// Whether its operands go where its own update has just read, so that all workers must have finished that.
DEVICE bool replaces_a_tile(const Task& task) { return task.row == RESIDENT_TILES - 1 && task.column > 0; }

struct NoRing {
  DEVICE void init(int) {}
};

// As a cursor in the ring: it takes a task's updates, and then the steps of the diagonal tile.
struct ResidentCursor {
  struct View {
    struct {
      const Step *right, *left[1];
    } slabs;
    const Slot* slots;
  };

  NoRing& ring;
  Residence* residence;
  int row = 0, column = 0, step = 0;

  DEVICE void start(Residence& of_block, const Task& task) {
    residence = &of_block, row = task.row, column = task.column, step = 0;
  }

  DEVICE View take() {
    const OperandRow left(reinterpret_cast<char*>(residence), row), right(left.start, column);
    const View view = {{right.slabs(step), {left.slabs(step)}}, right.diagonal_step(u32(step) % TILE_STEPS)};
    step += step < TILE_STEPS * column ? Slabs<Numerics, 1>::DEPTH : 1;
    return view;
  }

  DEVICE void release() { dawdle(); }
  DEVICE void release_after_wgmma(int = 0) { dawdle(); }
};

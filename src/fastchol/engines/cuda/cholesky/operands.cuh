// The operands in the workspace: finished parts of the factor, scaled and rounded, and laid out as their readers want
// them in shared memory, so that every read is one linear copy.
//
// Each row of tiles is a sequence of steps. A step left of the diagonal tile is a slab. Step p of the diagonal tile is
// what a solve needs: the pivot fragment's inverse, then that fragment and those below it, negated.

using Step = Slab<Rounded::PARTS>;
using Slot = Stored<Numerics>;

// The slots of a diagonal tile's step p.
constexpr int INVERSE = 0, PIVOT_FRAGMENT = 1, MOST_SLOTS = TILE_STEPS + 1;
DEVICE constexpr int slot_of_strip(int p, int strip) { return PIVOT_FRAGMENT + strip - p; }
DEVICE constexpr int slots_in_step(int p) { return MOST_SLOTS - p; }
DEVICE constexpr int slots_before_step(int p) { return p * (2 * MOST_SLOTS + 1 - p) / 2; }

constexpr int RESIDENT_TILES = 4;  // see residence.cuh

struct OperandRow {
  char* start;
  int row;

  // The last diagonal tile of a matrix has no readers and takes no room.
  DEVICE OperandRow(char* operands, int member, int tiles, int row)
      : start(operands + member * (offset(tiles) - DIAGONAL_BYTES) + offset(row)), row(row) {}

  DEVICE OperandRow(char* residence, int row) : start(residence), row(row) {}

  // Resident tiles take their places in turn. The last two replace one that their own update is the last to read.
  DEVICE Step* slabs(int step) const {
    const u32 column = u32(step) / TILE_STEPS, place = (row - 1 + column * (5 - column) / 2) % RESIDENT_TILES;
    return reinterpret_cast<Step*>(start) +
           (Variant::resident ? int(TILE_STEPS * place + u32(step) % TILE_STEPS) : step);
  }

  DEVICE Slot* diagonal_step(int p) const {
    Step* end = reinterpret_cast<Step*>(start) + TILE_STEPS * (Variant::resident ? RESIDENT_TILES : row);
    return reinterpret_cast<Slot*>(end) + slots_before_step(p);
  }

 private:
  static constexpr u64 DIAGONAL_BYTES = slots_before_step(TILE_STEPS) * sizeof(Slot);
  static DEVICE u64 offset(u64 row) { return row * (row - 1) / 2 * TILE_STEPS * sizeof(Step) + row * DIAGONAL_BYTES; }
};

// The updates that a single tile in fast precision sums apart, while its entries are still on their way.

// With wgmma that gains only where the operands are resident.
template <class Product, int HEIGHT>
struct EarlyUpdates {
  static constexpr bool TAKEN = HEIGHT == 1 && (FAST_BY_LANES || Variant::resident);
  static constexpr bool IN_PAIRS = TAKEN && !Variant::resident;

  int steps;
  Entries sums[1][TILE_STEPS] = {};

  // With express a task is likely to wait for its last tile of operands, and nothing should follow those.
  DEVICE explicit EarlyUpdates(int of_all)
      : steps(!TAKEN             ? 0
              : Variant::express ? max(of_all - TILE_STEPS, 0)
                                 : of_all) {}

  // Whether `sum` takes the scratch of a diagonal tile, with which every worker must then have finished.
  DEVICE bool takes_scratch() const { return IN_PAIRS && steps > 0; }

  template <class Cursor>
  DEVICE void sum(Shared& shared, Cursor& cursor, bool symmetric, int warp) {
    if constexpr (IN_PAIRS) {
      if (steps == 0) return;
      shared.pairs.make(sums[0], cursor, steps, symmetric, warp);
      if (symmetric) barrier_sync(SUMS_TRADED, 32 * WORKERS);  // its factorization needs the scratch back
    } else if constexpr (TAKEN) {
      if (FAST_BY_LANES && symmetric && warp < WORKERS / 2)  // the rest of its strip is above the diagonal
        WarpProduct<Numerics>::subtract<TILE_STEPS / 2>(sums, cursor, steps, true, warp);
      else
        Product::subtract(sums, cursor, steps, symmetric, warp);
    }
  }

  DEVICE void add_to(Entries (&strip)[TILE_STEPS]) const {
    if (TAKEN) each<TILE_STEPS>([&](int q) { strip[q] = strip[q] + sums[0][q]; });
  }
};

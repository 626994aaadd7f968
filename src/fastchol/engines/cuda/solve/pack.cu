// Prepares the workspace of tiles.cu: a block turns one tile of T into operands, a warp 16 rows of it. Before a product
// it also packs that tile of the other factor. All blocks together clear the counters.
//
// On the diagonal, a step whose pivots are near the identity is "folded": their inverse W stands in their place, and
// the fragments below are multiplied by it. One product of the step's right-hand sides then both solves and updates.
//
// Compile-time parameters: SHARED_BYTES, DOUBLE.
#include "solve/packed.cuh"

struct Shared {
  Pivots pivots[TILE_STEPS];
  RightOperand inverses[TILE_STEPS];
  Real folds[TILE_STEPS];
  u32 largest[TILE_STEPS], small[TILE_STEPS];  // for each warp
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  View triangle;
  Sweep sweep;  // the first that follows
  Packed packed;
  u32* counters;
  u64 words;  // of counters
  u64 unit;
  u64 narrow, fold;  // whether these are allowed
};

#if !DOUBLE
// The unit of a narrow tile, or 0.
DEVICE float narrow_unit(Shared& shared, const Fragments& strip, int warp) {
  const auto size = [&](int i) { return fabsf(strip[i / 8].v[i % 8]); };
  float most = 0, least = size(0);
  each<8 * TILE_STEPS>([&](int i) { most = fmaxf(most, size(i)), least = fminf(least, size(i)); });
  const u32 largest = __reduce_max_sync(ALL_LANES, __float_as_uint(most));
  if (lane_index() == 0) shared.largest[warp] = largest;
  __syncthreads();
  most = __uint_as_float(__reduce_max_sync(ALL_LANES, shared.largest[lane_index() % TILE_STEPS]));
  u32 small = least >= most * LEAST_SHARE ? 0 : MOST_SMALL_ENTRIES + 1;
  each<8 * TILE_STEPS>([&](int i) { small += size(i) < most * SMALL_SHARE; });
  small = __reduce_add_sync(ALL_LANES, small);
  if (lane_index() == 0) shared.small[warp] = small;
  __syncthreads();
  small = __reduce_add_sync(ALL_LANES, lane_index() < TILE_STEPS ? shared.small[lane_index()] : 0);
  return small <= MOST_SMALL_ENTRIES && most >= LEAST_LARGEST ? unit_for(most) : 0;
}
#endif

DEVICE void pack_below(const Arguments& args, PackedTile& tile, const Fragments& strip, int warp) {
#if !DOUBLE
  const float unit = args.narrow ? narrow_unit(shared_memory<Shared>(), strip, warp) : 0;
  if (threadIdx.x == 0) tile.unit = unit;
  if (unit != 0) return each<TILE_STEPS>([&](int p) { tile.narrow[p][warp].store(strip[p] * -inverse_of_unit(unit)); });
#endif
  each<TILE_STEPS>([&](int p) { tile.wide[p][warp].store(strip[p] * Real(-1)); });
}

// The power of two at or below a normal number's size.
DEVICE float leading_power(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); }
DEVICE double leading_power(double x) { return __longlong_as_double(__double_as_longlong(x) & 0x7ffll << 52); }

DEVICE Entries identity_times(Real factor) {
  Entries identity;
  each<8>([&](int i) { identity.at(i / 4, i % 4) = right_row(i / 4) == first_column() + i % 4 ? factor : 0; });
  return identity;
}

// Stores the transpose of W / fold, where the power of two `fold` keeps it near 1, and returns `fold`. An inverse can
// amplify rounding errors, so this returns 0 unless, with every row divided by its diagonal entry, neither the fragment
// nor its inverse is far from the identity.
DEVICE Real invert(const Entries& fragment, const Pivots& pivots, RightOperand& inverse) {
  const Real fold = leading_power(pivots.reciprocal(0)), unfold = 1 / fold;
  const Entries transposed = pivots.solve(identity_times(unfold));
  inverse.store(transposed);
  bool harmless = true;
  each<2>([&](int half) {
    const int row = right_row(half);
    const Real reciprocal = pivots.reciprocal(row), own = fabs(reciprocal * unfold);
    Real of_fragment = 0, of_inverse = 0;  // this lane's quarter of the squares off the diagonal
    each<4>([&](int c) {
      const Real below = first_column() + c < row ? fragment.at(half, c) * reciprocal : 0;
      const Real above = first_column() + c > row ? transposed.at(half, c) : 0;
      of_fragment += below * below, of_inverse += above * above;
    });
    harmless &= 4 * of_fragment <= 1 && 4 * of_inverse <= own * own && 16 * own >= 1 && own <= 16;
  });
  return __any_sync(ALL_LANES, !harmless) ? 0 : fold;
}

// `plain` receives the same with no step folded, unless it is null.
DEVICE void pack_diagonal(const Arguments& args, PackedTile& tile, PackedTile* plain, Fragments& strip, int warp) {
  Shared& shared = shared_memory<Shared>();
  const Entries last = pick(strip, warp);
  shared.pivots[warp].store(last, args.unit), tile.diagonal.pivots[warp].store(last, args.unit);
  __syncwarp();
  const Real fold = args.fold ? invert(last, shared.pivots[warp], shared.inverses[warp]) : 0;
  if (lane_index() == 0) shared.folds[warp] = tile.folds[warp] = fold;
  if (threadIdx.x == 0) tile.unit = 0;
  __syncthreads();
#pragma unroll 1
  for (int p = 0; p <= warp; ++p) {
    Entries fragment = strip[0] * Real(-1);
    each<TILE_STEPS - 1>([&](int q) { strip[q] = strip[q + 1]; });
    if (plain) plain->diagonal.column(p)[warp - p].store(fragment);
    if (shared.folds[p] != 0)
      fragment = updated({}, left_operand(p < warp ? fragment : identity_times(1)), shared.inverses[p]);
    tile.diagonal.column(p)[warp - p].store(fragment);
  }
}

extern "C" __global__ void __launch_bounds__(32 * TILE_STEPS, DOUBLE ? 1 : 2) pack_triangle(const Arguments args) {
  const Packed& packed = args.packed;
  const Sweep& sweep = args.sweep;
  for (u64 i = blockIdx.x * 256ull + threadIdx.x; i < args.words; i += gridDim.x * 256ull) args.counters[i] = 0;
  // Tiles go diagonal by diagonal, since those on the first take longest. The ones that wrap around lie above it.
  const u32 tiles = packed.tiles, matrices = gridDim.x / (tiles * tiles), matrix = blockIdx.x / tiles % matrices;
  const int column = blockIdx.x % tiles, row = column + blockIdx.x / tiles / matrices, warp = warp_index();
  if (row >= tiles) return;
  const int top = TILE * row + 16 * warp, left = TILE * column;

  Fragments strip;
  if (sweep.multiply) {
    sweep.window(sweep.sides, matrix, top, left).load(strip);
    StoredFragment* fragments = packed.fragments(matrix * tiles + row, TILE_STEPS * column) + warp;
    each<TILE_STEPS>([&](int p) { fragments[p * TILE_STEPS].store(strip[p]); });
  }
  load_rows(strip, args.triangle, matrix, top, left, sweep.n);
  PackedTile& tile = *packed.tile(matrix, row, column);
  if (column < row)
    pack_below(args, tile, strip, warp);
  else
    pack_diagonal(args, tile, sweep.multiply ? packed.diagonal(matrix, row, true) : nullptr, strip, warp);
}

// A few lines at any n, bound by memory and by the chain of substitutions. Plain multiplications only.
//
// A lane owns one unknown of LINES lines, and a warp 32 unknowns. It walks along its rows of T in 32x32 squares, which
// it copies ahead. At each barrier, the block learns the next 32 unknowns: from the warp that has just reached its
// diagonal, or from an earlier block. `cholesky_solve` makes a second sweep, back through the transpose.
//
// Without CHAINED, n <= 128 and one block makes both sweeps. With it, blocks draw links, which are 128 unknowns of one
// sweep, by ticket in dependency order. They publish them in a mailbox that blank.cu has filled with ones. A fifth
// warp, the courier, polls the numbers themselves, so no fence or flag is on the chain. While a warp waits for its
// turn it inverts its square on the diagonal, if that is harmless.
//
// Compile-time parameters: LINES, CHAINED, STAGES (squares that a warp copies ahead), DOUBLE.
#include "debug.cuh"
#include "product/laps.cuh"
#include "ptx/copy_groups.cuh"
#include "solve/square.cuh"
#include "tile/piece.cuh"

constexpr int WARPS = 4;

struct Arguments {
  View triangle, sides, result;  // the first sweep reads `sides`, and the last writes `result`
  Real* mailbox;
  u32* tickets;  // starts at -1
  u64 batch, n, lines;
  u64 unit, sweeps;
};

// A block's share of the work.
struct Task {
  u64 matrix, line;  // the first of its lines
  int lines;
  int sweep, first, end;  // its squares on the diagonal
  Real* mailbox;          // for its matrix and lines: n numbers for each sweep and line

  // The block's barrier, which its warps reach from different places.
  DEVICE void meet() const { barrier_sync(WHOLE_BLOCK, 32 * (CHAINED ? WARPS + 1 : end)); }

  DEVICE volatile Real* mail(int n, int of_sweep, int line, int index) const {
    return mailbox + (of_sweep * LINES + line) * n + index;
  }
};

DEVICE bool is_blank(float x) { return __float_as_uint(x) == ~0u; }
DEVICE bool is_blank(double x) { return __double_as_longlong(x) == -1ll; }

// One unknown of each line for each lane, as the mailbox had it. What never comes stays blank, which is a NaN.
struct Letter {
  Real x[LINES];

  DEVICE void read(const Task& task, int n, int sweep, int index) {
    each<LINES>([&](int l) { x[l] = *task.mail(n, sweep, l, index); });
  }

  DEVICE bool is_whole() const {
    bool missing = false;
    each<LINES>([&](int l) { missing |= is_blank(x[l]); });
    return !__any_sync(ALL_LANES, missing);
  }
};

// A square left of the diagonal, whose rows are the runs that are contiguous in T. Where whole pieces of a run are
// copied against the order of the sweep, entry i lies at i ^ flip, in both directions, and so do the known unknowns.
union Slot {
  static constexpr int PITCH = 32 + PIECE<Real>;  // a lane's pieces are free of bank conflicts
  alignas(16) Real cell[32 * PITCH];
  Square diagonal;
};

struct Shared {
  Quad known[LINES][WARPS * 8];  // the unknowns of square k are at 8 * (k % WARPS)
  u32 ticket;
  Slot slots[1];  // for each warp, that on the diagonal and then a ring

  DEVICE Real& unknown(int line, u32 index) { return known[line][index / 4 % (WARPS * 8)].v[index % 4]; }
};

// How a sweep's triangle lies in memory.
struct Layout {
  View triangle;
  int along, stride;  // to the next entry of a run, which is 1 or -1, and to the next run
  bool by_rows;       // runs are rows
  bool by_pieces;     // they start on 16 bytes
  int flip;

  DEVICE Layout(const View& first, int n, int sweep) : triangle(first) {
    if (sweep > 0) triangle = {first.at(0, n - 1, n - 1), first.member, -first.across, -first.down};
    by_rows = triangle.across == 1 || triangle.across == -1;
    along = by_rows ? triangle.across : triangle.down, stride = by_rows ? triangle.down : triangle.across;
    by_pieces = reinterpret_cast<u64>(triangle.origin + (along < 0)) % 16 == 0 && n % PIECE<Real> == 0;
    flip = by_pieces && along < 0 ? PIECE<Real> - 1 : 0;
  }
};

// A warp's squares.
struct Walk : Layout {
  const Real* corner;  // of the first
  int rows;            // from the warp's first to the end of T

  DEVICE Walk(const Layout& layout, u64 matrix, int n, int top)
      : Layout(layout), corner(triangle.at(matrix, top, 0)), rows(n - top) {}

  // Only what lies below the diagonal.
  DEVICE void fetch_diagonal(Square& square, int k) const {
    const int lane = lane_index(), begin = by_rows ? lane + 1 : 0, end = by_rows ? rows : lane < rows ? lane : 0;
    const Real* from = corner + 32 * k * triangle.across + lane * along;
    Real* to = square.cell + (by_rows ? lane : lane * Square::PITCH);
    const u32 count = max(end - begin, 0);
    each<32>([&](int i) {
      copy_async_if<sizeof(Real)>(u32(i - begin) < count, to + i * (by_rows ? Square::PITCH : 1),
                                  from + i64(i) * stride);
    });
  }

  DEVICE void fetch(Slot& slot, int k) const {
    if (by_pieces)
      copy<PIECE<Real>>(slot, k);
    else
      copy<1>(slot, k);
  }

  // Subtracts a square times the unknowns that it multiplies.
  template <class Known>
  DEVICE void subtract(Real (&x)[LINES], const Slot& slot, Known known) const {
    const int own = lane_index() ^ flip;
    if (by_rows)
      update(x, [&](int q) { return reinterpret_cast<const Quad*>(slot.cell + own * Slot::PITCH)[q]; }, known);
    else
      update(x, quads_by([&](int k) { return slot.cell[k * Slot::PITCH + own]; }), known);
  }

 private:
  // The warp copies WIDTH runs at a time.
  template <int WIDTH>
  DEVICE void copy(Slot& slot, int k) const {
    const int run = lane_index() / (32 / WIDTH), start = lane_index() % (32 / WIDTH) * WIDTH;
    const int runs = by_rows ? rows - run : start < rows ? 32 : 0;
    const Real* from = corner + 32 * k * triangle.across + run * stride + start * along - flip;
    Real* to = slot.cell + (run ^ flip) * Slot::PITCH + start;
#pragma unroll 8
    for (int i = 0; i < 32; i += WIDTH)
      copy_async_if<WIDTH * sizeof(Real)>(i < runs, to + i * Slot::PITCH, from + i64(i) * stride);
  }
};

// The courier reads a link at a time and a link ahead, since a read takes longer than the workers need for a square.
DEVICE void run_courier(const Arguments& args, Shared& shared, const Task& task) {
  Letter now[WARPS], next[WARPS];
  const auto read = [&](Letter(&letters)[WARPS], int k, int skipped) {
    each<WARPS>([&](int i) {
      if (i >= skipped) letters[i].read(task, args.n, task.sweep, 32 * (k + i) + lane_index());
    });
  };
  const int flip = Layout(args.triangle, args.n, task.sweep).flip;
  u32 patience = POLL_LIMIT;
  if (task.first > 0) read(next, 0, 0);
#pragma unroll 1
  for (int k = 0; k < task.first; k += WARPS) {
    each<WARPS>([&](int i) { now[i] = next[i]; });
    if (k + WARPS < task.first) read(next, k + WARPS, 0);
    each<WARPS>([&](int i) {
#pragma unroll 1
      for (; !now[i].is_whole() && patience > 0; --patience) read(now, k, i);
      each<LINES>([&](int l) { shared.unknown(l, (32 * i + lane_index()) ^ flip) = now[i].x[l]; });
      task.meet();
    });
  }
#pragma unroll 1
  for (int k = task.first; k < task.end; ++k) task.meet();
}

// The second sweep's right-hand sides: the first sweep's unknowns, from the other end.
DEVICE void take_over(Real (&x)[LINES], const Arguments& args, Shared& shared, const Task& task, int index) {
  const int n = args.n;
  if constexpr (CHAINED) {
    Letter letter;
    u32 patience = POLL_LIMIT;
#pragma unroll 1
    do letter.read(task, n, 0, n - 1 - index);
    while (!letter.is_whole() && --patience > 0);
    each<LINES>([&](int l) { x[l] = letter.x[l]; });
  } else {
    const int flip = Layout(args.triangle, n, 0).flip;
    each<LINES>([&](int l) { x[l] = shared.unknown(l, (n - 1 - index) ^ flip); });
    task.meet();
  }
}

// One warp's sweep.
DEVICE void run_worker(const Arguments& args, Shared& shared, const Task& task, int warp) {
  const int n = args.n, own = task.first + warp, index = 32 * own + lane_index(), clamped = min(index, n - 1);
  const Walk walk(Layout(args.triangle, n, task.sweep), task.matrix, n, 32 * own);
  Slot* ring = shared.slots + (CHAINED ? warp * (1 + STAGES) : warp * (warp + 1) / 2) + 1;
  Square& diagonal = ring[-1].diagonal;
  const Real pivot = args.unit ? 1 : __ldg(walk.triangle.at(task.matrix, clamped, clamped));
  Real x[LINES];
  each<LINES>([&](int l) {
    x[l] = task.sweep == 0 && l < task.lines ? __ldg(args.sides.at(task.matrix, task.line + l, clamped)) : 0;
  });
  walk.fetch_diagonal(diagonal, own);
  commit_copies();
#pragma unroll 1
  for (int k = 0; k < STAGES; ++k) {
    if (k < own) walk.fetch(ring[k], k);
    commit_copies();
  }
  const Real reciprocal = 1 / pivot;
  wait_for_groups<STAGES>();
  __syncwarp();
  const bool inverted = CHAINED && walk.rows >= 32 && invert_if_harmless(diagonal, reciprocal);
  if (task.sweep > 0) take_over(x, args, shared, task, clamped);

  const auto known = [&](int k) {
    return [&shared, k](int l, int q) { return shared.known[l][u32(k) % WARPS * 8 + q]; };
  };
  Real rest[LINES] = {};
#pragma unroll 1
  for (int k = 0, stage = 0; k < min(own, task.end); ++k, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_groups<STAGES - 1>();
    task.meet();
    walk.subtract(rest, ring[stage], known(k));
    each<LINES>([&](int l) { x[l] = carried(x[l], rest[l]); });
    __syncwarp();
    if (CHAINED && k + STAGES < own) walk.fetch(ring[stage], k + STAGES);
    commit_copies();
  }
  if (own >= task.end) return;  // it has met the others at every barrier

  if (inverted) {
    each<LINES>([&](int l) { shared.unknown(l, index) = x[l], x[l] = 0; });
    __syncwarp();
    update(x, diagonal.own_row<false>(), known(own));
    __syncwarp();
  } else {
    substitute<false>(x, diagonal, reciprocal);
  }
  each<LINES>([&](int l) {
    if (CHAINED && index < n)
      *task.mail(n, task.sweep, l, index) = is_blank(x[l]) ? Real(__uint_as_float(0x7fc00000)) : x[l];
    shared.unknown(l, index ^ walk.flip) = x[l];
  });
#pragma unroll 1
  for (int k = own; k < task.end; ++k) task.meet();
  each<LINES>([&](int l) {
    if (task.sweep + 1 == args.sweeps && index < n && l < task.lines)
      *args.result.at(task.matrix, task.line + l, index) = x[l];
  });
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + CHAINED), CHAINED               ? 3 - DOUBLE
                                                                     : DOUBLE || LINES > 1 ? 4
                                                                                           : 8)
    solve_vectors(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  u32 ticket = blockIdx.x;
  if constexpr (CHAINED) {
    if (threadIdx.x == 0) shared.ticket = atomicAdd(args.tickets, 1u) + 1;
    __syncthreads();
    ticket = shared.ticket;
  }
  const int warp = warp_index(), squares = (u32(args.n) + 31) / 32, links = (squares + WARPS - 1) / WARPS;
  const u32 parts = (args.lines + LINES - 1) / LINES, chains = u32(args.batch) * parts;
  const u32 chain = CHAINED ? ticket % chains : ticket, link = CHAINED ? ticket / chains : 0;
  Task task{chain / parts, u64(chain % parts) * LINES};
  task.lines = min(u64(LINES), args.lines - task.line);
  task.sweep = link >= links, task.first = WARPS * (link - task.sweep * links);
  task.mailbox = args.mailbox + chain * args.sweeps * LINES * args.n;
  task.end = min(task.first + WARPS, squares);
  if (CHAINED && warp == WARPS) return run_courier(args, shared, task);
#pragma unroll 1
  do run_worker(args, shared, task, warp);
  while (!CHAINED && ++task.sweep < args.sweeps);
}

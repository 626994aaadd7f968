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
#include "ptx/copy_groups.cuh"
#include "solve/square.cuh"

constexpr int WARPS = 4;

struct Shared {
  Quad known[LINES][WARPS * 8];  // the unknowns of square k are at 8 * (k % WARPS)
  u32 ticket;
  alignas(16) Square squares[1];  // for each warp, that on the diagonal and then a ring

  DEVICE Real& unknown(int line, u32 index) { return known[line][index / 4 % (WARPS * 8)].v[index % 4]; }
};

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

// Copies a warp's squares. Lanes lie along whichever way is contiguous in T.
struct Fetcher {
  const Real* first;   // this lane's entry of the first square
  int stride, across;  // to its next entry, and to the next column
  int rows;            // from the warp's first to the end of T
  bool by_rows;

  DEVICE Fetcher(const View& triangle, u64 matrix, int n, int top) : across(triangle.across), rows(n - top) {
    by_rows = across == 1 || across == -1;
    first = triangle.at(matrix, top, 0) + lane_index() * (by_rows ? across : int(triangle.down));
    stride = by_rows ? triangle.down : across;
  }

  // Of a square on the diagonal, only what lies below it.
  DEVICE void fetch(Square& square, int k, bool diagonal) const {
    const Real* from = first + i64(32 * k) * across;
    const int lane = lane_index();
    if (rows < 32 || diagonal) {
      const int begin = by_rows && diagonal ? lane + 1 : 0, end = by_rows        ? rows
                                                                  : lane >= rows ? 0
                                                                  : diagonal     ? lane
                                                                                 : 32;
      copy(square, from, [&](int i) { return begin <= i && i < end; });
    } else {
      copy(square, from, [](int) { return true; });
    }
  }

 private:
  template <class Wanted>
  DEVICE void copy(Square& square, const Real* from, Wanted wanted) const {
    const auto run = [&](Real* to, int step) {
      each<32>([&](int i) { copy_async_if<sizeof(Real)>(wanted(i), to + i * step, from + i64(i) * stride); });
    };
    if (by_rows)
      run(square.cell + lane_index(), Square::PITCH);
    else
      run(square.cell + lane_index() * Square::PITCH, 1);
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
  u32 patience = POLL_LIMIT;
  if (task.first > 0) read(next, 0, 0);
#pragma unroll 1
  for (int k = 0; k < task.first; k += WARPS) {
    each<WARPS>([&](int i) { now[i] = next[i]; });
    if (k + WARPS < task.first) read(next, k + WARPS, 0);
    each<WARPS>([&](int i) {
#pragma unroll 1
      for (; !now[i].is_whole() && patience > 0; --patience) read(now, k, i);
      each<LINES>([&](int l) { shared.unknown(l, 32 * i + lane_index()) = now[i].x[l]; });
      task.meet();
    });
  }
#pragma unroll 1
  for (int k = task.first; k < task.end; ++k) task.meet();
}

// The second sweep's right-hand sides: the first sweep's unknowns, from the other end.
DEVICE void take_over(Real (&x)[LINES], Shared& shared, const Task& task, int n, int index) {
  if constexpr (CHAINED) {
    Letter letter;
    u32 patience = POLL_LIMIT;
#pragma unroll 1
    do letter.read(task, n, 0, n - 1 - index);
    while (!letter.is_whole() && --patience > 0);
    each<LINES>([&](int l) { x[l] = letter.x[l]; });
  } else {
    each<LINES>([&](int l) { x[l] = shared.unknown(l, n - 1 - index); });
    task.meet();
  }
}

// One warp's sweep.
DEVICE void run_worker(const Arguments& args, Shared& shared, const Task& task, int warp) {
  const int n = args.n, own = task.first + warp, index = 32 * own + lane_index(), clamped = min(index, n - 1);
  View triangle = args.triangle;
  if (task.sweep > 0) triangle = {triangle.at(0, n - 1, n - 1), triangle.member, -triangle.across, -triangle.down};
  Square& diagonal = shared.squares[CHAINED ? warp * (1 + STAGES) : warp * (warp + 1) / 2];
  Square* ring = &diagonal + 1;
  const Real pivot = args.unit ? 1 : __ldg(triangle.at(task.matrix, clamped, clamped));
  Real x[LINES];
  each<LINES>([&](int l) {
    x[l] = task.sweep == 0 && l < task.lines ? __ldg(args.sides.at(task.matrix, task.line + l, clamped)) : 0;
  });
  const Fetcher fetcher(triangle, task.matrix, n, 32 * own);
#pragma unroll 1
  for (int k = -1; k < STAGES; ++k) {
    if (k < own) fetcher.fetch(ring[k], k < 0 ? own : k, k < 0);
    commit_copies();
  }
  const Real reciprocal = 1 / pivot;
  wait_for_groups<STAGES>();
  __syncwarp();
#ifdef NO_INVERSE
  const bool inverted = false;
#else
  const bool inverted = CHAINED && fetcher.rows >= 32 && invert_if_harmless(diagonal, reciprocal);
#endif
  if (task.sweep > 0) take_over(x, shared, task, n, clamped);

  const auto known = [&](int k) {
    return [&shared, k](int l, int q) { return shared.known[l][u32(k) % WARPS * 8 + q]; };
  };
#pragma unroll 1
  for (int k = 0, stage = 0; k < min(own, task.end); ++k, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_groups<STAGES - 1>();
    task.meet();
    update<false>(x, ring[stage], known(k));
    __syncwarp();
    if (CHAINED && k + STAGES < own) fetcher.fetch(ring[stage], k + STAGES, false);
    commit_copies();
  }
  if (own >= task.end) return;  // it has met the others at every barrier

  if (inverted) {
    each<LINES>([&](int l) { shared.unknown(l, index) = x[l], x[l] = 0; });
    __syncwarp();
    update<false>(x, diagonal, known(own));
    __syncwarp();
  } else {
    substitute<false>(x, diagonal, reciprocal);
  }
  each<LINES>([&](int l) {
    if (CHAINED && index < n)
      *task.mail(n, task.sweep, l, index) = is_blank(x[l]) ? Real(__uint_as_float(0x7fc00000)) : x[l];
    shared.unknown(l, index) = x[l];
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

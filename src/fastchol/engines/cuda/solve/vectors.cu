// A few lines at any n, bound by memory and by the chain of substitutions. Plain multiplications only.
//
// A lane owns one unknown of LINES lines, and a warp 32 unknowns. It walks along its rows of T in 32x32 squares, which
// it copies ahead. At each barrier, the block learns the next 32 unknowns: from the warp that has just reached its
// diagonal, or from an earlier block. `cholesky_solve` makes a second sweep, back through the transpose.
//
// Without CHAINED, n <= 128 and one block makes both sweeps. With it, blocks draw 128 unknowns of one sweep by ticket,
// in dependency order, and publish them in a mailbox that blank.cu has filled with ones. A fifth warp, the courier,
// polls the numbers themselves, so no fence or flag is on the chain.
//
// Compile-time parameters: LINES, CHAINED, DOUBLE.
#include "debug.cuh"
#include "ptx/copy_groups.cuh"
#include "solve/square.cuh"

constexpr int WARPS = 4, STAGES = DOUBLE ? 2 : 3;

struct Shared {
  Quad known[LINES][WARPS * 8];  // the unknowns of square k are at 8 * (k % WARPS)
  u32 ticket;
  Square squares[1];  // a ring for each warp

  DEVICE Real& unknown(int line, int index) { return known[line][index / 4 % (WARPS * 8)].v[index % 4]; }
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
  int sweep, first;  // its first square on the diagonal
  Real* mailbox;     // for its matrix and lines: n numbers for each sweep and line

  DEVICE volatile Real* mail(int n, int of_sweep, int line, int index) const {
    return mailbox + (of_sweep * LINES + line) * n + index;
  }
};

DEVICE bool is_blank(float x) { return __float_as_uint(x) == ~0u; }
DEVICE bool is_blank(double x) { return __double_as_longlong(x) == -1ll; }

// A warp's wait for one unknown of each line a lane. What never comes stays blank, which is a NaN.
struct Poll {
  Real x[LINES];
  u32 patience = POLL_LIMIT;

  DEVICE void look(const Task& task, int n, int sweep, int index) {
#pragma unroll
    for (int l = 0; l < LINES; ++l) x[l] = *task.mail(n, sweep, l, index);
  }

  // Follows a first `look`.
  DEVICE void await(const Task& task, int n, int sweep, int index) {
    for (; patience > 0; --patience) {
      bool missing = false;
#pragma unroll
      for (int l = 0; l < LINES; ++l) missing |= is_blank(x[l]);
      if (!__any_sync(ALL_LANES, missing)) return;
      look(task, n, sweep, index);
    }
  }
};

// Copies a warp's squares, without the diagonal and what lies past it. Lanes lie along whichever way is contiguous.
struct Fetcher {
  const Real* from;
  i64 stride, next;  // within a square, and to the next
  Square* ring;
  int top, rows, square = 0;
  bool by_rows;

  DEVICE Fetcher(const View& triangle, u64 matrix, int n, int top, Square* ring) : ring(ring), top(top), rows(n - top) {
    by_rows = triangle.across == 1 || triangle.across == -1;
    from = by_rows ? triangle.at(matrix, top, lane_index()) : triangle.at(matrix, top + lane_index(), 0);
    stride = by_rows ? triangle.down : triangle.across, next = 32 * triangle.across;
  }

  DEVICE void fetch() {
    const int lane = lane_index(), gap = top - 32 * square;
    if (gap >= 0 && rows > 0) {
      const int begin = by_rows ? max(lane + 1 - gap, 0) : 0, end = by_rows ? rows : lane < rows ? gap + lane : 0;
      const auto below = [](int bit) { return bit < 32 ? (1u << bit) - 1 : ~0u; };
      const u32 wanted = below(end) & ~below(begin);
      Real* to = ring[square % STAGES].cell + (by_rows ? lane : lane * Square::PITCH);
      const Real* source = from;
#pragma unroll
      for (int i = 0; i < 32; ++i, source += stride, to += by_rows ? Square::PITCH : 1)
        copy_async_if<sizeof(Real)>(wanted >> i & 1, to, source);
    }
    commit_copies();
    from += next, ++square;
  }
};

DEVICE void run_courier(const Arguments& args, Shared& shared, const Task& task, int end) {
  Poll poll;
  if (task.first > 0) poll.look(task, args.n, task.sweep, lane_index());
  for (int k = 0; k < end; ++k) {
    const int index = 32 * k + lane_index();
    if (k < task.first) {
      poll.await(task, args.n, task.sweep, index);
#pragma unroll
      for (int l = 0; l < LINES; ++l) shared.unknown(l, index) = poll.x[l];
      if (k + 1 < task.first) poll.look(task, args.n, task.sweep, index + 32);
    }
    __syncthreads();
  }
}

// One warp's sweep. The block ends with the square before `end`.
DEVICE void run_worker(const Arguments& args, Shared& shared, const Task& task, int warp, int end) {
  const int n = args.n, own = task.first + warp, index = 32 * own + lane_index(), clamped = min(index, n - 1);
  View triangle = args.triangle;
  if (task.sweep > 0) triangle = {triangle.at(0, n - 1, n - 1), triangle.member, -triangle.across, -triangle.down};
  Square* ring = shared.squares + warp * (CHAINED ? STAGES : min(STAGES, end));
  const Real diagonal = args.unit ? 1 : __ldg(triangle.at(task.matrix, clamped, clamped));
  Real x[LINES];
#pragma unroll
  for (int l = 0; l < LINES; ++l)
    x[l] = task.sweep == 0 && l < task.lines ? __ldg(args.sides.at(task.matrix, task.line + l, clamped)) : 0;
  Fetcher fetcher(triangle, task.matrix, n, 32 * own, ring);
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetcher.fetch();
  const Real reciprocal = 1 / diagonal;

  if (task.sweep > 0) {
    Poll poll;
    if constexpr (CHAINED) poll.look(task, n, 0, n - 1 - clamped), poll.await(task, n, 0, n - 1 - clamped);
#pragma unroll
    for (int l = 0; l < LINES; ++l) x[l] = CHAINED ? poll.x[l] : shared.unknown(l, n - 1 - clamped);
    if constexpr (!CHAINED) __syncthreads();
  }

#pragma unroll 1
  for (int k = 0; k < end; ++k) {
    wait_for_groups<STAGES - 1>();
    __syncwarp();
    if (k == own) {
      substitute<false>(x, ring[k % STAGES], reciprocal);
#pragma unroll
      for (int l = 0; l < LINES; ++l) {
        if (CHAINED && index < n) *task.mail(n, task.sweep, l, index) = is_blank(x[l]) ? -x[l] : x[l];
        shared.unknown(l, index) = x[l];
      }
    }
    __syncthreads();
    if (k >= own) continue;
    update<false>(x, ring[k % STAGES], [&](int l, int q) { return shared.known[l][k % WARPS * 8 + q]; });
    __syncwarp();
    fetcher.fetch();
  }
  if (task.sweep + 1 < args.sweeps || index >= n) return;
#pragma unroll
  for (int l = 0; l < LINES; ++l)
    if (l < task.lines) *args.result.at(task.matrix, task.line + l, index) = x[l];
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + CHAINED), CHAINED || DOUBLE || LINES > 1 ? 4 : 8)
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
  const int end = min(task.first + WARPS, squares);
  if (CHAINED && warp == WARPS) return run_courier(args, shared, task, end);
#pragma unroll 1
  do run_worker(args, shared, task, warp, end);
  while (!CHAINED && ++task.sweep < args.sweeps);
}

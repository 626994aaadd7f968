// One pass over the tiles, in one precision. dataflow.cu includes this once for each of its passes, in a namespace that
// defines SECOND. So these parts have no include guards, and each relies on those before it.
// clang-format off
#include "cholesky/variant.cuh"
#include "cholesky/task.cuh"
#include "cholesky/operands.cuh"
#include "cholesky/residence.cuh"
#include "cholesky/express.cuh"
#include "cholesky/turn.cuh"
#include "cholesky/timeline.cuh"
#include "cholesky/schedule.cuh"
#include "cholesky/guard.cuh"
#include "cholesky/auditor.cuh"
#include "cholesky/results.cuh"
#include "cholesky/early.cuh"
#include "cholesky/publisher.cuh"
#include "cholesky/fast_diagonal.cuh"
#include "cholesky/fast_solve.cuh"
#include "cholesky/finish.cuh"
#include "cholesky/abreast.cuh"
#include "cholesky/zeros.cuh"
#include "cholesky/herald.cuh"
#include "cholesky/issuer.cuh"
#include "cholesky/loader.cuh"
#include "cholesky/worker.cuh"
// clang-format on

// Registers that each worker's thread gets from the helpers: more where it holds two strips, or a strip and its sums.
constexpr bool CROWDED =
    !Variant::fast || Variant::express || Variant::abreast || (Variant::tall && (Variant::issued || FAST_BY_LANES));
constexpr bool PACKED = sizeof(Real) == 8 || (Numerics::IN_LAPS && Product::OPERANDS_IN_REGISTERS && !Variant::express);
constexpr int GIFT = PACKED ? 64 : CROWDED ? 56 : 40;

enum Helper { LOADER, HERALD, AUDITOR };
constexpr int RECEIVERS = WORKERS + 1 + Numerics::NEEDS_GUARD + Variant::issued;  // of a task: all but the loader

// While the first tickets are drawn, the workers send for the tiles with which the chains begin.
DEVICE void prefetch_first_tiles(const Arguments& args) {
  const u32 tile = blockIdx.x / u32(args.batch), line = threadIdx.x / 2;
  const Real* matrix = args.input + (blockIdx.x - tile * args.batch) * args.n * args.n;
  each<sizeof(Real) / 2>([&](int i) {
    const u32 place = (2 * i + threadIdx.x % 2) * L2_LINE / sizeof(Real);
    const u32 row = TILE * tile + (Variant::reads_columns ? place : line),
              column = Variant::reads_columns ? line : place;
    if (tile < 2 && column <= row && row < args.n)
      prefetch_to_l2(matrix + place_of<Variant::reads_columns, u64>(row, column, args.n));
  });
}

// The whole block calls this, and then each warp takes its role, in which it first meets the others.
DEVICE void set_up(const Arguments& args, int warp) {
  Shared& shared = memory_of_pass();
  if (Variant::express && !Variant::redo && !Variant::panels && warp < WORKERS) prefetch_first_tiles(args);
  for (auto& mailbox : shared.mailboxes) mailbox.init(warp, RECEIVERS);
  if (threadIdx.x == BLOCK_THREADS - 1)
    for (auto& mailbox : shared.mailboxes) mailbox.briefing.tallied.init(WORKERS);
  shared.ring.init(warp);
  fence_async_shared();
}

template <bool WORKER>
DEVICE void run_role(const Arguments& args, u32 members, int warp) {
  const Turn turn(args, memory_of_pass());
  if (WORKER || warp != WORKERS + LOADER) barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (WORKER) return run_worker(turn, members, Variant::issued ? reachable_strip(warp) : warp);
  const int helper = warp - WORKERS;
  if (helper == LOADER) run_loader<RingCursor>(turn, members);
  if (helper == HERALD) run_herald(turn, members);
  if (helper == AUDITOR && Numerics::NEEDS_GUARD) run_auditor(turn);
  if (Variant::issued && helper == ISSUER) run_issuer<Product, RingCursor>(turn);
}

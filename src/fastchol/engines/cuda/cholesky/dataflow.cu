// Any n and batch in one launch; the default for n > 256. Persistent blocks take 128x128 tiles by ticket, left-looking:
// a tile is read once, collects its updates in registers as their operands appear, and is written once.
//
// worker.cuh has the algorithm as the eight worker warps see it. The loader warp draws their tasks and brings their
// operands, the herald warp tells other blocks of their progress, and in fast precision the auditor warp judges the
// residual. variant.cuh lists the compile-time parameters.
//
// A JOINED build follows its fast pass with the redo of the flagged matrices, which saves an empty launch.
#include "cholesky/arguments.cuh"
#include "flow/mailbox.cuh"
#include "numerics/halves.cuh"
#include "numerics/row_squares.cuh"
#include "product/pairs.cuh"
#include "product/tensor_memory.cuh"
#include "product/warp.cuh"
#include "product/warpgroup.cuh"
#include "ptx/prefetch.cuh"
#include "tile/diagonal.cuh"
#include "tile/newton.cuh"
#include "tile/strip.cuh"

namespace first {
constexpr bool SECOND = false;
#include "cholesky/pass.cuh"
}  // namespace first

#if JOINED
namespace second {
constexpr bool SECOND = true;
#include "cholesky/pass.cuh"
}  // namespace second
static_assert(first::GIFT == second::GIFT);

// For every warp, once it has finished the first pass. Returns whether the second must follow.
DEVICE bool awaits_redo(const Arguments& args, int warp) {
  first::Shared& shared = first::memory_of_pass();
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (warp == WORKERS) {
    const bool flagged = leave_and_await_verdict(args.control);
    if (lane_index() == 0) shared.flagged = flagged;
  }
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  if (!__any_sync(ALL_LANES, shared.flagged)) return false;
  if (threadIdx.x == 0) {
    shared.ring.retire();
    for (auto& mailbox : shared.mailboxes) mailbox.retire(), mailbox.briefing.tallied.retire();
  }
  barrier_sync(WHOLE_BLOCK, BLOCK_THREADS);
  return true;
}
#endif

// The role is a parameter, since the two have different numbers of registers and must not share their code.
template <bool WORKER>
DEVICE void run_passes(const Arguments& args, u32 members, int warp) {
  if (!JOINED || args.passes & FIRST_PASS) first::run_role<WORKER>(args, members, warp);
#if JOINED
  if (args.passes == FIRST_PASS || (args.passes == BOTH_PASSES && !awaits_redo(args, warp))) return;
  members = load_relaxed(&args.control->redo_count);
  second::set_up(args, warp);
  second::run_role<WORKER>(args, members, warp);
#endif
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) cholesky_dataflow(const Arguments args) {
  const bool only_redo = JOINED ? args.passes == SECOND_PASS : REDO;
  const u32 members = only_redo ? args.control->redo_count : args.batch;
  if (members == 0) return;
  const int warp = warp_index();
  if (!JOINED || !only_redo) first::set_up(args, warp);
  take_role<first::GIFT>(
      warp, [&](int worker) INLINED { run_passes<true>(args, members, worker); },
      [&](int helper) INLINED { run_passes<false>(args, members, WORKERS + helper); });
}

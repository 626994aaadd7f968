// How a task passes through a block. The loader posts it, the workers report each step that they finish, and the herald
// tells other blocks of those, so that no worker stands at a fence. Two mailboxes take turns, so the loader can run one
// task ahead.
#pragma once
#include "flow/roles.cuh"
#include "tile/fragment.cuh"

// The workers report each step by its number, and before those, that their loads are under way.
enum Report { LOADS_ISSUED = TILE_STEPS, REPORT_COUNT };

template <class Task, class Briefing>
struct Mailbox {
  Task task;
  PhaseBarrier posted, briefed;        // by the loader: first the task, then the briefing
  PhaseBarrier reports[REPORT_COUNT];  // by the workers, each for every task
  PhaseBarrier published;              // by the herald
  PhaseBarrier vacated;                // by every lane of the warps that receive tasks
  Briefing briefing;

  // Every warp of the block sets up a share, since one warp can only do so a barrier at a time. A barrier of the block
  // must follow.
  DEVICE void init(int warp, int receivers) {
    if (lane_index() != 0) return;
    if (warp < REPORT_COUNT) reports[warp].init(32 * WORKERS);
    if (warp == REPORT_COUNT) posted.init(1), briefed.init(32);
    if (warp == REPORT_COUNT + 1) published.init(1), vacated.init(32 * receivers);
  }

  DEVICE void retire() {
    posted.retire(), briefed.retire(), published.retire(), vacated.retire();
    for (PhaseBarrier& report : reports) report.retire();
  }
};

// A warp's view of its block's current task. A Task has `exists()`, which is false once the tickets have run out.
template <class Task, class Briefing>
struct Turns {
  using Box = Mailbox<Task, Briefing>;

  Box (&mailboxes)[2];
  u32 count = 0;
  Task task;

  DEVICE Box& mailbox() const { return mailboxes[count % 2]; }
  DEVICE Briefing& briefing() const { return mailbox().briefing; }
  DEVICE void wait(PhaseBarrier& barrier) const { barrier.wait(parity()); }

  // For the loader, before it draws a task. Nobody else is sure to wait for every report, yet a barrier's next phase
  // may begin only after some thread has seen the last one end. They all have by now.
  DEVICE void await_vacancy() const {
    if (count < 2) return;
    mailbox().vacated.wait(parity() ^ 1);
#pragma unroll 1
    for (int i = 0; i < REPORT_COUNT; ++i) mailbox().reports[i].wait(parity() ^ 1);
  }

  DEVICE void post() const {
    if (lane_index() == 0) mailbox().task = task;
    warp_arrive(mailbox().posted);
  }

  // For the others: whether there is another task.
  DEVICE bool receive() {
    wait(mailbox().posted);
    task = mailbox().task;
    return task.exists();
  }

  DEVICE void vacate() {
    mailbox().vacated.arrive();
    ++count;
  }

  // For a worker, of all that it has done so far.
  DEVICE void report(int step) const {
    __syncwarp();
    mailbox().reports[step].arrive_32_times_if(lane_index() == 0);
    dawdle();
  }

  // The same where other workers wait for it. Racecheck follows the order only if every lane arrives.
  DEVICE void report_by_lanes(int step) const {
    mailbox().reports[step].arrive();
    dawdle();
  }

  // Makes the reports in which a worker has no part. Each lane says whether that holds for the one of its number.
  DEVICE void report_ahead(bool skipped) const {
    mailbox().reports[min(lane_index(), REPORT_COUNT - 1)].arrive_32_times_if(skipped);
  }

  // For the whole herald warp: calls `announce(steps done)` as the workers report, and skips counts that are already
  // out of date.
  template <class Announce>
  DEVICE void relay_steps(Announce announce) const {
    for (int done = 0; done < TILE_STEPS;) {
      wait(mailbox().reports[done++]);
      while (done < TILE_STEPS && !__any_sync(ALL_LANES, !mailbox().reports[done].passed(parity()))) ++done;
      announce(done);
    }
  }

 private:
  DEVICE u32 parity() const { return count / 2 % 2; }
};

#pragma once
#include "ptx/base.cuh"

inline void barrier_sync(int name, int threads) { machine::meet(name, threads, true); }
inline void barrier_arrive(int name, int threads) { machine::meet(name, threads, false); }

inline void barrier_arrive_if(bool wanted, int name, int threads) {
  if (wanted) barrier_arrive(name, threads);
}

struct alignas(8) PhaseBarrier {
  unsigned phase;  // its parity, plus twice the bytes that are expected and have not landed
  unsigned arrivals : 12, pending : 12;
  unsigned unseen : 1;  // no thread has yet seen the last phase end

  void init(int count) { phase = unseen = 0, arrivals = pending = count; }
  void retire() { pending = 0; }
  void settle() {
    if (pending == 0 && phase < 2) phase ^= 1, pending = arrivals, unseen = 1;
  }
  void land(u32 bytes) { phase -= 2 * bytes, settle(); }
  void arrive() { machine::note_arrival(this), arrive_unthreaded(); }
  void arrive_unthreaded() {  // by the hardware, on no thread's behalf
    machine::require(!unseen, "an arrival on a barrier whose last phase nobody waited for");
    machine::require(pending > 0, "too many arrivals in one phase"), --pending, settle();
  }
  void arrive_32_times_if(bool wanted) {
    if (wanted) pending -= 31, arrive();
  }
  bool passed(u32 parity) {
    if (phase % 2 == parity) return false;
    machine::fiber->last_passed = this;
    return unseen = 0, machine::fiber->met_at = ++machine::now, true;
  }
  void wait(u32 parity) {
    while (!passed(parity)) machine::sleep_while(phase, phase);
  }
};

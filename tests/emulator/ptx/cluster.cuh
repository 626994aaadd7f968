#pragma once
#include "ptx/barriers.cuh"

#define IN_PAIRS
inline const bool paired = machine::in_pairs = true;

inline void arrive_in_pair() { ++machine::block->pair->arrived; }

inline void wait_in_pair() {
  const unsigned& arrived = machine::block->pair->arrived;
  while (arrived < 64 * machine::block->warps.size()) machine::sleep_while(arrived, arrived);
}

inline void expect_bytes(PhaseBarrier& landed, u32 bytes) {
  machine::block->pair->awaited[shared_address(&landed)] = bytes, ++landed.copies, landed.arrive();
}

inline void send(uint4& to, const uint4& v, PhaseBarrier& landed) {
  const u32 place = shared_address(aligned(&to)), barrier = shared_address(&landed);
  const auto pair = machine::block->pair;
  machine::require(pair->awaited[barrier] >= 16, "more is sent than a barrier expects");
  machine::copies_in_flight.push_back([=] {
    if (!pair->second) return void(machine::fault = "a block ended before what was sent to it had landed");
    char* shared = reinterpret_cast<char*>(pair->second->shared.data());
    memcpy(shared + place, &v, 16);
    PhaseBarrier& theirs = *reinterpret_cast<PhaseBarrier*>(shared + barrier);
    if ((pair->awaited[barrier] -= 16) == 0) --theirs.copies, theirs.settle();
  });
}

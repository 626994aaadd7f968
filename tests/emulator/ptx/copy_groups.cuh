// Stands in for the engine's file of this name. A copy lands only when it is awaited.
#pragma once
#include "ptx/copies.cuh"

template <int BYTES>
void copy_async_if(bool wanted, void* to, const void* from) {
  if (wanted) memset(to, 0xff, BYTES), copy_async<BYTES>(to, from);
}

inline void commit_copies() { machine::commit_group(); }

template <int PENDING>
void wait_for_groups() {
  machine::finish_groups(PENDING);
}

// This folder stands in for the engine's ptx/, after the PTX manual. Asynchronous work happens as late as it may.
#pragma once
#include "builtins.h"

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE inline
#define INLINED
#define RARELY_CALLED inline

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(machine::block->shared.data());
}

inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - &shared_memory<char>(); }

inline u64 nanoseconds() {
  static u64 ticks;
  return ++ticks;
}

inline void pin(float&) {}
inline void pause_at_random() {}
template <int COUNT, bool MORE>
void set_registers() {}

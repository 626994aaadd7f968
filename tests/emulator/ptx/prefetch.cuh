#pragma once
#include "ptx/base.cuh"

inline void prefetch_to_l2(const void*) {}

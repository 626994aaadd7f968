// A hint for memory that will be read soon.
#pragma once
#include "ptx/base.cuh"

// The 128 bytes around that address.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#pragma once
#include "ptx/bfloat16.cuh"
#include "ptx/warpgroup.cuh"

inline void pin(uint4&) {}

template <bool BFLOAT, int ROWS, int PITCH, bool ADD, int SIGN = 1>
void warpgroup_mma_from_registers(float* d, const uint4& left, u32 right) {
  u32 rows[2][8];
  gather_rows(rows, machine::exchange(std::array<u32, 4>{left.x, left.y, left.z, left.w}));
  machine::fiber->open_group.push_back([=] {
    for (int i = 0; i < ROWS / 2; ++i) {
      const u32* core = &shared_memory<u32>() + 4 * right + i / 4 * PITCH / 4 + (threadIdx.x % 4 * 2 + i % 2) * 4;
      const u32 column[8] = {core[0], core[1], core[2], core[3], core[32], core[33], core[34], core[35]};
      const float start = ADD ? d[i] : 0;
      d[i] = BFLOAT ? bfloat16_sum(start, rows[i / 2 % 2], column) : tensor_sum(start, rows[i / 2 % 2], column, SIGN);
    }
  });
}

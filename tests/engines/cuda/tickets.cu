// Writes down the tasks that schedule.cuh hands out, as (matrix, row, column, height, width). Blank tickets leave NaN.
#include "cholesky/arguments.cuh"
#include "numerics/halves.cuh"
#include "numerics/row_squares.cuh"
#include "product/tensor_memory.cuh"
#include "product/warp.cuh"
#include "product/warpgroup.cuh"

constexpr bool SECOND = false;
// clang-format off
#include "cholesky/variant.cuh"
#include "cholesky/task.cuh"
#include "cholesky/schedule.cuh"
// clang-format on

extern "C" __global__ void list_tickets(const Arguments args) {
  Schedule schedule{args, u32(args.batch)};
  for (Task task; (task = schedule.draw()).matrix >= 0;) {
    float* entry = args.output + 5 * task.ticket;
    entry[0] = task.matrix, entry[1] = task.row, entry[2] = task.column;
    entry[3] = 1 + task.tall(), entry[4] = 1 + task.abreast();
  }
  depart(args, args.batch);
}

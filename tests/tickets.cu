// Writes down the tasks that protocol.cuh hands out, as (matrix, row, column).
#include "protocol.cuh"

extern "C" __global__ void list_tickets(const Arguments args) {
  for (Task task; (task = draw_task(args, args.batch)).matrix >= 0;) {
    float* entry = args.output + 3 * task.ticket;
    entry[0] = task.matrix, entry[1] = task.row, entry[2] = task.column;
  }
  depart(args, args.batch);
}

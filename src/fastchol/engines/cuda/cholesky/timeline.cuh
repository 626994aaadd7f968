// In a debug build, each task records when it reached these points. tools/timeline.py draws them.

enum Stamp { WHERE, STARTED, LOADED, ACCUMULATED, STEP, PUBLISHED = STEP + TILE_STEPS, FINISHED, STAMP_COUNT };

DEVICE void stamp(const Turn& turn, int event, bool here = true) {
  const Task& task = turn.task;
  if (Variant::stamps && here && lane_index() == 0)
    turn.args.stamps[u64(task.ticket) * STAMP_COUNT + event] =
        event == WHERE ? u64(task.tiles) << 48 | u64(blockIdx.x) << 32 | task.row << 16 | task.column : nanoseconds();
}

// With products in tensor memory, the issuer warp starts each task's as soon as the loader brings their operands.

// A template, so that only the variants which have an issuer compile it.
template <class Product, class RingCursor>
DEVICE void run_issuer(Turn turn) {
  if constexpr (Variant::issued) {
    const Task& task = turn.task;
    RingCursor cursor{turn.shared.ring};
    for (; turn.receive(); turn.vacate()) {
      const int steps = ring_steps_end(turn.args, task) - TILE_STEPS * int(turn.args.first);
      Product::issue(cursor, steps, task.diagonal(), 1 + task.tall());
    }
    cursor.close();
  }
}

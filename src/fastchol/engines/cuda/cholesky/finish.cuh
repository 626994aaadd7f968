// How the workers finish a task once it has all its updates: they factor a diagonal tile, and solve any other against
// the diagonal tile above it. Either way each step is published as soon as it is done.
#pragma once
#include "cholesky/guard.cuh"
#include "cholesky/timeline.cuh"

// What a worker carries through the steps of a task, besides its strips.
struct Accounts {
  Omitted omitted;
  Tally<Numerics> tally;
};

// One worker's listener in `factor_tile`.
struct DiagonalPublisher {
  static constexpr bool PUBLISHES = true;

  const Turn& turn;
  const TileStrip& strip;
  Tally<Numerics>& tally;
  int warp;
  bool wanted = has_readers(turn.args, turn.task);
  Slot* step = turn.operands(turn.task.row).diagonal_step(0);

  DEVICE void solved(int p, const Rounded& right) {
    if (wanted) publish(step[slot_of_strip(p, warp)], unmistakable(right));
    turn.report(p);
    step += slots_in_step(p);
  }

  DEVICE Entries factored() {
    Elimination<Numerics>& own = turn.shared.diagonal.eliminations[warp];
    stamp(turn, STEP + warp);
    if (wanted) publish(step[INVERSE], unmistakable(own.inverse()));
    __syncwarp();  // keeps the reads below from delaying that
    const Entries lower = own.lower();
    const Precise negated = Numerics::negated(Numerics::precise(lower));
    if (wanted) publish(step[PIVOT_FRAGMENT], unmistakable(negated));
    tally.offer(own, negated);
    turn.report(warp);
    return lower;
  }

  DEVICE void check(int p, const Entries& b, const Rounded& x) {
    tally.add<1>(turn, p, {b}, {x}, [&] { return tally.offered(turn.shared.diagonal.eliminations[p]); }, {strip});
  }

  DEVICE void keep(int p, const Entries& fragment, bool left) const {
    if (STASHES && wanted)
      each<Entries::PIECES>([&](int i) { stashed(p, i) = fragment.piece(i); });
    else
      strip.store(p, fragment, left);
  }

  DEVICE void empty_stash() const {
    if (!STASHES || !wanted) return;
    turn.wait(turn.mailbox().published);
#pragma unroll 1
    for (int p = 0; p <= warp; ++p) {
      Entries fragment;
      each<Entries::PIECES>([&](int i) { fragment.set_piece(i, stashed(p, i)); });
      strip.store(p, fragment, p < warp);
    }
  }

  // Warp 0 may get here while the others still read the inbox, so its part of the stash lies at the far end.
  DEVICE Piece<Real>& stashed(int p, int piece) const {
    return turn.shared.express.stash[triangle(WORKERS) - triangle(warp + 1) + p][piece][lane_index()];
  }
};

// Lowers the matrix's `info` to this tile's first failed pivot, if it has one. Zero stands for none.
DEVICE void note_failure(const Turn& turn, int rows) {
  const int failure = turn.shared.diagonal.first_failure(rows), order = TILE * turn.task.row + failure + 1;
  int* info = turn.args.info + turn.task.matrix;
  if (failure < rows && lane_index() == 0 && atomicCAS(info, 0, order) != 0) atomicMin(info, order);
  __syncwarp();
}

DEVICE void factor_diagonal(const Turn& turn, Entries (&fragments)[TILE_STEPS], const TileStrip& strip,
                            Accounts& accounts, int warp) {
  const int lane = lane_index(), rows = int(turn.args.n) - TILE * turn.task.row, warps = min(WORKERS, (rows + 15) / 16);
  // The steps that go on without this warp.
  if (lane < TILE_STEPS && (lane > warp || warp >= warps)) turn.mailbox().reports[lane].arrive();
  if (warp >= warps) return;
  const DiagonalPublisher publisher{turn, strip, accounts.tally, warp};
  factor_tile(fragments, accounts.omitted, turn.shared.diagonal, warp, warps, publisher);
  publisher.empty_stash();
  if (Variant::info && warp == warps - 1) note_failure(turn, min(rows, TILE));
  if constexpr (Numerics::NEEDS_GUARD) check_pivots(turn, warp, rows);
}

// Writes a solved fragment in plain rows too, for the product that updates later panels. That sums four steps at
// a time in the tensor cores, small terms best first, and early columns tend to be the largest: so each four are
// reversed.
DEVICE void export_to_planes(const Turn& turn, int tile_row, int warp, int p, const Rounded& left) {
  const u64 padded = TILE * turn.args.tiles(), pitch = 2 * padded, plane = padded * pitch;
  char* row = turn.args.planes + turn.task.member * Rounded::PARTS * plane +
              (TILE * tile_row + 16 * warp + Entries::row(0)) * pitch +
              2 * (TILE * turn.task.column + 16 * (p ^ 3) + Entries::column(0));
  each<Rounded::PARTS>([&](int i) {
    const uint4& part = left.parts[i];
    *reinterpret_cast<uint2*>(row + i * plane) = make_uint2(part.x, part.z);
    *reinterpret_cast<uint2*>(row + i * plane + 2 * pitch) = make_uint2(part.y, part.w);
  });
}

// The same in e4m3, and divided by 128 to fit its range.
DEVICE void export_in_eight_bits(const Turn& turn, int tile_row, int warp, int p, const Rounded& left) {
  const u64 padded = TILE * turn.args.tiles();
  char* row = turn.args.planes + (turn.task.member * padded + TILE * tile_row + 16 * warp + Entries::row(0)) * padded +
              TILE * turn.task.column + 16 * p + Entries::column(0);
  const Entries x = Numerics::value(left) * Real(0x1p-7);
  each<2>([&](int half) {
    *reinterpret_cast<u32*>(row + Entries::row_offset(half) * padded) =
        pack_e4m3(x.at(half, 0), x.at(half, 1), x.at(half, 2), x.at(half, 3));
  });
}

// The diagonal tile's steps as the loader brings them.
struct RingSteps {
  RingCursor& cursor;

  DEVICE const Slot* take(int) { return cursor.take().slots; }
  DEVICE void release() { cursor.release(); }
};

// `steps` is RingSteps or ExpressSteps.
template <int HEIGHT, class Steps>
DEVICE void solve_below(const Turn& turn, Entries (&fragments)[HEIGHT][TILE_STEPS], const TileStrip (&strips)[HEIGHT],
                        Accounts& accounts, int warp, Steps steps) {
  const Task& task = turn.task;
  // A diagonal tile that gets this one by express adds up for itself what the update omits.
  const bool saves_omitted = !on_chain(task) || task.row >= turn.args.end;
  Step* slabs[HEIGHT];
  each<HEIGHT>([&](int h) { slabs[h] = turn.operands(task.row + h).slabs(TILE_STEPS * task.column); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    Precise b[HEIGHT];
    Rounded left[HEIGHT];
    each<HEIGHT>([&](int h) { b[h] = Numerics::right_hand_side(fragments[h][0]); });
    const Slot* step = steps.take(p);
    const Precise inverse = load<Precise>(step[INVERSE]);
    const auto lower = [&] { return load<Precise>(step[PIVOT_FRAGMENT]); };
    each<HEIGHT>([&](int h) { left[h] = Numerics::rounded(Numerics::solve(fragments[h][0], b[h], inverse, lower)); });
    each<HEIGHT>([&](int h) { slabs[h]++->publish(warp, unmistakable(Numerics::flipped(left[h]))); });
    accounts.omitted.add(left[0]);
    if (p == TILE_STEPS - 1 && saves_omitted) accounts.omitted.save(turn.omitted_of(warp));
    turn.report(p);
    stamp(turn, STEP + p, warp == 0);
    Entries unsolved[HEIGHT];
    each<HEIGHT>([&](int h) { unsolved[h] = fragments[h][0]; });
    accounts.tally.add(turn, p, unsolved, left, lower, strips);
    advance<Numerics, HEIGHT>(fragments, TILE_STEPS - 1 - p, left, step + slot_of_strip(0, 1));
    steps.release();
    each<HEIGHT>([&](int h) {
      if (!Variant::panels || task.row + h < turn.args.end) return;
      if constexpr (Variant::eight_bits)
        export_in_eight_bits(turn, task.row + h, warp, p, left[h]);
      else
        export_to_planes(turn, task.row + h, warp, p, left[h]);
    });
    each<HEIGHT>([&](int h) { strips[h].store(p, Numerics::value(left[h]), true); });
  }
}

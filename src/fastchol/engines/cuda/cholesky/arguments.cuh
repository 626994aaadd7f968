// The arguments of a dataflow launch.
#pragma once
#include "cholesky/protocol.cuh"
#include "tile/fragment.cuh"

using Real = Either<DOUBLE, double, float>;

enum Passes { FIRST_PASS = 1, SECOND_PASS, BOTH_PASSES };

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  const Real* diagonals;  // in place only: a copy of the input's, which tasks still need when it has been overwritten
  char* operands;         // see operands.cuh
  u32* redo_list;
  char* notes;  // for each row of tiles: fast precision's ledger (guard.cuh), or full precision's LowSquares
  Control* control;
  char* planes;         // panels only: the factor's rows as scaled fp16, in one square plane for each part
  const char* updated;  // eight bits only: what the update has made of the panel, from its first row on (see loose.py)
  const Real* shifts;   // shifted builds only: one for each matrix
  u64* stamps;          // debug builds only
  u64 batch, n;
  u64 group;                    // how many matrices take turns in the ticket order
  u64 band;                     // how many columns of tiles go down the matrix together
  u64 calm;                     // from this column of tiles on the chain sets the pace, and every single tile hurries
  u64 paired;                   // only bands that start before this column have tasks of two tiles
  u64 late, writers;            // the zeros of so many columns of tiles are left to so many idle blocks (zeros.cuh)
  u64 discarded;                // how many matrices, from the first on, take their operands out of L2 when they finish
  u64 first, end;               // the launch's columns of tiles
  u64 tickets, second_tickets;  // for one matrix
  u64 passes;                   // of a joined build, the Passes to run

  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
};

// An operand is a fragment in the form that tensor cores multiply: some parts of 16 bytes in each lane. What the parts
// mean is up to the numerics; here they are only moved.
//
// Whatever is called `publish` or `peek` works on global memory, and the two may race with each other.
#pragma once
#include "ptx/memory.cuh"
#include "tile/fragment.cuh"

template <int COUNT>
struct Operand {
  static constexpr int PARTS = COUNT;
  uint4 parts[COUNT];
};

// Room for an operand of up to PARTS parts. A reader may take fewer parts than were written.
template <int PARTS>
struct StoredOperand {
  uint4 parts[PARTS][32];
};

// From shared memory.
template <class Wanted, int ROOM>
DEVICE Wanted load(const StoredOperand<ROOM>& stored) {
  Wanted operand;
  each<Wanted::PARTS>([&](int i) { operand.parts[i] = load_shared(stored.parts[i] + lane_index()); });
  return operand;
}

template <int ROOM, int PARTS>
DEVICE void store(StoredOperand<ROOM>& stored, const Operand<PARTS>& operand) {
  each<PARTS>([&](int i) { stored.parts[i][lane_index()] = operand.parts[i]; });
}

template <class Wanted, int ROOM>
DEVICE Wanted peek(const StoredOperand<ROOM>& stored) {
  Wanted operand;
  each<Wanted::PARTS>([&](int i) { operand.parts[i] = load_relaxed(stored.parts[i] + lane_index()); });
  return operand;
}

template <int ROOM, int PARTS>
DEVICE void publish(StoredOperand<ROOM>& stored, const Operand<PARTS>& operand) {
  each<PARTS>([&](int i) { store_relaxed(stored.parts[i] + lane_index(), operand.parts[i]); });
}

// One step of a tile, 128 rows by 16 columns, as right operands. Each strip's part is four 8x8 core matrices of fp16,
// which is the layout that wgmma reads.
template <int PARTS>
struct Slab {
  u32 words[PARTS][TILE_STEPS][4][32];

  DEVICE void publish(int strip, const Operand<PARTS>& right) {
    each<PARTS>([&](int i) {
      u32* word = words[i][strip][0] + lane_index();
      const uint4& part = right.parts[i];
      store_relaxed(word, part.x), store_relaxed(word + 32, part.y);
      store_relaxed(word + 64, part.z), store_relaxed(word + 96, part.w);
    });
  }

  // To shared memory.
  DEVICE void store(int strip, const Operand<PARTS>& right) {
    each<PARTS>([&](int i) {
      u32* word = words[i][strip][0] + lane_index();
      word[0] = right.parts[i].x, word[32] = right.parts[i].y, word[64] = right.parts[i].z, word[96] = right.parts[i].w;
    });
  }

  DEVICE Operand<PARTS> peek(int strip) const {
    Operand<PARTS> right;
    each<PARTS>([&](int i) {
      const u32* word = words[i][strip][0] + lane_index();
      right.parts[i] = {load_relaxed(word), load_relaxed(word + 32), load_relaxed(word + 64), load_relaxed(word + 96)};
    });
    return right;
  }

  // From shared memory, as a right operand or, for parts in fp16, a LEFT one.
  template <bool LEFT = false>
  DEVICE Operand<PARTS> load(int strip) const {
    const int lane = lane_index(), matrix = LEFT ? lane / 16 + lane / 8 % 2 * 2 : lane / 8;
    Operand<PARTS> operand;
    each<PARTS>([&](int i) { operand.parts[i] = load_matrices(&words[i][strip][matrix][lane % 8 * 4]); });
    return operand;
  }
};

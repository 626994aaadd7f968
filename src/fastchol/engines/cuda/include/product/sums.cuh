// Sums in Blackwell's tensor memory. One helper warp, the issuer, starts every product of its block, and the tensor
// cores add them up in a buffer there. The workers drain one buffer into registers while the next ones fill.
#pragma once
#include "flow/roles.cuh"
#include "ptx/copies.cuh"
#include "ptx/tensor_memory.cuh"
#include "tile/fragment.cuh"

constexpr int ISSUER = HELPERS - 1;  // among the helpers
constexpr int TENSOR_MEMORY_COLUMNS = 512;

// Row i of a tile is summed in lane i, and a warp reaches only two strips' lanes. This is the strip that it must hold.
DEVICE int reachable_strip(int warp) { return warp % 4 * 2 + warp / 4; }

enum OperandType { FP16, BFLOAT16 };

// A product of 128x16 by 128x16 transposed, summed in float32.
DEVICE constexpr u32 instruction_descriptor(OperandType type) {
  return 1 << 4 | type << 7 | type << 10 | TILE / 8 << 17 | TILE / 16 << 24;
}

// The operand at a place in shared memory, counted in 16 bytes: unswizzled 8x8 core matrices, 128 bytes apart along the
// depth and `pitch` bytes along the rows. Bit 46 is the version of the format.
DEVICE constexpr u64 shared_descriptor(u32 place, u32 pitch) {
  return u64(place + (128 / 16 << 16)) | u64(pitch / 16) << 32 | 1ull << 46;
}

DEVICE u32 place_of(const void* operand) { return (shared_address(operand) & 0x3ffff) / 16; }

// COUNT buffers of WIDTH columns each, from the first column on.
template <int COUNT, int COLUMNS>
struct SumBuffers {
  static constexpr int LENGTH = COUNT, WIDTH = COLUMNS;
  static_assert(LENGTH * WIDTH <= TENSOR_MEMORY_COLUMNS);

  PhaseBarrier summed[LENGTH], drained[LENGTH];
  u32 address;

  // Every warp of the block sets up a share. A barrier of the block must follow.
  DEVICE void init(int warp) {
    if (lane_index() == 0 && warp < LENGTH) summed[warp].init(1), drained[warp].init(WORKERS);
    __syncwarp();
    if (warp == WORKERS + ISSUER) allocate_tensor_memory(&address, TENSOR_MEMORY_COLUMNS);
    fence_tensor_memory_before_barrier();
  }
};

// A warp's place among the buffers. Every warp that uses them counts for itself.
template <class Buffers>
struct SumCursor {
  Buffers& buffers;
  u32 count = 0;

  // Of the next buffer, or of one so many further on.
  DEVICE u32 address(u32 ahead = 0) const {
    return buffers.address + (count + ahead) % Buffers::LENGTH * Buffers::WIDTH;
  }

  // For the issuer: the address of the next buffer, once the workers have drained it.
  DEVICE u32 claim() {
    buffers.drained[index()].wait(lap() ^ 1);
    fence_tensor_memory_after_barrier();
    return address();
  }

  // The workers get it when the products started so far are done.
  DEVICE void hand_over() {
    if (elected()) arrive_after_products(buffers.summed[index()]);
    ++count;
    dawdle();
  }

  // The issuer's last act.
  DEVICE void close() {
    for (int i = 0; i < Buffers::LENGTH; ++i, ++count) claim();
    __syncwarp();
    free_tensor_memory(buffers.address, TENSOR_MEMORY_COLUMNS);
  }

  // For the workers: calls `use(h, q, fragment)` for the sums of their strip in each of the next buffer's HEIGHT tiles.
  template <int HEIGHT, class Use>
  DEVICE void drain(int strip, Use use) {
    // Beside the strips of two tiles, the registers hold only a few fragments more.
    constexpr int AT_ONCE = HEIGHT == 1 ? TILE_STEPS : 2, LOADS = HEIGHT * TILE_STEPS / AT_ONCE;
    buffers.summed[index()].wait(lap());
    fence_tensor_memory_after_barrier();
    const u32 corner = address() + (16 * strip << 16);
    __syncwarp();
    each<LOADS>([&](int load) {
      const int first = AT_ONCE * load;
      Fragment<float> sums[AT_ONCE];
      each<AT_ONCE / 2>([&](int i) { load_tensor_memory(sums[2 * i].v, corner + 16 * (first + 2 * i)); });
      wait_for_tensor_memory_loads();
      each<8 * AT_ONCE>([&](int i) { pin(sums[i / 8].v[i % 8]); });
      if (load == LOADS - 1) {
        fence_tensor_memory_before_barrier();
        warp_arrive(buffers.drained[index()]);
      }
      each<AT_ONCE>([&](int i) { use((first + i) / TILE_STEPS, (first + i) % TILE_STEPS, sums[i]); });
    });
    ++count;
  }

 private:
  DEVICE u32 index() const { return count % Buffers::LENGTH; }
  DEVICE u32 lap() const { return count / Buffers::LENGTH % 2; }
};

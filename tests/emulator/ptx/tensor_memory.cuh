// Tensor memory and tcgen05, after section 9.7.16 of the PTX manual, for one block a product and 16-bit operands.
//
// A product reads its operands and writes its sums at a random time after it starts, and only products into the same
// sums keep their order. Each cell remembers when its last write and its last reads were handed on. A thread may touch
// the cell only if it has since passed a barrier and then a fence.
#pragma once
#include <map>
#include <utility>

#include "ptx/barriers.cuh"
#include "ptx/bfloat16.cuh"

namespace tensor_memory {

using machine::require;

constexpr u32 LANES = 128, COLUMNS = 512;
constexpr u64 NEVER = ~0ull;

// An asynchronous product, or a thread's store.
struct Write {
  const machine::Fiber* thread;
  u32 sums = ~0u, instruction = 0;  // of a product
  std::function<void()> work;       // empty once it is done
  u64 handed_on = NEVER;
};

struct Cell {
  u32 bits = ~0u;
  std::shared_ptr<Write> writer, multiplier;  // the last write, and the last product that took the cell as an operand
  u32 open_loads = 0;                         // that their threads have not waited for
  u32 unfenced_loads = 0;
  u64 loads_handed_on = 0;
};

struct Thread {
  u64 ordered_at = 0;  // when it passed the last barrier before its last fence
  std::vector<Cell*> open_loads, waited_loads;
  std::vector<std::shared_ptr<Write>> products, open_stores, waited_stores;
};

struct Memory : machine::Resource {
  std::vector<Cell> cells = std::vector<Cell>(LANES * COLUMNS);
  std::map<const machine::Fiber*, Thread> threads;
  std::map<u32, u32> allocations;  // their columns, by their first
  u32 last_size = COLUMNS, arrivals_under_way = 0;
  bool relinquished = false;

  const char* fault_at_exit() const override {
    if (arrivals_under_way) return "a block ended before an arrival that its products owe";
    return allocations.empty() ? nullptr : "a block ended without freeing its tensor memory";
  }
};

inline Memory& memory() {
  if (!machine::block->resource) machine::block->resource = std::make_unique<Memory>();
  return static_cast<Memory&>(*machine::block->resource);
}

inline Thread& thread() { return memory().threads[machine::fiber]; }

// The instructions that are `.sync.aligned`.
inline void require_whole_warp(u64 operands) {
  require(machine::exchange(operands)(0) == operands, "a warp's lanes disagree on an address in tensor memory");
}

inline Cell* corner_of(u32 address, u32 lanes, u32 columns) {
  const u32 lane = address >> 16, column = address & 0xffff;
  const auto holds = [&](auto each) { return each.first <= column && column + columns <= each.first + each.second; };
  require(lane + lanes <= LANES && std::ranges::any_of(memory().allocations, holds), "unallocated tensor memory");
  return &memory().cells[lane * COLUMNS + column];
}

// The same for a warp's load or store.
inline Cell* reachable_corner_of(u32 address, u32 lanes, u32 columns) {
  require_whole_warp(address);
  const u32 lane = address >> 16;
  require(lane / 32 == threadIdx.x / 32 % 4 && lane % lanes == 0, "a warp cannot reach these lanes of tensor memory");
  return corner_of(address, lanes, columns);
}

inline void require_after(const std::shared_ptr<Write>& earlier, const Thread& own) {
  if (!earlier) return;
  require(earlier->handed_on != NEVER, "tensor memory is used before an earlier product or store was handed on");
  require(earlier->handed_on < own.ordered_at, "tensor memory is used without a fence after the barrier");
}

inline void require_no_readers(const Cell& cell, const Thread& own) {
  require(!cell.open_loads, "tensor memory is overwritten before a load was waited for");
  require(!cell.unfenced_loads, "tensor memory is overwritten, but a load had no fence before the barrier");
  require(cell.loads_handed_on <= own.ordered_at, "tensor memory is overwritten without a fence after the barrier");
  require_after(cell.multiplier, own);
}

inline u32 load(Cell& cell, Thread& own) {
  require(cell.writer != nullptr, "tensor memory is read before it is written");
  require_after(cell.writer, own);
  ++cell.open_loads, ++cell.unfenced_loads, own.open_loads.push_back(&cell);
  return cell.bits;
}

// It takes effect when its thread waits for it.
inline void store(Cell& cell, u32 bits, Thread& own) {
  require_after(cell.writer, own), require_no_readers(cell, own);
  cell.writer = own.open_stores.emplace_back(new Write{machine::fiber, ~0u, 0, [=, &cell] { cell.bits = bits; }});
}

inline u32 field(u64 descriptor, int first, int bits) { return descriptor >> first & (1ull << bits) - 1; }

// Table 42 of the manual, for kind::f16.
struct Instruction {
  u32 rows, columns;
  bool bfloat16, negated;

  explicit Instruction(u32 bits)
      : rows(field(bits, 24, 5) << 4),
        columns(field(bits, 17, 6) << 3),
        bfloat16(field(bits, 7, 3)),
        negated(field(bits, 13, 1) != field(bits, 14, 1)) {
    require(!field(bits, 6, 1) && !field(bits, 23, 1) && !field(bits, 29, 1),
            "a reserved bit of an instruction descriptor");
    require(!field(bits, 0, 4) && !field(bits, 30, 2), "an instruction descriptor is sparse, saturating or shifted");
    require(field(bits, 7, 3) < 2 && field(bits, 7, 3) == field(bits, 10, 3),
            "an instruction descriptor's operand types");
    require((rows == 64 || rows == 128) && 8 <= columns && columns <= 256, "an instruction descriptor's shape");
    require(field(bits, 4, 2) == 1 && rows == 128 && !field(bits, 15, 2),
            "an instruction descriptor that is not emulated: sums must be float32 in 128 rows, and operands K-major");
  }
};

// Table 40, and the canonical K-major layout without swizzling.
struct SharedOperand {
  const char* start;
  u32 leading, stride;  // from a core matrix to the next along the depth, and along the rows

  SharedOperand(u64 bits, u32 rows)
      : start(&shared_memory<char>() + 16 * field(bits, 0, 14)),
        leading(16 * field(bits, 16, 14)),
        stride(16 * field(bits, 32, 14)) {
    require(field(bits, 46, 3) == 1 && !field(bits, 53, 8) && !field(bits, 14, 2) && !field(bits, 30, 2),
            "a fixed field of a shared memory descriptor");
    require(!field(bits, 49, 4) && !field(bits, 61, 3), "a shared memory descriptor that is not emulated: swizzled");
    require(machine::cell_of(half_of(rows - 1, 1)) < machine::block->shared.size() - 1,
            "an operand outside shared memory");
  }

  const char* half_of(u32 row, u32 half) const { return start + row / 8 * stride + row % 8 * 16 + half * leading; }
  void read(u32 row, u32 (&pairs)[8]) const {
    memcpy(pairs, half_of(row, 0), 16), memcpy(pairs + 4, half_of(row, 1), 16);
  }
};

template <class Read>
std::shared_ptr<Write> start_product(u32 sums, Read read_left, u64 right_descriptor, u32 instruction, bool add) {
  const Instruction kind(instruction);
  const SharedOperand right(right_descriptor, kind.columns);
  Cell* corner = corner_of(sums, kind.rows, kind.columns);
  Thread& own = thread();
  const auto product = std::make_shared<Write>(Write{machine::fiber, sums, instruction});
  std::shared_ptr<Write> previous;
  for (u32 row = 0; row < kind.rows; ++row)
    for (Cell* cell = corner + row * COLUMNS; cell < corner + row * COLUMNS + kind.columns; ++cell) {
      const Write* last = cell->writer.get();
      require(last || !add, "a product adds to sums that were never written");
      if (last && last->thread == machine::fiber && last->sums == sums && last->instruction == instruction) {
        if (!previous) previous = cell->writer;
      } else {
        require_after(cell->writer, own);
      }
      require_no_readers(*cell, own);
      cell->writer = product;
    }
  product->work = [=] {
    if (previous && previous->work) std::exchange(previous->work, {})();
    for (u32 row = 0; row < kind.rows; ++row) {
      u32 a[8], b[8];
      read_left(row, a);
      for (u32& pair : a) pair ^= kind.negated ? 0x80008000 : 0;
      for (u32 column = 0; column < kind.columns; ++column) {
        u32& bits = corner[row * COLUMNS + column].bits;
        right.read(column, b);
        const float start = add ? __uint_as_float(bits) : 0;
        bits = __float_as_uint(kind.bfloat16 ? bfloat16_sum(start, a, b) : tensor_sum(start, a, b));
      }
    }
  };
  own.products.push_back(product);
  machine::copies_in_flight.push_back([=] {
    if (product->work) std::exchange(product->work, {})();
  });
  return product;
}

}  // namespace tensor_memory

inline void allocate_tensor_memory(u32* address, u32 columns) {
  using namespace tensor_memory;
  require_whole_warp(columns);
  Memory& own = memory();
  if (threadIdx.x % 32 == 0) {
    require(32 <= columns && columns <= own.last_size && !(columns & columns - 1), "a wrong size of tensor memory");
    require(!own.relinquished, "tensor memory is allocated after the permit was given up");
    *address = COLUMNS - columns;  // nothing promises column 0
    own.allocations[*address] = own.last_size = columns, own.relinquished = true;
  }
  __syncwarp();
}

inline void free_tensor_memory(u32 address, u32 columns) {
  using namespace tensor_memory;
  require_whole_warp(u64(address) << 32 | columns);
  if (threadIdx.x % 32) return;
  require(memory().allocations.count(address) && memory().allocations[address] == columns,
          "freeing what was not allocated");
  for (const Cell& cell : memory().cells)
    require(!cell.open_loads && !(cell.writer && cell.writer->work), "tensor memory is freed while it is in use");
  memory().allocations.erase(address);
}

inline void fence_tensor_memory_before_barrier() {
  auto& own = tensor_memory::thread();
  for (auto* cell : std::exchange(own.waited_loads, {})) --cell->unfenced_loads, cell->loads_handed_on = ++machine::now;
  for (auto& store : std::exchange(own.waited_stores, {})) store->handed_on = ++machine::now;
}

inline void fence_tensor_memory_after_barrier() { tensor_memory::thread().ordered_at = machine::fiber->met_at; }

inline void tensor_memory_mma(u32 sums, u64 left, u64 right, u32 instruction, bool add) {
  using namespace tensor_memory;
  const SharedOperand operand(left, Instruction(instruction).rows);
  start_product(sums, [=](u32 row, u32(&pairs)[8]) { operand.read(row, pairs); }, right, instruction, add);
}

inline void tensor_memory_mma_on_stored(u32 sums, u32 left, u64 right, u32 instruction, bool add) {
  using namespace tensor_memory;
  Cell* corner = corner_of(left, LANES, 8);
  const auto read = [=](u32 row, u32(&pairs)[8]) {
    for (int k = 0; k < 8; ++k) pairs[k] = corner[row * COLUMNS + k].bits;
  };
  const auto product = start_product(sums, read, right, instruction, add);
  const Thread& own = thread();
  for (u32 i = 0; i < 8 * LANES; ++i) {
    Cell& cell = corner[i / 8 * COLUMNS + i % 8];
    require(cell.writer != nullptr, "tensor memory is read before it is written");
    require_after(cell.writer, own), cell.multiplier = product;
  }
}

inline void arrive_after_products(PhaseBarrier& barrier) {
  using namespace tensor_memory;
  Memory& own = memory();
  std::erase_if(thread().products, [](auto& product) { return product->handed_on != NEVER; });
  ++own.arrivals_under_way;
  machine::copies_in_flight.push_back([products = thread().products, &own, &barrier] {
    for (auto& product : products) {
      if (product->work) std::exchange(product->work, {})();
      product->handed_on = std::min<u64>(product->handed_on, ++machine::now);
    }
    --own.arrivals_under_way;
    if (barrier.unseen || !barrier.pending)
      machine::fault = "products arrive on a barrier that does not expect them";
    else
      barrier.arrive_unthreaded();
  });
}

// The shape 16x256b, four times.
inline void load_tensor_memory(float* d, u32 address) {
  using namespace tensor_memory;
  Cell* corner = reachable_corner_of(address, 16, 32) + threadIdx.x % 32 / 4 * COLUMNS + threadIdx.x % 4 * 2;
  Thread& own = thread();
  for (int i = 0; i < 16; ++i) d[i] = __uint_as_float(load(corner[i / 2 % 2 * 8 * COLUMNS + i / 4 * 8 + i % 2], own));
}

inline void wait_for_tensor_memory_loads() {
  auto& own = tensor_memory::thread();
  for (auto* cell : std::exchange(own.open_loads, {})) --cell->open_loads, own.waited_loads.push_back(cell);
  __syncwarp();
}

// The shape 16x128b, twice.
inline void store_tensor_memory(u32 address, const uint4& left) {
  using namespace tensor_memory;
  Cell* corner = reachable_corner_of(address, 16, 8) + threadIdx.x % 32 / 4 * COLUMNS + threadIdx.x % 4;
  const u32 words[4] = {left.x, left.y, left.z, left.w};
  for (int i = 0; i < 4; ++i) store(corner[i % 2 * 8 * COLUMNS + i / 2 * 4], words[i], thread());
}

inline void wait_for_tensor_memory_stores() {
  auto& own = tensor_memory::thread();
  for (auto& store : std::exchange(own.open_stores, {}))
    std::exchange(store->work, {})(), own.waited_stores.push_back(store);
  __syncwarp();
}

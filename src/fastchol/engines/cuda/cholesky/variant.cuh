// The variant of dataflow.cu that is being compiled. Its plan sets these macros. A SECOND pass is a redo.

using Numerics = Either<DOUBLE, LongRowNumerics, Either<FAST && !SECOND, FastNumerics, FullNumerics<FOUR_PRODUCTS>>>;
using Product = Either<TENSOR_MEMORY, TensorMemoryProduct<Numerics>,
                       Either<WARPGROUPS, WarpgroupProduct<Numerics>, WarpProduct<Numerics>>>;

struct Variant {
  static constexpr bool fast = FAST && !SECOND;        // single fp16 products, under a guard
  static constexpr bool redo = REDO || SECOND;         // only the matrices on the redo list
  static constexpr bool joined = JOINED;               // the launch may have both passes
  static constexpr bool shifted = SHIFTED;             // the caller's shift is added to each matrix's diagonal
  static constexpr bool panels = PANELS;               // only some columns of tiles
  static constexpr bool planes = PLANES;               // which also go to the planes (results.cuh)
  static constexpr bool express = EXPRESS;             // a shorter pivot chain (express.cuh)
  static constexpr bool tall = TALL && !SECOND;        // tasks of two tiles, one below the other (schedule.cuh)
  static constexpr bool abreast = ABREAST && !SECOND;  // or side by side
  static constexpr bool resident = RESIDENT;           // a block takes a whole matrix (residence.cuh)
  static constexpr bool aligned = ALIGNED;             // rows start on 16 bytes
  static constexpr bool stamps = STAMPS && !SECOND;    // record a timeline (timeline.cuh)
  // As in flags.py.
  static constexpr bool info = INFO, reads_columns = READS_COLUMNS, writes_columns = WRITES_COLUMNS,
                        in_place = IN_PLACE;
  static constexpr int stages = SECOND ? SECOND_STAGES : STAGES;  // the ring's length
  static constexpr int shared_bytes = SHARED_BYTES;
  static constexpr bool issued = TENSOR_MEMORY;   // a helper warp starts the products (issuer.cuh)
  static constexpr bool eight_bits = EIGHT_BITS;  // the plane of a fast panel is in e4m3
};

using Entries = Fragment<Real>;
using Rounded = Numerics::Rounded;
using Precise = Numerics::Precise;
using Omitted = Numerics::Omitted;

constexpr bool FAST_BY_LANES = Variant::fast && Product::OPERANDS_IN_REGISTERS;  // that is, by mma.sync
constexpr int TALLEST = 1 + Variant::tall, WIDEST = 1 + Variant::abreast, MOST_TILES = TALLEST * WIDEST;
static_assert(MOST_TILES <= 1 + Variant::fast, "only fast precision has the registers for two tiles");

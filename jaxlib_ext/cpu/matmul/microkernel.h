// A microkernel multiplies one tile of a product c = a b: a few rows by a few columns, whose sums
// stay in registers for the whole depth, the axis that a and b share. This file is the contract
// between the driver in multiply.h, which knows no microkernel, and the microkernels in kernels/.
#pragma once

#include "jaxlib_ext/cpu/matmul/matrix.h"
#include "jaxlib_ext/cpu/runtime/features.h"
#include "jaxlib_ext/cpu/simd/prefetch.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext::JAX_EXT_ISA {

// How a microkernel expects b to lie in memory.
enum class Layout {
  kRows,      // Where the caller has it, with a row for each step of depth.
  kColumns,   // Where the caller has it, transposed: each column is contiguous.
  kPadded,    // As rows of T in scratch memory. Both operands say how many of their bits count.
  kPacked,    // As the microkernel's own `pack_b` writes it, and a as its `pack_a` does.
  kPrepared,  // In the stored format of ffi/prepared.h.
};

using TypeSet = uint32_t;
constexpr TypeSet SetOf(Type type) { return 1u << static_cast<int>(type); }
constexpr TypeSet kFloatingTypes =
    SetOf(Type::kFloat32) | SetOf(Type::kBfloat16) | SetOf(Type::kFloat16);

// How many significant bits of each operand a product in float32 must keep. A microkernel that
// splits its operands into bfloat16 pieces takes a piece for every 8. The others keep all.
struct SignificantBits {
  int a = 24, b = 24;
};
constexpr int BitsOf(Type type) {
  return type == Type::kBfloat16 ? 8 : type == Type::kFloat16 ? 11 : 24;
}
// Of an operand that was computed, such as attention's weights, for a result of this type. Rounding
// it to a 16-bit result's own precision would exceed the error allowed.
constexpr int BitsFor(Type result) { return result == Type::kBfloat16 ? 16 : 24; }

// A microkernel's work: some tiles of one size, one below another, over one block of b.
// Each computes c = (a b) scales + addend addend_scales. The last three may be null.
template <class T>
struct Tiles {
  int64_t count, height, depth;
  int64_t width;  // In columns: a whole number of the microkernel's groups.
  Range wanted;   // Those of the columns that the product has.

  Strided<const T> a;
  // The group of columns that starts at j has its step k at b + j column_bytes + k step_bytes.
  const char* b;
  int64_t column_bytes, step_bytes;
  int64_t tile_bytes;  // From one tile's b to the next one's. It is 0 where they share it.
  const T* scales;     // One for each of the `width` columns.
  SignificantBits bits;
  // For Layout::kPrepared: the whole of b, and where the block starts in it.
  const PreparedMatrix* prepared;
  int64_t first_column, first_step;

  // These start at the first wanted column.
  Strided<T> c;
  Rows<const T> addend;
  const T* addend_scales;

  Prefetcher* prefetcher;   // May be null.
  int64_t prefetch_period;  // In steps of depth.
  int64_t prefetch_bytes;   // For each period.
  int64_t prefetch_stride;  // Between the groups of a prepared b, which are fetched side by side.

  JAX_EXT_INLINE void SkipRows(int64_t rows) {
    a.data += rows * a.row_stride;
    c.data += rows * c.row_stride;
    if (addend.data) addend.data += rows * addend.stride;
  }
};

// After how many steps, a power of two up to 16, a tile has read at least `bytes` bytes.
constexpr int64_t PrefetchPeriod(int64_t step_bytes, int64_t bytes) {
  int64_t period = 1;
  while (period < 16 && period * step_bytes < bytes) period *= 2;
  return period;
}

constexpr int kTallestTile = 8;

// The shapes of tile that a microkernel has.
struct TileSizes {
  int64_t group;       // A tile's width is a multiple of this many columns, a power of two.
  int tallest;         // The most rows. Taller tiles make fewer passes over b.
  int fastest_height;  // The rows of the tile that is best when there are many.
  // The most groups in a tile of each height, from 1 up. Short tiles must be wide, to have enough
  // sums to hide the latency of a multiply-add.
  int64_t widest[kTallestTile];
};

// How a microkernel wants its operands: both for Layout::kPacked, and a for Layout::kPrepared. They
// are arrays of words of the size of T. A word holds some consecutive steps of depth, and counts as
// one step.
template <class T>
struct Packing {
  int steps_in_word = 1;
  // Each takes a stored row for each row of a, or for each column of b. The scale must be a power
  // of two, or 0, unless a word is a T.
  void (*pack_a)(StoredRows from, Rows<T> to) = nullptr;
  void (*pack_b)(StoredRows from, Rows<T> to, T scale) = nullptr;
  // This takes a stored row for each step of depth, of b or of a transposed a.
  void (*pack_steps)(StoredRows from, Rows<T> to) = nullptr;
};

// T is the type of the sums.
template <class T>
struct Microkernel {
  Features features;  // Those that it needs beyond its build's.
  TypeSet a_types, b_types;
  Layout layout;
  TileSizes sizes;
  void (*multiply)(const Tiles<T>&);
  Packing<T> packing = {};

  // For a narrow b that many tiles will read. `widen` converts the block once, into scratch, and
  // points the tiles there. The microkernel `widened`, which has the same sizes, then multiplies.
  void (*widen)(Tiles<T>&, T* scratch) = nullptr;
  const Microkernel* widened = nullptr;

  // For a prepared b. It may name a microkernel that gives the same bits, and suits the call
  // better.
  const Microkernel* (*substitute)(int64_t rows, const PreparedFormat&) = nullptr;
  // If so, steps of zeros before the first change no bit. AMX sums groups of steps at once.
  bool sums_step_by_step = true;
};

// The first microkernel in the table that takes these operands and has its features enabled. There
// is one for any floating types that widen to T, except that only kPacked and kPrepared take an a
// of another type than T. kPrepared is for float alone. It takes the integer types of its format
// too, and with those of version 2 an a of int8. Microkernels that need a feature in `without` are
// passed over.
template <class T>
const Microkernel<T>& FindMicrokernel(Layout layout, Type b_type, Type a_type = kTypeOf<T>,
                                      Features without = 0);

}  // namespace jax_ext::JAX_EXT_ISA

// The driver that every matrix product goes through.
//
// It cuts b into panels of columns, and each panel into blocks of depth. For each block it cuts the
// rows of a into tiles, and hands them to a microkernel. A block thus stays in cache while all the
// rows pass over it.
#pragma once

#include "jaxlib_ext/cpu/matmul/microkernel.h"

namespace jax_ext::JAX_EXT_ISA {

// The tile that multiply-adds on whole vectors run fastest in. Callers size their own blocks in
// multiples of it.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters / 8;
template <class T>
constexpr int kPanelWidth = kPanelVectors * kLanes<T>;

// The matrix b of a product, with the microkernel that reads it.
template <class T>
struct RightOperand {
  const Microkernel<T>* kernel;
  const char* data;
  int64_t depth;
  Range columns;                     // Those to multiply by.
  int64_t column_bytes, step_bytes;  // As in Tiles.
  const T* scales = nullptr;         // What multiplies each column, the padding included.
  SignificantBits bits = {};

  const PreparedMatrix* prepared = nullptr;  // What b is part of, for Layout::kPrepared.

  // A b that is read in place may be several matrices, such as one for each head. Each multiplies
  // its own rows of a, which follow those of the one before, as do its rows of c.
  int64_t matrices = 1, matrix_bytes = 0;

  // If not 0, b lies in panels of up to this many columns, each row-major, as panels.h packs them.
  // `step_bytes` is then that of a single column.
  int64_t panel_width = 0;
  int64_t depth_block = INT64_MAX;  // The most steps that are summed before c is updated.
  bool descending = false;          // Whether to start with the last columns.
  T* scratch = nullptr;             // For a block, if the microkernel is to widen it.
};

// A b in scratch memory, `vectors` vectors wide. It holds T, or what `kernel` has packed.
template <class T>
JAX_EXT_INLINE RightOperand<T> PaddedRows(const Microkernel<T>& kernel, const T* data,
                                          int64_t stride, int64_t depth, int64_t vectors) {
  constexpr int64_t kSize = sizeof(T);
  const char* bytes = reinterpret_cast<const char*>(data);
  return {&kernel, bytes, depth, {0, vectors * kLanes<T>}, kSize, stride * kSize};
}
template <class T>
JAX_EXT_INLINE RightOperand<T> PaddedRows(const T* data, int64_t stride, int64_t depth,
                                          int64_t vectors) {
  return PaddedRows(FindMicrokernel<T>(Layout::kRows, kTypeOf<T>), data, stride, depth, vectors);
}

// For PaddedRows, where the product is large enough to repay splitting both operands for AMX.
template <class T>
JAX_EXT_INLINE const Microkernel<T>& PaddedKernel() {
  return FindMicrokernel<T>(Layout::kPadded, kTypeOf<T>);
}

// These two read evenly spaced rows where the caller stored them, in any floating type. That is
// faster than packing when a has few rows. With the first, the rows of c must be padded.
template <class T>
JAX_EXT_INLINE RightOperand<T> InPlace(const StoredRows& rows) {
  const Microkernel<T>& kernel = FindMicrokernel<T>(Layout::kRows, rows.type);
  return {&kernel, rows.first, rows.count, {0, rows.width}, SizeOf(rows.type), rows.stride_bytes};
}
// The rows of a must be padded with zeros, and c is overwritten.
template <class T>
JAX_EXT_INLINE RightOperand<T> TransposedInPlace(const StoredRows& rows) {
  const Microkernel<T>& kernel = FindMicrokernel<T>(Layout::kColumns, rows.type);
  return {&kernel, rows.first, rows.width, {0, rows.count}, rows.stride_bytes, SizeOf(rows.type)};
}

// Where a product goes. It starts at the first of b's columns.
template <class T>
struct Destination {
  Strided<T> c;  // Its columns must be contiguous, unless b is transposed.
  Update update = Update::kOverwrite;
  const T* rescale = nullptr;  // What first multiplies each column of what is added to.
  Rows<const T> addend = {};   // With kOverwrite, what is added. A bias has a stride of 0.
};

// What a product asks the memory for while it runs.
struct Prefetch {
  enum class Kind {
    kNothing,
    kInBackground,  // What `prefetcher` lists, at a rate that does not hold up the arithmetic.
    kAsFastAsRead,  // The same, as fast as b is read: for products that wait for memory.
    kNextBlock,     // The part of b that comes next, if b lies in panels.
    kOneStream,     // The same, and b is read one group of columns after another.
  };

  static Prefetch InBackground(Prefetcher& listed) { return {Kind::kInBackground, &listed}; }
  static Prefetch AsFastAsRead(Prefetcher& listed) { return {Kind::kAsFastAsRead, &listed}; }
  static Prefetch NextBlock() { return {Kind::kNextBlock}; }

  Kind kind = Kind::kNothing;
  Prefetcher* prefetcher = nullptr;
};

// c = a b, or c += a b, with `rows` rows for each matrix of b. The bits of an element depend only
// on its row of a and its column of b, and not on the other sizes, so callers may divide a product
// between threads as they like.
template <class T>
void Multiply(int64_t rows, const Strided<const T>& a, const RightOperand<T>& b,
              const Destination<T>& to, const Prefetch& prefetch = {});

// Whether so many rows repay widening each block of b once, and so need its `scratch`.
template <class T>
bool WidensInScratch(const Microkernel<T>& kernel, int64_t rows) {
  return kernel.widen && rows > 2 * kernel.sizes.tallest;
}

// The most columns in a panel that suits products with this many rows.
int64_t PanelWidthFor(const TileSizes& sizes, int64_t rows);

// The width of the next panel, when `left` columns are left. The last two panels share their
// columns, because a very narrow one would have too few sums to hide their latency.
JAX_EXT_INLINE int64_t NextPanelWidth(int64_t left, int64_t widest, int64_t group) {
  return left <= widest ? left : Min(widest, (left / 2 + group - 1) & -group);
}

}  // namespace jax_ext::JAX_EXT_ISA

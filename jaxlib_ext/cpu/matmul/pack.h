// Moves rows between the caller's buffers, in any stored type, and the padded matrices that
// products work on.
#pragma once

#include "jaxlib_ext/cpu/simd/storage.h"
#include "jaxlib_ext/ffi/tensor.h"

namespace jax_ext::JAX_EXT_ISA {

// A matrix that is read one element at a time, so that either axis may be the contiguous one.
template <class T>
struct Scalars {
  const T* data;
  int64_t row_stride, column_stride;
};

// A matrix whose rows are padded to whole vectors.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

enum class Update { kOverwrite, kAdd };

// Rows in a caller's buffer: listed one by one in `starts`, or else evenly spaced from `first`.
// A null start reads as zeros and is not written.
struct StoredRows {
  Type type;
  int64_t count, width;
  char* first;
  int64_t stride_bytes;
  char* const* starts = nullptr;
  int64_t offset_bytes = 0;  // Added to each listed start.

  char* operator[](int64_t row) const {
    if (!starts) return first + row * stride_bytes;
    return starts[row] ? starts[row] + offset_bytes : nullptr;
  }

  void Zero() const {
    for (int64_t row = 0; row < count && width > 0; ++row)
      std::memset((*this)[row], 0, width * SizeOf(type));
  }

  StoredRows Block(Range rows, Range columns) const {
    const int64_t skipped = columns.begin * SizeOf(type);
    if (!starts)
      return {type, rows.size(), columns.size(), (*this)[rows.begin] + skipped, stride_bytes};
    return {type, rows.size(),         columns.size(),        nullptr,
            0,    starts + rows.begin, offset_bytes + skipped};
  }
};

inline StoredRows ListedRows(Type type, int64_t count, int64_t width, char* const* starts) {
  return {type, count, width, nullptr, 0, starts};
}

// Rows of our own, to be read as a caller's would.
template <class T>
StoredRows AsStored(Rows<const T> rows, int64_t count, int64_t width) {
  char* first = reinterpret_cast<char*>(const_cast<T*>(rows.data));
  return {kTypeOf<T>, count, width, first, rows.stride * int64_t{sizeof(T)}};
}

template <class T>
constexpr int64_t VectorsIn(int64_t width) {
  return CeilDiv(width, kLanes<T>);
}
template <class T>
constexpr int64_t Padded(int64_t width) {
  return RoundUp(width, kLanes<T>);
}

// A stride of an odd number of cache lines, so that a column spreads over all of a cache's sets.
template <class T>
constexpr int64_t Skewed(int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (CeilDiv(width, kLine) | 1) * kLine;
}

template <class T>
struct Pack {
  // to[row][column] = scale * from[row][column], padded with zeros. Returns whether all are finite.
  static bool Copy(StoredRows from, Rows<T> to, T scale = 1);
  // to[column][row] = scale * from[row][column], padded with zeros. `from` may also be boolean.
  static void Transposed(StoredRows from, Rows<T> to, T scale = 1);

  // The inverses. Rows are visited in order, so kAdd sums those that share a start.
  static void CopyBack(Rows<const T> from, StoredRows to, Update update, T scale = 1);
  static void TransposedBack(Rows<const T> from, StoredRows to, Update update, T scale = 1);
};

// Copies `count` elements, a whole number of vectors, with zeros for those that are not finite.
template <class T>
void CopyFinite(const T* from, T* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    const Vector<T> value = Load(from + i);
    Store(to + i, value - value == 0 ? value : Vector<T>{});
  }
}

template <class T>
void Fill(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

}  // namespace jax_ext::JAX_EXT_ISA

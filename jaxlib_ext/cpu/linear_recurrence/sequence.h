// What the kernels of the linear recurrences share: one sequence's steps.
#pragma once

#include "jaxlib_ext/cpu/linear_recurrence/kernels.h"
#include "jaxlib_ext/cpu/matmul/multiply.h"
#include "jaxlib_ext/cpu/matmul/pack.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"
#include "jaxlib_ext/cpu/simd/math.h"
#include "jaxlib_ext/cpu/simd/shuffle.h"

namespace jax_ext::JAX_EXT_ISA {

// Steps are staged this many at a time. The backward pass keeps one state for each such chunk.
constexpr int64_t kChunk = 16;

class Sequence {
 public:
  Sequence() = default;
  Sequence(const Recurrence& p, int64_t example)
      : length(p.lengths ? Clamp(p.lengths.Select(p.batch, example).Element<int32_t>(), 0, p.steps)
                         : p.steps),
        p_(&p),
        example_(example),
        resets_(Of(p.resets)) {}

  Slice Of(const Tensor& tensor) const { return tensor.Select(p_->batch, example_); }
  bool IsReset(int64_t time) const { return resets_.data && time < length && *resets_.At(time); }
  Range Padding() const { return {length, p_->steps}; }

  int64_t length;

 private:
  const Recurrence* p_;
  int64_t example_;
  Slice resets_;
};

// A (T, width) or (T, heads, width) slice, narrowed to one head and some columns. It may be absent.
class Columns {
 public:
  Columns() = default;
  Columns(const Slice& slice, int64_t head, Range columns)
      : type_(slice.type),
        first_(slice.data ? slice.At(0, head) + columns.begin * SizeOf(slice.type) : nullptr),
        stride_(slice.stride[0]),
        width_(columns.size()) {}

  explicit operator bool() const { return first_; }
  StoredRows At(Range steps) const {
    return {type_, steps.size(), width_, first_ + steps.begin * stride_, stride_};
  }

  // An absent one reads as zeros, and is not written.
  template <class T>
  void Read(Range steps, Rows<T> to, T scale = 1) const {
    if (first_) return static_cast<void>(Pack<T>::Copy(At(steps), to, scale));
    for (int64_t i = 0; i < steps.size(); ++i)
      Fill(to.data + i * to.stride, Padded<T>(width_), T{0});
  }
  template <class T>
  void Write(Range steps, Rows<T> from, Update update = Update::kOverwrite, T scale = 1) const {
    if (first_) Pack<T>::CopyBack({from.data, from.stride}, At(steps), update, scale);
  }
  void Zero(Range steps) const {
    if (first_ && !steps.empty()) At(steps).Zero();
  }

  // Steps lie too far apart for the processor to prefetch. A hint may be out of bounds.
  JAX_EXT_INLINE void ListIn(Prefetcher& prefetcher, Range steps) const {
    if (!first_) return;
    const uintptr_t row = reinterpret_cast<uintptr_t>(first_) + steps.begin * stride_;
    prefetcher.Add(reinterpret_cast<const void*>(row), steps.size(), stride_,
                   width_ * SizeOf(type_));
  }
  JAX_EXT_INLINE void PrefetchNow(int64_t time) const {
    Prefetcher prefetcher;
    ListIn(prefetcher, {time, time + 1});
    prefetcher.FetchAll();
  }

 private:
  Type type_ = Type::kFloat32;
  char* first_ = nullptr;
  int64_t stride_ = 0, width_ = 0;
};

template <int Count, class Function>
JAX_EXT_INLINE void Unrolled(const Function& function) {
  JAX_EXT_UNROLL
  for (int i = 0; i < Count; ++i) function(i);
}

// Lane i is the sum of the lanes of the i-th of kLanes<T> vectors.
template <class T>
JAX_EXT_INLINE Vector<T> RowSums(const T* vectors) {
  Vector<T> rows[kLanes<T>];
  JAX_EXT_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) rows[i] = Load(vectors + i * kLanes<T>);
  return SumEach<T>(rows);
}

template <class T>
T* Row(Rows<T> rows, int64_t index) {
  return rows.data + index * rows.stride;
}

inline Range Chunk(int64_t index, int64_t length) {
  return {index * kChunk, Min(length, (index + 1) * kChunk)};
}

}  // namespace jax_ext::JAX_EXT_ISA

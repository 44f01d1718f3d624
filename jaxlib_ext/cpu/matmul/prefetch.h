// Fetches memory that will soon be needed, a little at a time, while products keep the core busy.
// Attention's rows are too short and too far apart for the processor to prefetch.
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

class Prefetcher {
 public:
  // Adds `rows` rows of `bytes` bytes, to be fetched before all those added earlier. It is only a
  // hint, so one too many is dropped.
  JAX_EXT_INLINE void Add(const char* first, int64_t rows, int64_t stride, int64_t bytes) {
    if (count_ == kCapacity || rows <= 0 || bytes <= 0) return;
    stack_[count_++] = {first, rows, stride, bytes};
  }

  // Fetches whole rows into the second-level cache, until about `bytes` bytes are on their way.
  JAX_EXT_INLINE void Advance(int64_t bytes) {
    while (bytes > 0 && count_ > 0) {
      Region& region = stack_[count_ - 1];
      for (int64_t at = 0; at < region.bytes; at += 64) __builtin_prefetch(region.row + at, 0, 2);
      bytes -= region.bytes;
      region.row += region.stride;
      if (--region.rows == 0) --count_;
    }
  }

 private:
  static constexpr int kCapacity = 16;

  struct Region {
    const char* row;
    int64_t rows, stride, bytes;
  };
  Region stack_[kCapacity];
  int count_ = 0;
};

// For products that wait for memory: they ask for as much as they read, line by line. Asked for in
// bursts, memory and arithmetic would take turns. It may run past the rows, as a hint cannot fault.
class Lookahead {
 public:
  // Rows of `bytes` bytes.
  Lookahead(const char* first, int64_t stride, int64_t bytes)
      : at_(reinterpret_cast<uintptr_t>(first)),
        end_(at_ + bytes),
        stride_(stride),
        gap_(stride - bytes) {}

  template <int Bytes>
  JAX_EXT_INLINE void Advance() {
    JAX_EXT_UNROLL
    for (int line = 0; line < Bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + line), 0, 2);
    }
    if ((at_ += Bytes) >= end_) at_ += gap_, end_ += stride_;
  }

  void SkipRows(int64_t rows) { at_ += rows * stride_, end_ += rows * stride_; }

 private:
  uintptr_t at_, end_, stride_, gap_;
};

}  // namespace jax_ext::JAX_EXT_ISA

// Reads version 2 of prepared weights for a tile: its integers, and its groups' scales.
#pragma once

#include "jaxlib_ext/cpu/matmul/kernels/panel_tiles.h"

namespace jax_ext::JAX_EXT_ISA {

// A word for each of a vector's columns, from the line at `step`.
JAX_EXT_INLINE Bits<float> LoadWords(const Tiles<float>& tiles, const char* step, int vector) {
  Bits<float> words;
  std::memcpy(&words, PanelOf(tiles, step, vector) + vector % kVectorsInPanel * sizeof words,
              sizeof words);
  return words;
}

// Follows a tile's columns along the inputs, a run at a time.
template <int Vectors>
class Groups {
  static constexpr int kPanels = Vectors / kVectorsInPanel;

 public:
  JAX_EXT_INLINE Groups(const Tiles<float>& tiles, int64_t first_input)
      : scale_type_(tiles.prepared->scales.type),
        scales_(tiles.prepared->scales.data),
        zero_points_(tiles.prepared->zero_points) {
    const PreparedFormat& format = tiles.prepared->format;
    size_ = format.group_size ? format.group_size : INT64_MAX;
    panel_stride_ = format.Groups(tiles.prepared->inputs) * kPreparedWidth;
    const int64_t group = first_input < size_ ? 0 : first_input / size_;
    const int64_t first = tiles.first_column / kPreparedWidth * panel_stride_;
    index_ = first + group * kPreparedWidth;
    ahead_ = first + kPanels * (panel_stride_ + group * kPreparedWidth);
    left_ = size_ - (first_input - group * size_);
  }

  JAX_EXT_INLINE void Advance(int64_t inputs) {
    if ((left_ -= inputs) > 0) return;
    index_ += kPreparedWidth;
    ahead_ += kPanels * kPreparedWidth;
    left_ = size_;
  }

  JAX_EXT_INLINE void LoadScales(Vector<float>* scales) const {
    WithFormat<float>(scale_type_, [&](auto format) __attribute__((always_inline)) {
      JAX_EXT_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        scales[vector] = Read(format, scales_, IndexOf(vector), IndexOf(vector) + kLanes<float>);
      }
    });
  }

  JAX_EXT_INLINE bool has_zero_points() const { return zero_points_; }
  JAX_EXT_INLINE Integers ZeroPoints(int vector) const {
    LanesOf<uint8_t, float> bytes;
    std::memcpy(&bytes, zero_points_ + IndexOf(vector), sizeof bytes);
    return ZeroExtendBytes(bytes);
  }

  // Asks for one group's share of what the next columns need. The driver asks only for integers.
  JAX_EXT_INLINE void PrefetchAhead() const {
    const int64_t size = scale_type_ == Type::kFloat32 ? 4 : 2;
    for (int64_t i = 0; i < kPanels * kPreparedWidth * size; i += kCacheLine) {
      Hint(scales_, ahead_ * size + i);
    }
    if (has_zero_points()) Hint(zero_points_, ahead_);
  }

 private:
  JAX_EXT_INLINE int64_t IndexOf(int vector) const {
    return index_ + vector / kVectorsInPanel * panel_stride_ +
           vector % kVectorsInPanel * kLanes<float>;
  }
  // The address may lie past the buffer, so it is not formed as a pointer into that.
  static JAX_EXT_INLINE void Hint(const void* buffer, int64_t offset) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(buffer) + offset), 0, 2);
  }

  Type scale_type_;
  const char* scales_;
  const uint8_t* zero_points_;
  int64_t size_, left_;                   // The inputs in a group, and those left in this one.
  int64_t panel_stride_, index_, ahead_;  // In elements of the scales and of the zero points.
};

// Calls multiply(steps) for stretches that add up to `depth`, and prefetches between them.
template <int Panels, class Multiply>
JAX_EXT_INLINE void EachStretch(const Tiles<float>& tiles, int64_t depth,
                                const Multiply& multiply) {
  Prefetcher* const prefetcher = tiles.prefetcher;
  do {
    int64_t steps = depth;
    if (prefetcher && !prefetcher->empty()) {
      prefetcher->Fetch<Panels>(tiles.prefetch_bytes, tiles.prefetch_stride);
      steps = Min(depth, tiles.prefetch_period);
    }
    multiply(steps);
    depth -= steps;
  } while (depth > 0);
}

}  // namespace jax_ext::JAX_EXT_ISA

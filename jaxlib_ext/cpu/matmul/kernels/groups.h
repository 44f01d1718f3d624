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
 public:
  JAX_EXT_INLINE Groups(const Tiles<float>& tiles, int64_t first_input)
      : matrix_(*tiles.prepared),
        size_(matrix_.format.group_size ? matrix_.format.group_size : INT64_MAX),
        panel_stride_(matrix_.format.Groups(matrix_.inputs) * kPreparedWidth),
        index_(tiles.first_column / kPreparedWidth * panel_stride_ +
               first_input / size_ * kPreparedWidth),
        left_(size_ - first_input % size_) {}

  JAX_EXT_INLINE void Advance(int64_t inputs) {
    if ((left_ -= inputs) > 0) return;
    index_ += kPreparedWidth;
    left_ = size_;
  }

  JAX_EXT_INLINE void LoadScales(Vector<float>* scales) const {
    WithFormat<float>(matrix_.scales.type, [&](auto format) __attribute__((always_inline)) {
      JAX_EXT_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const int64_t index = IndexOf(vector);
        scales[vector] = Read(format, matrix_.scales.data, index, index + kLanes<float>);
      }
    });
  }

  JAX_EXT_INLINE bool has_zero_points() const { return matrix_.zero_points; }
  JAX_EXT_INLINE Integers ZeroPoints(int vector) const {
    LanesOf<uint8_t, float> bytes;
    std::memcpy(&bytes, matrix_.zero_points + IndexOf(vector), sizeof bytes);
    return ZeroExtendBytes(bytes);
  }

  // Asks for the same group of the next tile's columns. The driver asks only for their integers.
  JAX_EXT_INLINE void PrefetchBeside() const {
    constexpr int kPanels = Vectors / kVectorsInPanel;
    const int64_t size = SizeOf(matrix_.scales.type);
    JAX_EXT_UNROLL
    for (int panel = kPanels; panel < 2 * kPanels; ++panel) {
      const int64_t index = index_ + panel * panel_stride_;
      Hint(matrix_.scales.data, index * size);
      if (has_zero_points()) Hint(matrix_.zero_points, index);
    }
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

  const PreparedMatrix matrix_;
  const int64_t size_, panel_stride_;
  int64_t index_, left_;
};

// Keeps a tile's prefetcher at the pace that the driver has planned, a grain of inputs at a time.
template <int Panels>
class GrainPrefetcher {
 public:
  JAX_EXT_INLINE GrainPrefetcher(const Tiles<float>& tiles, int64_t steps_in_grain)
      : prefetcher_(tiles.prefetcher),
        bytes_(CeilDiv(tiles.prefetch_bytes * steps_in_grain, tiles.prefetch_period)),
        stride_(tiles.prefetch_stride) {}

  JAX_EXT_INLINE bool is_active() const { return prefetcher_ && !prefetcher_->empty(); }
  JAX_EXT_INLINE void Fetch() const { prefetcher_->Fetch<Panels>(bytes_, stride_); }

 private:
  Prefetcher* const prefetcher_;
  const int64_t bytes_, stride_;
};

}  // namespace jax_ext::JAX_EXT_ISA

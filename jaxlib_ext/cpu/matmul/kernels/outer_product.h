// The tile that most microkernels share. Its sums are Height rows of vectors, held in registers.
// Each step of depth loads one row of b, broadcasts one element of a for each row of sums, and adds
// their outer product. So each sum is one chain of steps, in order of depth.
//
// A microkernel supplies a struct `Op` like MultiplyAdds below, which says how to do a step.
#pragma once

#include "jaxlib_ext/cpu/matmul/kernels/tile_sums.h"

namespace jax_ext::JAX_EXT_ISA {

// Short tiles are as wide as it takes to keep about eight sums in flight.
template <class T>
constexpr TileSizes kVectorTileSizes =
    kRegisters == 32 ? TileSizes{kLanes<T>, kTileRows, kTileRows, {8, 4, 4, 4, 4, 4}}
                     : TileSizes{kLanes<T>, kTileRows, kTileRows, {8, 4, 3, 3, 2, 2}};

// Multiply-adds in T, with the rows of b stored in a format of simd/storage.h.
template <class T, class Format>
struct MultiplyAdds {
  using Sum = T;
  static constexpr TileSizes kSizes = kVectorTileSizes<T>;
  // Whether each group of columns is a stream of its own in memory.
  static constexpr bool kGroupsLieApart = false;

  static JAX_EXT_INLINE Vector<T> BroadcastA(const T* element) { return Splat(*element); }
  static JAX_EXT_INLINE Vector<T> LoadB(const Tiles<T>&, const char* step, int vector) {
    return Read(Format{}, step, vector * kLanes<T>, (vector + 1) * kLanes<T>);
  }
  static JAX_EXT_INLINE Vector<T> Add(Vector<T> a, Vector<T> b, Vector<T> sum) {
    return MultiplyAdd(a, b, sum);
  }
};

template <class Op, int Height, int Groups>
class OuterProductTile {
  using T = typename Op::Sum;
  static constexpr int kVectors = Groups * Op::kSizes.group / kLanes<T>;

 public:
  static void Run(const Tiles<T>& tiles) {
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      OuterProductTile own;
      own.Accumulate(tiles, tile * Height, tiles.b + tile * tiles.tile_bytes);
      own.sums_.Finish(tiles, tile * Height);
    }
  }

 private:
  JAX_EXT_INLINE void Accumulate(const Tiles<T>& tiles, int64_t first_row, const char* b) {
    sums_.Clear();
    const int64_t row_stride = tiles.a.row_stride, column_stride = tiles.a.column_stride;
    const int64_t step_bytes = tiles.step_bytes;
    const T* a = tiles.a.data + first_row * row_stride;
    Prefetcher* const prefetcher = tiles.prefetcher;
    for (int64_t left = tiles.depth; left > 0;) {
      int64_t steps = left;
      if (prefetcher && !prefetcher->empty()) {
        constexpr int kStreams = Op::kGroupsLieApart ? Groups : 1;
        prefetcher->Fetch<kStreams>(tiles.prefetch_bytes, tiles.prefetch_stride);
        steps = Min(left, tiles.prefetch_period);
      }
      left -= steps;
      do {
        Step(tiles, a, row_stride, b);
        a += column_stride;
        b += step_bytes;
        // Hides how far they have come, or GCC would multiply to work it out again after the loop.
        asm("" : "+r"(a), "+r"(b));
      } while (--steps != 0);
    }
  }

  // The operand of the inner loop stays in registers, so that loop takes the one that fits.
  JAX_EXT_INLINE void Step(const Tiles<T>& tiles, const T* a, int64_t row_stride, const char* b) {
    constexpr bool kHoldsA = Height <= kVectors || Height * (kVectors + 1) < kRegisters;
    JAX_EXT_UNROLL
    for (int outer = 0; outer < (kHoldsA ? kVectors : Height); ++outer) {
      JAX_EXT_UNROLL
      for (int inner = 0; inner < (kHoldsA ? Height : kVectors); ++inner) {
        const int row = kHoldsA ? inner : outer, vector = kHoldsA ? outer : inner;
        Vector<T>& sum = sums_.at[row][vector];
        sum = Op::Add(Op::BroadcastA(a + row * row_stride), Op::LoadB(tiles, b, vector), sum);
      }
    }
  }

  TileSums<T, Height, kVectors> sums_;
};

template <class Op>
using OuterProducts = TileTable<OuterProductTile, Op>;

}  // namespace jax_ext::JAX_EXT_ISA

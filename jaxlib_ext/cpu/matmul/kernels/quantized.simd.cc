// Outer products of float32 activations with version 2 of prepared weights. Each weight becomes
// (integer - zero point) * scale in registers, so the sums are those of the rounded matrix.
#include "jaxlib_ext/cpu/matmul/kernels/groups.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// The float 2^23. Its lowest bits count whole numbers, so an integer there needs no conversion.
constexpr uint32_t kCounterBits = 0x4b000000;

// Calls use(input, vector, weights) for all the weights of a tile, in order of depth. The loop
// is unrolled only where `use` does little, to save code.
template <int Width, int Panels, bool IsLight, class Use>
JAX_EXT_INLINE void EachWeight(const Tiles<float>& tiles, const Use& use) {
  constexpr int kVectors = Panels * kVectorsInPanel;
  const int64_t run = tiles.prepared->format.RunLength();
  Groups<kVectors> groups(tiles, tiles.first_step);
  const char* line = tiles.b;
  for (int64_t input = 0; input < tiles.depth; groups.Advance(run)) {
    Vector<float> scales[kVectors], zeros[kVectors];
    groups.LoadScales(scales);
    JAX_EXT_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Integers zero =
          groups.has_zero_points() ? groups.ZeroPoints(vector) : Splat(1 << (Width - 1));
      zeros[vector] = BitCast<Vector<float>>(BitCast<Bits<float>>(zero) | kCounterBits);
    }
    const auto add_line = [&]() __attribute__((always_inline)) {
      for (int half = 0; half < 8; half += Width) {
        Bits<float> words[kVectors];
        JAX_EXT_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          words[vector] = LoadWords(tiles, line, vector) >> half;
        }
        const auto add_byte = [&]() __attribute__((always_inline)) {
          JAX_EXT_UNROLL
          for (int vector = 0; vector < kVectors; ++vector) {
            const Bits<float> counted = (words[vector] & ((1 << Width) - 1)) | kCounterBits;
            use(input, vector, (BitCast<Vector<float>>(counted) - zeros[vector]) * scales[vector]);
            words[vector] >>= 8;
          }
          ++input;
        };
        if constexpr (IsLight) {
          JAX_EXT_UNROLL
          for (int byte = 0; byte < 4; ++byte) add_byte();
        } else {
          _Pragma("GCC unroll 1") for (int byte = 0; byte < 4; ++byte) add_byte();
        }
      }
      line += kLineBytes;
    };
    if (tiles.prefetcher) groups.PrefetchAhead();
    // A stretch may end inside a line, which is then read a little early.
    int64_t end = input;
    EachStretch<Panels>(tiles, Min(run, tiles.depth - input),
                        [&](int64_t steps) __attribute__((always_inline)) {
                          end += steps;
                          while (input < end) add_line();
                        });
  }
}

template <int Width>
struct Unsigned {
  using Sum = float;
  static constexpr int kWidth = Width;
  static constexpr TileSizes kSizes = PanelTileSizes();
};

template <class Op, int Height, int Panels>
struct DequantizingTile {
  static void Run(const Tiles<float>& tiles) {
    const int64_t stride = tiles.a.row_stride;
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      TileSums<float, Height, Panels * kVectorsInPanel> sums;
      sums.Clear();
      const float* a = tiles.a.data + tile * Height * stride;
      const auto add = [&](int64_t input, int vector, Vector<float> weights)
                           __attribute__((always_inline)) {
                             JAX_EXT_UNROLL
                             for (int row = 0; row < Height; ++row) {
                               Vector<float>& sum = sums.at[row][vector];
                               sum = MultiplyAdd(Splat(a[row * stride + input]), weights, sum);
                             }
                           };
      EachWeight<Op::kWidth, Panels, Height == 1>(tiles, add);
      sums.Finish(tiles, tile * Height);
    }
  }
};

template <int Width>
void Widen(Tiles<float>& tiles, float* scratch) {
  Tiles<float> panel = tiles;
  panel.prefetcher = nullptr;
  for (int64_t column = 0; column < tiles.width; column += kPreparedWidth) {
    panel.first_column = tiles.first_column + column;
    panel.b = tiles.b + column * tiles.column_bytes;
    float* to = scratch + column * tiles.depth;
    EachWeight<Width, 1, true>(panel, [to](int64_t input, int vector, Vector<float> weights) {
      Store(to + input * kPreparedWidth + vector * kLanes<float>, weights);
    });
  }
  PointAtWidened(tiles, scratch);
}

template <int Width>
constexpr Microkernel<float> Dequantizing(Type b_type) {
  Microkernel<float> kernel{0,
                            kFloatingTypes,
                            SetOf(b_type),
                            Layout::kPrepared,
                            PanelTileSizes(),
                            MultiplyPanels<TileTable<DequantizingTile, Unsigned<Width>>>};
  kernel.widen = Widen<Width>;
  kernel.widened = &kFloatPrepared;
  return kernel;
}

}  // namespace

extern constexpr auto kUint8Dequantized = Dequantizing<8>(Type::kUint8);
extern constexpr auto kUint4Dequantized = Dequantizing<4>(Type::kUint4);

}  // namespace jax_ext::JAX_EXT_ISA

// Outer products with version 1 of prepared weights, which are widened to float32 in registers.
#include "jaxlib_ext/cpu/matmul/kernels/panel_tiles.h"

namespace jax_ext::JAX_EXT_ISA {

void MultiplyAndTrim(Tiles<float> tiles, void multiply(const Tiles<float>&)) {
  constexpr Native<float> kFloat;
  alignas(64) float buffer[kMostSums * kLanes<float>];
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    Tiles<float> whole = tiles;
    whole.count = 1;
    whole.wanted = {0, tiles.width};
    whole.addend = {};
    whole.c = {buffer, tiles.width, 1};
    multiply(whole);
    for (int64_t row = 0; row < tiles.height; ++row) {
      const float* sums = buffer + row * tiles.width + tiles.wanted.begin;
      EachVector<float>(tiles.wanted.size(), [&](int64_t column, int64_t end) {
        Vector<float> sum = Read(kFloat, sums, column, end);
        if (tiles.addend.data) sum += Read(kFloat, tiles.addend.data, column, end);
        Write(kFloat, tiles.c.data, column, end, sum);
      });
      tiles.SkipRows(1);
    }
  }
}

namespace {

template <class Format>
struct PanelMultiplyAdds : MultiplyAdds<float, Format> {
  static constexpr TileSizes kSizes = PanelTileSizes();
  static constexpr bool kGroupsLieApart = true;

  static JAX_EXT_INLINE Vector<float> LoadB(const Tiles<float>& tiles, const char* step,
                                            int vector) {
    return Read(Format{}, PanelOf(tiles, step, vector), vector % kVectorsInPanel * kLanes<float>,
                kPreparedWidth);
  }
};

template <class Format>
void Widen(Tiles<float>& tiles, float* scratch) {
  const int64_t elements = tiles.depth * kPreparedWidth;
  for (int64_t column = 0; column < tiles.width; column += kPreparedWidth) {
    const char* from = tiles.b + column * tiles.column_bytes;
    float* to = scratch + column * tiles.depth;
    for (int64_t i = 0; i < elements; i += kLanes<float>) {
      Store(to + i, Read(Format{}, from, i, i + kLanes<float>));
    }
  }
  PointAtWidened(tiles, scratch);
}

template <class Format>
constexpr Microkernel<float> Prepared(Type b_type) {
  Microkernel<float> kernel{0,
                            kFloatingTypes,
                            SetOf(b_type),
                            Layout::kPrepared,
                            PanelTileSizes(),
                            MultiplyPanels<OuterProducts<PanelMultiplyAdds<Format>>>};
  if (b_type != Type::kFloat32) {
    kernel.widen = Widen<Format>;
    kernel.widened = &kFloatPrepared;
  }
  return kernel;
}

}  // namespace

extern constexpr Microkernel<float> kFloatPrepared = Prepared<Native<float>>(Type::kFloat32);
extern constexpr auto kBfloat16Prepared = Prepared<Bfloat16>(Type::kBfloat16);
extern constexpr auto kFloat16Prepared = Prepared<Float16>(Type::kFloat16);
extern constexpr auto kInt8Prepared = Prepared<Int8>(Type::kInt8);

}  // namespace jax_ext::JAX_EXT_ISA

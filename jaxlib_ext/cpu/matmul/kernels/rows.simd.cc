// Outer products with a b that has a row for each step of depth: where the caller stored it, in any
// floating type, or packed to the type of the sums. A 16-bit b is widened in registers.
#include "jaxlib_ext/cpu/matmul/kernels/outer_product.h"
#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// For a last vector that b has only part of. The memory past it is not touched.
template <class T, class Format>
struct PartialVector : MultiplyAdds<T, Format> {
  static constexpr TileSizes kSizes{kLanes<T>, kTileRows, kTileRows, {1, 1, 1, 1, 1, 1}};

  static JAX_EXT_INLINE Vector<T> LoadB(const Tiles<T>& tiles, const char* step, int) {
    return Read(Format{}, step, 0, tiles.wanted.end);
  }
};

template <class T, class Format>
JAX_EXT_OUT_OF_LINE void MultiplyWithPartialVector(Tiles<T> tiles) {
  const int64_t whole = tiles.width - kLanes<T>;
  tiles.width = whole;
  if (whole > 0) OuterProducts<MultiplyAdds<T, Format>>::Multiply(tiles);

  tiles.width = kLanes<T>;
  tiles.wanted.end -= whole;
  tiles.b += whole * tiles.column_bytes;
  tiles.c.data += whole;
  if (tiles.scales) tiles.scales += whole;
  if (tiles.addend.data) tiles.addend.data += whole;
  if (tiles.addend_scales) tiles.addend_scales += whole;
  OuterProducts<PartialVector<T, Format>>::Multiply(tiles);
}

template <class T, class Format>
void MultiplyRows(const Tiles<T>& tiles) {
  if (tiles.wanted.end < tiles.width) return MultiplyWithPartialVector<T, Format>(tiles);
  OuterProducts<MultiplyAdds<T, Format>>::Multiply(tiles);
}

template <class T, class Format>
constexpr Microkernel<T> InPlace(Type b_type, Layout layout = Layout::kRows) {
  return {0,      SetOf(kTypeOf<T>),   SetOf(b_type),
          layout, kVectorTileSizes<T>, MultiplyRows<T, Format>};
}

template <class T>
void PackA(StoredRows from, Rows<T> to) {
  Pack<T>::Copy(from, to);
}

template <class T>
constexpr Microkernel<T> Packed(TypeSet types) {
  return {0,
          types,
          types,
          Layout::kPacked,
          kVectorTileSizes<T>,
          MultiplyRows<T, Native<T>>,
          {1, PackA<T>, Pack<T>::Transposed, PackA<T>}};
}

}  // namespace

extern constexpr auto kFloatRows = InPlace<float, Native<float>>(Type::kFloat32);
extern constexpr auto kBfloat16Rows = InPlace<float, Bfloat16>(Type::kBfloat16);
extern constexpr auto kFloat16Rows = InPlace<float, Float16>(Type::kFloat16);
extern constexpr auto kDoubleRows = InPlace<double, Native<double>>(Type::kFloat64);

extern constexpr auto kFloatPadded = InPlace<float, Native<float>>(Type::kFloat32, Layout::kPadded);
extern constexpr auto kDoublePadded =
    InPlace<double, Native<double>>(Type::kFloat64, Layout::kPadded);

extern constexpr auto kFloatPacked = Packed<float>(kFloatingTypes);
extern constexpr auto kDoublePacked = Packed<double>(SetOf(Type::kFloat64));

}  // namespace jax_ext::JAX_EXT_ISA

// Products of bfloat16 matrices by AVX512-BF16, which multiplies two steps of depth at once. Each
// product is exact and the sums are float32. A float here holds the bits of two neighbours in
// depth.
#pragma once

#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {

#if defined(JAX_EXT_ISA_AVX512)
// Whether this build has the code. Whether the processor can run it is a question for run time.
template <class T>
constexpr bool kHasPairs = sizeof(T) == 4;

// By name, so that the rest of the build cannot come to need the extension.
JAX_EXT_INLINE Vector<float> AddPairProducts(const float* a, Vector<float> b, Vector<float> sum) {
  int32_t pair;
  std::memcpy(&pair, a, sizeof pair);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(pair)), "v"(b));
  return sum;
}
#else
template <class T>
constexpr bool kHasPairs = false;
#endif

// c = factor * a b, where `depth` counts pairs and there are at most kPanelVectors vectors.
void MultiplyPairs(int64_t rows, int64_t vectors, int64_t depth, const Scalars<float>& a,
                   Rows<const float> b, Rows<float> c, float factor, Prefetcher* prefetcher);

// Copies rows of bfloat16, padded with zeros.
inline void CopyPairs(StoredRows from, Rows<float> to) {
  struct Raw16 {
    using Element = uint16_t;
    using Raw = Vector<float>;
    static JAX_EXT_INLINE Raw Widen(Raw raw) { return raw; }
  };
  for (int64_t row = 0; row < from.count; ++row) {
    const char* start = from[row];
    for (int64_t column = 0; column < from.width; column += 2 * kLanes<float>) {
      Store(to.data + row * to.stride + column / 2,
            start ? Read(Raw16{}, start, column, from.width) : Vector<float>{});
    }
  }
}

// Joins each two rows of floats that bfloat16 can hold into one, in place.
inline void JoinPairs(Rows<float> matrix, int64_t rows, int64_t vectors) {
  const auto bits = [&](int64_t row, int64_t column) {
    if (row == rows) return Bits<float>{};
    return BitCast<Bits<float>>(Load(matrix.data + row * matrix.stride + column));
  };
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < vectors * kLanes<float>; column += kLanes<float>) {
      const Bits<float> pair = bits(row, column) >> 16 | (bits(row + 1, column) & 0xffff0000);
      Store(matrix.data + row / 2 * matrix.stride + column, BitCast<Vector<float>>(pair));
    }
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

// AVX2, with FMA and F16C. portable.h says what each operation does.
#pragma once

#include <immintrin.h>

#include "jaxlib_ext/cpu/simd/portable.h"

// Some of its processors have a dot product of bytes. Older compilers' assemblers do not know it.
#if __GNUC__ >= 11 || __clang_major__ >= 13
#define JAX_EXT_HAS_BYTE_DOTS
#endif

namespace jax_ext::avx2 {

constexpr int kVectorBytes = 32, kRegisters = 16;
using Floats = Simd<float, 8>;
using Doubles = Simd<double, 4>;
using Halves = Simd<uint16_t, 8>;
using portable::Larger, portable::Smaller, portable::WidenBooleans, portable::StoreFirst;

JAX_EXT_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
JAX_EXT_INLINE Doubles MultiplyAdd(Doubles a, Doubles b, Doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}
JAX_EXT_INLINE Floats Larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
JAX_EXT_INLINE Floats Smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

JAX_EXT_INLINE Floats WidenBooleans(Simd<uint8_t, 8> raw) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(raw))));
}
JAX_EXT_INLINE Floats WidenInt8(Simd<int8_t, 8> raw) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(raw))));
}
JAX_EXT_INLINE Floats WidenBfloat16(Halves raw) {
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(raw)), 16));
}
JAX_EXT_INLINE Floats WidenFloat16(Halves raw) { return _mm256_cvtph_ps(__m128i(raw)); }
JAX_EXT_INLINE Halves NarrowFloat16(Floats value) {
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

JAX_EXT_INLINE Simd<int32_t, 8> ZeroExtendBytes(Simd<uint8_t, 8> raw) {
  return Simd<int32_t, 8>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(raw))));
}
JAX_EXT_INLINE Simd<uint8_t, 8> LowestBytes(Simd<uint32_t, 8> words) {
  const __m256i in_halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  const __m128i joined =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(in_halves), _mm256_extracti128_si256(in_halves, 1));
  return BitCast<Simd<uint8_t, 8>>(_mm_cvtsi128_si64(joined));
}
JAX_EXT_INLINE Simd<int32_t, 8> DotBytePairs(Simd<uint32_t, 8> a, Simd<int32_t, 8> b) {
  return Simd<int32_t, 8>(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
JAX_EXT_INLINE Simd<int32_t, 8> SumHalves(Simd<int32_t, 8> halves) {
  return Simd<int32_t, 8>(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
}

template <class V>
JAX_EXT_INLINE V LoadFirst(const char* from, int64_t bytes) {
  // The masked load moves whole 32-bit words.
  if constexpr (sizeof(V) == kVectorBytes && sizeof(V{}[0]) >= 4) {
    const __m256i starts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes), starts);
    return BitCast<V>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
  return portable::LoadFirst<V>(from, bytes);
}

}  // namespace jax_ext::avx2

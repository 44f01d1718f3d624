// AVX-512 F, BW, DQ and VL. portable.h says what each operation does.
#pragma once

#include <immintrin.h>

#include "jaxlib_ext/cpu/simd/portable.h"

#define JAX_EXT_HAS_BYTE_DOTS  // Some of its processors have a dot product of bytes.
#define JAX_EXT_HAS_PAIR_DOTS  // And some have one of pairs of bfloat16.

namespace jax_ext::avx512 {

constexpr int kVectorBytes = 64, kRegisters = 32;
using Floats = Simd<float, 16>;
using Doubles = Simd<double, 8>;
using Words = Simd<uint32_t, 16>;
using Halves = Simd<uint16_t, 16>;
using portable::Larger, portable::Smaller, portable::WidenBooleans;

JAX_EXT_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
JAX_EXT_INLINE Doubles MultiplyAdd(Doubles a, Doubles b, Doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}
JAX_EXT_INLINE Floats Larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
JAX_EXT_INLINE Floats Smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }

JAX_EXT_INLINE Floats WidenBooleans(Simd<uint8_t, 16> raw) {
  return _mm512_maskz_mov_ps(_mm_test_epi8_mask(__m128i(raw), __m128i(raw)), _mm512_set1_ps(1));
}
JAX_EXT_INLINE Floats WidenInt8(Simd<int8_t, 16> raw) {
  return _mm512_maskz_cvtepi32_ps(0xffff, _mm512_maskz_cvtepi8_epi32(0xffff, __m128i(raw)));
}
// One shuffle, where extending and shifting would take two instructions from the multiply-adds.
JAX_EXT_INLINE Floats WidenBfloat16(Halves raw) {
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return Floats(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(places),
                                               _mm512_castsi256_si512(__m256i(raw))));
}
JAX_EXT_INLINE Floats WidenFloat16(Halves raw) {
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(raw));
}
JAX_EXT_INLINE Halves NarrowFloat16(Floats value) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}

JAX_EXT_INLINE Simd<int32_t, 16> ZeroExtendBytes(Simd<uint8_t, 16> raw) {
  return Simd<int32_t, 16>(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(raw)));
}
JAX_EXT_INLINE Simd<uint8_t, 16> LowestBytes(Words words) {
  return Simd<uint8_t, 16>(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
}
JAX_EXT_INLINE Simd<int32_t, 16> DotBytePairs(Words a, Simd<int32_t, 16> b) {
  return Simd<int32_t, 16>(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
JAX_EXT_INLINE Simd<int32_t, 16> SumHalves(Simd<int32_t, 16> halves) {
  return Simd<int32_t, 16>(_mm512_madd_epi16(__m512i(halves), _mm512_set1_epi16(1)));
}

template <class V>
JAX_EXT_INLINE V LoadFirst(const char* from, int64_t bytes) {
  const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  V value;
  std::memcpy(&value, &loaded, sizeof value);
  return value;
}
template <class V>
JAX_EXT_INLINE void StoreFirst(char* to, int64_t bytes, V value) {
  __m512i padded = {};
  std::memcpy(&padded, &value, sizeof value);
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, padded);
}

}  // namespace jax_ext::avx512

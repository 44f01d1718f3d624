// Loads and stores that convert between the type in memory and the type computed in.
#pragma once

#include "jaxlib_ext/common/tensor.h"
#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

// A format names the type in memory (`Raw`, a vector of `Element`) and converts it to and from a
// Vector<T>, rounding to the nearest even value.
template <class T>
struct Native {
  using Element = T;
  using Raw = Vector<T>;
  static JAX_EXT_INLINE Vector<T> Widen(Raw raw) { return raw; }
  static JAX_EXT_INLINE Raw Narrow(Vector<T> value) { return value; }
};

// Widens to 0 or 1.
template <class T>
struct Boolean {
  using Element = uint8_t;
  using Raw = LanesOf<uint8_t, T>;
  static JAX_EXT_INLINE Vector<T> Widen(Raw raw) {
#if defined(JAX_EXT_ISA_AVX512)
    if constexpr (sizeof(T) == 4) {
      return _mm512_maskz_mov_ps(_mm_test_epi8_mask(__m128i(raw), __m128i(raw)), Splat(1.0f));
    }
#elif defined(JAX_EXT_ISA_AVX2)
    if constexpr (sizeof(T) == 4) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(raw))));
    }
#endif
    return __builtin_convertvector(__builtin_convertvector(raw, LanesOf<int32_t, T>), Vector<T>);
  }
};

struct SixteenBits {
  using Element = uint16_t;
  using Raw = LanesOf<uint16_t, float>;
  static JAX_EXT_INLINE Bits<float> Extend(Raw raw) {
#if defined(JAX_EXT_ISA_AVX512)
    return Bits<float>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(raw)));
#elif defined(JAX_EXT_ISA_AVX2)
    return Bits<float>(_mm256_cvtepu16_epi32(__m128i(raw)));
#else
    return __builtin_convertvector(raw, Bits<float>);
#endif
  }
};

struct Bfloat16 : SixteenBits {
  static JAX_EXT_INLINE Vector<float> Widen(Raw raw) {
    return BitCast<Vector<float>>(Extend(raw) << 16);
  }
  static JAX_EXT_INLINE Raw Narrow(Vector<float> value) {
    const auto bits = BitCast<Bits<float>>(value);
    const Bits<float> rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((value == value ? rounded : bits | 0x400000) >> 16, Raw);
  }
};

struct Float16 : SixteenBits {
  static JAX_EXT_INLINE Vector<float> Widen(Raw raw) {
#if defined(JAX_EXT_ISA_AVX512)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(raw));
#elif defined(JAX_EXT_ISA_AVX2)
    return _mm256_cvtph_ps(__m128i(raw));
#elif defined(JAX_EXT_ISA_NEON)
    return vcvt_f32_f16(BitCast<float16x4_t>(raw));
#else
    const Bits<float> bits = Extend(raw), size = bits & 0x7fff;
    const Bits<float> normal = (size << 13) + (112 << 23);
    // Counted in units of 2^-24, the spacing of the floats next to 0.5.
    const auto subnormal = BitCast<Bits<float>>(BitCast<Vector<float>>(size | 0x3f000000) - 0.5f);
    const Bits<float> wide = size < 0x400    ? subnormal
                             : size < 0x7c00 ? normal
                                             : normal | 0x7f800000;
    return BitCast<Vector<float>>(wide | (bits & 0x8000) << 16);
#endif
  }
  static JAX_EXT_INLINE Raw Narrow(Vector<float> value) {
#if defined(JAX_EXT_ISA_AVX512)
    return Raw(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAX_EXT_ISA_AVX2)
    return Raw(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAX_EXT_ISA_NEON)
    return BitCast<Raw>(vcvt_f16_f32(value));
#else
    const Bits<float> bits = BitCast<Bits<float>>(value), size = bits & 0x7fffffff;
    const Bits<float> normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits<float> subnormal = BitCast<Bits<float>>(BitCast<Vector<float>>(size) + 0.5f) & 0x7ff;
    const Bits<float> special = (Bits<float>(size > 0x7f800000) & 0x200) | 0x7c00;
    const Bits<float> narrow = size < (113 << 23)   ? subnormal
                               : size < (143 << 23) ? normal
                                                    : special;
    return __builtin_convertvector(narrow | (bits >> 16 & 0x8000), Raw);
#endif
  }
};

template <class T>
constexpr Type kTypeOf = sizeof(T) == 4 ? Type::kFloat32 : Type::kFloat64;

// Calls function(format) with the format of a floating type.
template <class T, class Function>
JAX_EXT_INLINE void WithFormat(Type type, const Function& function) {
  if constexpr (sizeof(T) == 4) {
    if (type == Type::kBfloat16) return function(Bfloat16{});
    if (type == Type::kFloat16) return function(Float16{});
  }
  function(Native<T>{});
}

// Calls function(column, end) for each vector of a row. Whole vectors get a constant distance to
// their end, so that their loads and stores compile without a test.
template <class T, class Function>
JAX_EXT_INLINE void EachVector(int64_t width, const Function& function) {
  int64_t column = 0;
  for (; column + kLanes<T> <= width; column += kLanes<T>) function(column, column + kLanes<T>);
  if (column < width) function(column, width);
}

#if defined(JAX_EXT_ISA_AVX2)
JAX_EXT_INLINE __m256i FirstBytes(int bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// Reads row[index] onward. Lanes at or past `end` are zero, and their memory is not touched.
template <class Format>
JAX_EXT_INLINE auto Read(Format, const void* row, int64_t index, int64_t end) {
  typename Format::Raw raw;
  constexpr int64_t kSize = sizeof(typename Format::Element);
  const char* from = static_cast<const char*>(row) + index * kSize;
  const int64_t bytes = (end - index) * kSize;
  if (bytes >= int64_t{sizeof raw}) {
    std::memcpy(&raw, from, sizeof raw);
  } else {
#if defined(JAX_EXT_ISA_AVX512)
    const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
    std::memcpy(&raw, &loaded, sizeof raw);
#else
#if defined(JAX_EXT_ISA_AVX2)
    if constexpr (sizeof raw == kVectorBytes) {
      const auto* words = reinterpret_cast<const float*>(from);
      return Format::Widen(BitCast<decltype(raw)>(_mm256_maskload_ps(words, FirstBytes(bytes))));
    }
#endif
    typename Format::Raw padded = {};
    std::memcpy(&padded, from, bytes);
    raw = padded;
#endif
  }
  return Format::Widen(raw);
}

// Writes row[index] onward, up to `end`.
template <class Format, class V>
JAX_EXT_INLINE void Write(Format, void* row, int64_t index, int64_t end, V value) {
  const typename Format::Raw raw = Format::Narrow(value);
  constexpr int64_t kSize = sizeof(typename Format::Element);
  char* to = static_cast<char*>(row) + index * kSize;
  const int64_t bytes = (end - index) * kSize;
  if (bytes >= int64_t{sizeof raw}) {
    std::memcpy(to, &raw, sizeof raw);
  } else {
#if defined(JAX_EXT_ISA_AVX512)
    __m512i padded = {};
    std::memcpy(&padded, &raw, sizeof raw);
    _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, padded);
#else
    const typename Format::Raw copy = raw;
    std::memcpy(to, &copy, bytes);
#endif
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

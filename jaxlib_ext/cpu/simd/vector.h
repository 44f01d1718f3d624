// The vector type of the instruction set being compiled, and its basic operations.
//
// Everything that includes this file lives in namespace jax_ext::JAX_EXT_ISA and avoids the
// standard library's templates: the linker keeps one copy of each inline function, and the copy
// that it keeps might use instructions that the processor lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(JAX_EXT_ISA_AVX512) || defined(JAX_EXT_ISA_AVX2)
#include <immintrin.h>
#elif defined(JAX_EXT_ISA_NEON)
#include <arm_neon.h>
#endif

#define JAX_EXT_INLINE inline __attribute__((always_inline))
#define JAX_EXT_UNROLL _Pragma("GCC unroll 32")

namespace jax_ext::JAX_EXT_ISA {

#if defined(JAX_EXT_ISA_AVX512)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(JAX_EXT_ISA_AVX2)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(JAX_EXT_ISA_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vector = typename VectorOf<T, kLanes<T>>::Type;
// As many lanes of `Element` as a Vector<T> has.
template <class Element, class T>
using LanesOf = typename VectorOf<Element, kLanes<T>>::Type;
template <class T>
using Bits = LanesOf<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, T>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kLargest = std::numeric_limits<T>::max();

template <class To, class From>
JAX_EXT_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Subtracting zero, unlike adding it, keeps the sign of every value and so compiles to nothing.
template <class T>
JAX_EXT_INLINE Vector<T> Splat(T value) {
  return value - Vector<T>{};
}

template <class T>
JAX_EXT_INLINE Vector<T> Load(const T* from) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T>
JAX_EXT_INLINE void Store(T* to, Vector<T> value) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// a * b + c, rounded once where the instruction set can.
template <class V>
JAX_EXT_INLINE V MultiplyAdd(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(a[0]) == 4;
#if defined(JAX_EXT_ISA_AVX512)
  if constexpr (kSingle)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#elif defined(JAX_EXT_ISA_AVX2)
  if constexpr (kSingle)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#elif defined(JAX_EXT_ISA_NEON)
  if constexpr (kSingle)
    return vfmaq_f32(c, a, b);
  else
    return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// These two return `b` where either is NaN, as x86 does in one instruction.
template <class V>
JAX_EXT_INLINE V Larger(V a, V b) {
#if defined(JAX_EXT_ISA_AVX512)
  if constexpr (sizeof(a[0]) == 4) return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(JAX_EXT_ISA_AVX2)
  if constexpr (sizeof(a[0]) == 4) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
JAX_EXT_INLINE V Smaller(V a, V b) {
#if defined(JAX_EXT_ISA_AVX512)
  if constexpr (sizeof(a[0]) == 4) return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(JAX_EXT_ISA_AVX2)
  if constexpr (sizeof(a[0]) == 4) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

// Each lane's own number.
template <class T>
JAX_EXT_INLINE Vector<T> LaneNumbers() {
  Vector<T> numbers = {};
  JAX_EXT_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Calls function(std::integral_constant<int, value>) for a value from 1 to Limit.
template <int Limit, class Function>
JAX_EXT_INLINE void WithConstant(int64_t value, const Function& function) {
  if constexpr (Limit > 1) {
    if (value < Limit) return WithConstant<Limit - 1>(value, function);
  }
  function(std::integral_constant<int, Limit>{});
}

}  // namespace jax_ext::JAX_EXT_ISA

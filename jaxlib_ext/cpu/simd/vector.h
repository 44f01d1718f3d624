// The vector type of the instruction set being compiled, and its basic operations.
//
// Everything that includes this file lives in namespace jax_ext::JAX_EXT_ISA and avoids the
// standard library's templates: the linker keeps one copy of each inline function, and the copy
// that it keeps might use instructions that the processor lacks.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

// All that differs between instruction sets is in the header that is named after each.
#define JAX_EXT_QUOTE(path) #path
// clang-format off
#define JAX_EXT_HEADER_OF(isa) JAX_EXT_QUOTE(jaxlib_ext/cpu/simd/isa.h)
// clang-format on
#include JAX_EXT_HEADER_OF(JAX_EXT_ISA)

namespace jax_ext::JAX_EXT_ISA {

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vector = Simd<T, kLanes<T>>;
// As many lanes of `Element` as a Vector<T> has.
template <class Element, class T>
using LanesOf = Simd<Element, kLanes<T>>;
template <class T>
using Bits = LanesOf<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, T>;
using Integers = LanesOf<int32_t, float>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kLargest = std::numeric_limits<T>::max();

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

// Calls function(std::integral_constant<int, value>) for a value from 1 to Limit.
template <int Limit, class Function>
JAX_EXT_INLINE void WithConstant(int64_t value, const Function& function) {
  if constexpr (Limit > 1) {
    if (value < Limit) return WithConstant<Limit - 1>(value, function);
  }
  function(std::integral_constant<int, Limit>{});
}

}  // namespace jax_ext::JAX_EXT_ISA

// Loads and stores that convert between the type in memory and the type computed in.
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"
#include "jaxlib_ext/ffi/tensor.h"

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
    return __builtin_convertvector(WidenBooleans(raw), Vector<T>);
  }
};

struct SixteenBits {
  using Element = uint16_t;
  using Raw = LanesOf<uint16_t, float>;
};

struct Bfloat16 : SixteenBits {
  static JAX_EXT_INLINE Vector<float> Widen(Raw raw) { return WidenBfloat16(raw); }
  static JAX_EXT_INLINE Raw Narrow(Vector<float> value) {
    return __builtin_convertvector(Rounded(value) >> 16, Raw);
  }
  // The result is in the upper half of each lane.
  static JAX_EXT_INLINE Bits<float> Rounded(Vector<float> value) {
    const auto bits = BitCast<Bits<float>>(value);
    return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  }
};

struct Float16 : SixteenBits {
  static JAX_EXT_INLINE Vector<float> Widen(Raw raw) { return WidenFloat16(raw); }
  static JAX_EXT_INLINE Raw Narrow(Vector<float> value) { return NarrowFloat16(value); }
};

struct Int8 {
  using Element = int8_t;
  using Raw = LanesOf<int8_t, float>;
  static JAX_EXT_INLINE Vector<float> Widen(Raw raw) { return WidenInt8(raw); }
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
    raw = LoadFirst<decltype(raw)>(from, bytes);
  }
  return Format::Widen(raw);
}

template <class Format>
JAX_EXT_INLINE auto ReadElement(Format, const void* row, int64_t index) {
  typename Format::Raw raw = {};
  raw[0] = static_cast<const typename Format::Element*>(row)[index];
  return Format::Widen(raw)[0];
}

template <class Format, class T>
JAX_EXT_INLINE void WriteElement(Format, void* row, int64_t index, T value) {
  static_cast<typename Format::Element*>(row)[index] = Format::Narrow(Splat(value))[0];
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
    StoreFirst(to, bytes, raw);
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

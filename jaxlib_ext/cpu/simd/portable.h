// The operations that an instruction set may do better, in the compiler's generic vectors. The
// header of each instruction set defines those that it can, and names the others from here.
#pragma once

#include <cstdint>
#include <cstring>

#define JAX_EXT_INLINE inline __attribute__((always_inline))
#define JAX_EXT_OUT_OF_LINE __attribute__((noinline))
#define JAX_EXT_UNROLL _Pragma("GCC unroll 32")

namespace jax_ext::JAX_EXT_ISA {

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes>
using Simd = typename VectorOf<T, Lanes>::Type;

template <class To, class From>
JAX_EXT_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

namespace portable {

// As many lanes of T as V has.
template <class T, class V>
using Like = Simd<T, sizeof(V) / sizeof(V{}[0])>;

// a * b + c, rounded once where the instruction set can.
template <class V>
JAX_EXT_INLINE V MultiplyAdd(V a, V b, V c) {
  return a * b + c;
}

// These two return `b` where either is NaN, as x86 does in one instruction.
template <class V>
JAX_EXT_INLINE V Larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
JAX_EXT_INLINE V Smaller(V a, V b) {
  return a < b ? a : b;
}

template <class Bytes>
JAX_EXT_INLINE auto WidenBooleans(Bytes raw) {
  return __builtin_convertvector(__builtin_convertvector(raw, Like<int32_t, Bytes>),
                                 Like<float, Bytes>);
}

template <class Halves>
JAX_EXT_INLINE auto ZeroExtend(Halves raw) {
  return __builtin_convertvector(raw, Like<uint32_t, Halves>);
}

template <class Bytes>
JAX_EXT_INLINE auto WidenInt8(Bytes raw) {
  return WidenBooleans(raw);
}

template <class Halves>
JAX_EXT_INLINE auto WidenBfloat16(Halves raw) {
  return BitCast<Like<float, Halves>>(ZeroExtend(raw) << 16);
}

template <class Halves, class Floats = Like<float, Halves>, class Words = Like<uint32_t, Halves>>
JAX_EXT_INLINE Floats WidenFloat16(Halves raw) {
  const Words bits = ZeroExtend(raw), size = bits & 0x7fff;
  const Words normal = (size << 13) + (112 << 23);
  // Counted in units of 2^-24, the spacing of the floats next to 0.5.
  const auto subnormal = BitCast<Words>(BitCast<Floats>(size | 0x3f000000) - 0.5f);
  const Words wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return BitCast<Floats>(wide | (bits & 0x8000) << 16);
}

template <class Floats, class Words = Like<uint32_t, Floats>>
JAX_EXT_INLINE auto NarrowFloat16(Floats value) {
  const Words bits = BitCast<Words>(value), size = bits & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = BitCast<Words>(BitCast<Floats>(size) + 0.5f) & 0x7ff;
  const Words special = (Words(size > 0x7f800000) & 0x200) | 0x7c00;
  const Words narrow = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
  return __builtin_convertvector(narrow | (bits >> 16 & 0x8000), Like<uint16_t, Floats>);
}

template <class Bytes>
JAX_EXT_INLINE auto ZeroExtendBytes(Bytes raw) {
  return __builtin_convertvector(raw, Like<int32_t, Bytes>);
}

template <class Words>
JAX_EXT_INLINE auto LowestBytes(Words words) {
  return __builtin_convertvector(words, Like<uint8_t, Words>);
}

// Each half of a lane gets the sum of two products, of an unsigned byte and a signed one. The sum
// must fit in its signed 16 bits.
template <class Words, class Integers>
JAX_EXT_INLINE Integers DotBytePairs(Words unsigned_bytes, Integers signed_bytes) {
  using Halves = Simd<uint16_t, sizeof(Words) / 2>;
  using Shorts = Simd<int16_t, sizeof(Words) / 2>;
  const auto a = BitCast<Halves>(unsigned_bytes), b = BitCast<Halves>(signed_bytes);
  const auto upper = [](Halves x) { return BitCast<Halves>(BitCast<Shorts>(x) >> 8); };
  return BitCast<Integers>((a & 0xff) * upper(b << 8) + (a >> 8) * upper(b));
}
// The sum of each lane's two signed halves.
template <class Integers>
JAX_EXT_INLINE Integers SumHalves(Integers halves) {
  using Words = Simd<uint32_t, sizeof(Integers) / 4>;
  return (BitCast<Integers>(BitCast<Words>(halves) << 16) >> 16) + (halves >> 16);
}

// These two move fewer bytes than a vector has, and touch no others. The rest loads as zeros.
template <class V>
JAX_EXT_INLINE V LoadFirst(const char* from, int64_t bytes) {
  V padded = {};
  std::memcpy(&padded, from, bytes);
  return padded;
}
template <class V>
JAX_EXT_INLINE void StoreFirst(char* to, int64_t bytes, V value) {
  std::memcpy(to, &value, bytes);
}

}  // namespace portable
}  // namespace jax_ext::JAX_EXT_ISA

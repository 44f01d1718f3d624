// Integer products with an instruction that adds four products of bytes to each 32-bit lane: VNNI
// on x86, and the dot product on Arm. It is in assembly, so that the compiler cannot use the
// feature anywhere else.
#include "jaxlib_ext/cpu/matmul/kernels/integer_tile.h"

#if defined(JAX_EXT_HAS_BYTE_DOTS)
namespace jax_ext::JAX_EXT_ISA {
namespace {

#if defined(__AVX512F__)
constexpr Features kNeeded = kAvx512Vnni;
template <int Width>
struct ByteDots : IntegerProducts<Width> {
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(a));
    return sum;
  }
};
#elif defined(__AVX2__)
constexpr Features kNeeded = kAvxVnni;
template <int Width>
struct ByteDots : IntegerProducts<Width> {
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(a));
    return sum;
  }
};
#else
// Arm's takes signed bytes on both sides.
constexpr Features kNeeded = kNeonDot;
template <int Width>
struct ByteDots : IntegerProducts<Width> {
  static constexpr int kOffset = Width == 8 ? 128 : 0;

  static JAX_EXT_INLINE Bits<float> Load(Bits<float> bytes) {
    return bytes ^ kOffset * 0x01010101u;
  }
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    asm(JAX_EXT_ENCODED(0x4e809400) : "+w"(sum) : "w"(weights), "w"(a));  // sdot
    return sum;
  }
};
#endif

}  // namespace

extern constexpr auto kUint8Dots = IntegerMicrokernel<ByteDots<8>>(kNeeded);
extern constexpr auto kUint4Dots = IntegerMicrokernel<ByteDots<4>>(kNeeded);

}  // namespace jax_ext::JAX_EXT_ISA
#endif

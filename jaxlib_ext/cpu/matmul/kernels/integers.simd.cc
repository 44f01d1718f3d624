// Integer products for processors that have no dot product of bytes.
#include "jaxlib_ext/cpu/matmul/kernels/integer_tile.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Half of the registers go to the weights and to products on their way.
template <int Width>
struct PairedProducts : IntegerProducts<Width, kRegisters / 2> {
  // The rounding of the activations keeps each pair of products within 16 bits.
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    return sum + DotBytes(weights, a);
  }
};

}  // namespace

extern constexpr auto kUint8Integers = IntegerMicrokernel<PairedProducts<8>>(0);
extern constexpr auto kUint4Integers = IntegerMicrokernel<PairedProducts<4>>(0);

}  // namespace jax_ext::JAX_EXT_ISA

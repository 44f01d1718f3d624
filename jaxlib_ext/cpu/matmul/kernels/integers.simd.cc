// Integer products for processors that have no dot product of bytes.
#include "jaxlib_ext/cpu/matmul/kernels/integer_tile.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// A third of the registers go to the weights and to products on their way.
constexpr int kSums = kRegisters / 2;

struct SmallWeights : IntegerProducts<4, kSums> {
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    return sum + DotBytes(weights, a);
  }
};

// Two products of whole bytes could saturate their sum in 16 bits. So the weights are centred, and
// their signs move across to the activations. No pair then exceeds 2 * 128 * 127.
struct FullWeights : IntegerProducts<8, kSums> {
  static constexpr int kOffset = 128;
  using Bytes = Vector<int8_t>;
  struct Weights {
    Bytes centred;
    Bits<float> magnitudes;
  };

  static JAX_EXT_INLINE Weights Load(Bits<float> bytes) {
    const auto centred = BitCast<Bytes>(bytes ^ 0x80808080);
    return {centred, BitCast<Bits<float>>(WithSignOf(centred, centred))};
  }
  static JAX_EXT_INLINE Integers Add(Integers a, const Weights& weights, Integers sum) {
    const auto with_signs = BitCast<Integers>(WithSignOf(BitCast<Bytes>(a), weights.centred));
    return sum + DotBytes(weights.magnitudes, with_signs);
  }
};

}  // namespace

extern constexpr auto kUint8Integers = IntegerMicrokernel<FullWeights>(0);
extern constexpr auto kUint4Integers = IntegerMicrokernel<SmallWeights>(0);

}  // namespace jax_ext::JAX_EXT_ISA

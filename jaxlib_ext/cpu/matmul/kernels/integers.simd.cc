// Integer products for processors that have no dot product of bytes.
#include "jaxlib_ext/cpu/matmul/kernels/integer_tile.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Half of the registers go to the weights and to products on their way.
template <int Width>
struct PairedProducts : IntegerProducts<Width, kRegisters / 2> {
  // The rounding of the activations keeps each pair of products within 16 bits.
  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    return sum + SumHalves(DotBytePairs(weights, a));
  }
};

// Products with 4 bits are so small that those of a short run add up within 16 bits.
struct ShortSums : IntegerProducts<4, kRegisters / 2> {
  static constexpr int64_t kLongestRun = 64;
  static_assert(kLongestRun / kInputsInWord * 15 * 128 <= INT16_MAX);

  static JAX_EXT_INLINE Integers Add(Integers a, Bits<float> weights, Integers sum) {
    using Halves = Simd<uint16_t, 2 * kLanes<float>>;
    return BitCast<Integers>(BitCast<Halves>(sum) + BitCast<Halves>(DotBytePairs(weights, a)));
  }
  static JAX_EXT_INLINE Integers Finish(Integers sum) { return SumHalves(sum); }
};

constexpr auto kShortRuns = IntegerMicrokernel<ShortSums>(0);

const Microkernel<float>* ShortSumsIfTheyFit(int64_t, const PreparedFormat& format) {
  return format.RunLength() <= ShortSums::kLongestRun ? &kShortRuns : nullptr;
}

constexpr Microkernel<float> Uint4Integers() {
  Microkernel<float> kernel = IntegerMicrokernel<PairedProducts<4>>(0);
  kernel.substitute = ShortSumsIfTheyFit;
  return kernel;
}

}  // namespace

extern constexpr auto kUint8Integers = IntegerMicrokernel<PairedProducts<8>>(0);
extern constexpr auto kUint4Integers = Uint4Integers();

}  // namespace jax_ext::JAX_EXT_ISA

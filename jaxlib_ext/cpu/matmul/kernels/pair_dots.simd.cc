// Outer products of two bfloat16 matrices, with an instruction that adds the products of a pair to
// each lane: AVX512-BF16 on x86, and BFDOT on Arm. Each product is exact, and the sums are float32.
// Both flush subnormals, as all our kernels do. Arm's rounds its sums to odd.
#include "jaxlib_ext/cpu/matmul/kernels/pairs.h"
#include "jaxlib_ext/cpu/matmul/kernels/panel_tiles.h"

#if defined(JAX_EXT_HAS_PAIR_DOTS)
namespace jax_ext::JAX_EXT_ISA {
namespace {

// In assembly, so that the compiler cannot use the feature anywhere else.
#if defined(__AVX512F__)
constexpr Features kNeeded = kAvx512Bf16;
JAX_EXT_INLINE Vector<float> AddPairs(Pairs a, Pairs b, Vector<float> sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr Features kNeeded = kNeonBf16;
JAX_EXT_INLINE Vector<float> AddPairs(Pairs a, Pairs b, Vector<float> sum) {
  asm(JAX_EXT_ENCODED(0x6e40fc00) : "+w"(sum) : "w"(a), "w"(b));  // bfdot
  return sum;
}
#endif

struct PairProducts {
  using Sum = float;
  static constexpr TileSizes kSizes = kVectorTileSizes<float>;
  static constexpr bool kGroupsLieApart = false;

  static JAX_EXT_INLINE Pairs BroadcastA(const float* word) {
    uint32_t pair;
    std::memcpy(&pair, word, sizeof pair);
    return Splat(pair);
  }
  static JAX_EXT_INLINE Pairs LoadB(const Tiles<float>&, const char* step, int vector) {
    return LoadPairs(step + vector * sizeof(Pairs));
  }
  static JAX_EXT_INLINE Vector<float> Add(Pairs a, Pairs b, Vector<float> sum) {
    return AddPairs(a, b, sum);
  }
};

struct PanelPairProducts : PairProducts {
  static constexpr TileSizes kSizes = PanelTileSizes();
  static constexpr bool kGroupsLieApart = true;

  static JAX_EXT_INLINE Pairs LoadB(const Tiles<float>& tiles, const char* step, int vector) {
    return PairsOfPanel(PanelOf(tiles, step, vector), vector % kVectorsInPanel);
  }
};

void MultiplyPairs(const Tiles<float>& tiles) { OuterProducts<PairProducts>::Multiply(tiles); }

constexpr TypeSet kTaken = SetOf(Type::kBfloat16);

}  // namespace

extern constexpr Microkernel<float> kBfloat16Pairs = {
    kNeeded, kTaken, kTaken, Layout::kPacked, PairProducts::kSizes, MultiplyPairs, kPairPacking};
extern constexpr Microkernel<float> kBfloat16PreparedPairs = {
    kNeeded,
    kTaken,
    kTaken,
    Layout::kPrepared,
    PanelPairProducts::kSizes,
    MultiplyPanels<OuterProducts<PanelPairProducts>>,
    kPairPacking};

}  // namespace jax_ext::JAX_EXT_ISA
#endif

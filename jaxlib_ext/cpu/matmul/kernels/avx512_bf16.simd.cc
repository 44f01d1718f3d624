// Outer products of two bfloat16 matrices, two steps of depth at a time, with AVX512-BF16. Each
// product is exact, and the sums are float32.
//
// A packed word holds two neighbours in depth, with the first in its lower half. a is packed as
// [row][word], and b as [word][column].
#include "jaxlib_ext/cpu/matmul/kernels/panel_tiles.h"
#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kWords = kLanes<float>;

// A format for simd/storage.h that reads a vector of pairs as it is.
struct UnconvertedPairs {
  using Element = uint16_t;
  using Raw = Vector<uint16_t>;
  static JAX_EXT_INLINE Words Widen(Raw raw) { return BitCast<Words>(raw); }
};

// Rounds float32, for a caller that allows it.
void RoundA(StoredRows from, Rows<float> to) {
  for (int64_t row = 0; row < from.count; ++row) {
    const char* start = from[row];
    char* target = reinterpret_cast<char*>(to.data + row * to.stride);
    EachVector<float>(from.width, [&](int64_t column, int64_t end) __attribute__((always_inline)) {
      const Vector<float> values = start ? Read(Native<float>{}, start, column, end) : Floats{};
      Write(Bfloat16{}, target, column, column + kLanes<float>, values);
    });
  }
}

void PackA(StoredRows from, Rows<float> to) {
  if (from.type == Type::kFloat32) return RoundA(from, to);
  for (int64_t row = 0; row < from.count; ++row) {
    const char* start = from[row];
    for (int64_t column = 0; column < from.width; column += 2 * kWords) {
      const Words pairs = start ? Read(UnconvertedPairs{}, start, column, from.width) : Words{};
      std::memcpy(to.data + row * to.stride + column / 2, &pairs, sizeof pairs);
    }
  }
}

// Transposes and scales in float32, a piece at a time, and then joins the upper halves.
void PackB(StoredRows from, Rows<float> to, float scale) {
  constexpr int64_t kDepth = 128;
  alignas(64) float wide[(kDepth + 1) * kWords];  // With room for the last step's partner.
  const auto bits_of = [&](int64_t step) { return BitCast<Words>(Load(wide + step * kWords)); };
  for (int64_t column = 0; column < from.count; column += kWords) {
    const Range columns{column, Min(from.count, column + kWords)};
    for (int64_t first = 0; first < from.width; first += kDepth) {
      const Range steps{first, Min(from.width, first + kDepth)};
      Pack<float>::Transposed(from.Block(columns, steps), {wide, kWords}, scale);
      Store(wide + steps.size() * kWords, Vector<float>{});
      for (int64_t i = 0; i < steps.size(); i += 2) {
        const Words pairs = bits_of(i) >> 16 | (bits_of(i + 1) & 0xffff0000);
        std::memcpy(to.data + (first + i) / 2 * to.stride + column, &pairs, sizeof pairs);
      }
    }
  }
}

struct PairProducts {
  using Sum = float;
  static constexpr TileSizes kSizes = kVectorTileSizes<float>;
  static constexpr bool kGroupsLieApart = false;

  static JAX_EXT_INLINE Words BroadcastA(const float* word) {
    uint32_t pair;
    std::memcpy(&pair, word, sizeof pair);
    return Splat(pair);
  }
  static JAX_EXT_INLINE Words LoadB(const Tiles<float>&, const char* step, int vector) {
    Words pairs;
    std::memcpy(&pairs, step + vector * sizeof pairs, sizeof pairs);
    return pairs;
  }
  // In assembly, so that the compiler cannot use the feature anywhere else.
  static JAX_EXT_INLINE Vector<float> Add(Words a, Words b, Vector<float> sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// A prepared panel has a row for each step, so one shuffle makes pairs of two rows.
struct PanelPairProducts : PairProducts {
  static constexpr TileSizes kSizes = PanelTileSizes();
  static constexpr bool kGroupsLieApart = true;

  static JAX_EXT_INLINE Words LoadB(const Tiles<float>& tiles, const char* step, int vector) {
    const Words columns = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words places = columns | (columns + kWords) << 16;
    const __m512i rows = _mm512_loadu_si512(PanelOf(tiles, step, vector));
    return Words(_mm512_maskz_permutexvar_epi16(~0u, __m512i(places), rows));
  }
};

void MultiplyPairs(const Tiles<float>& tiles) { OuterProducts<PairProducts>::Multiply(tiles); }

}  // namespace

extern constexpr Microkernel<float> kBfloat16Pairs = {
    kAvx512Bf16,          SetOf(Type::kBfloat16), SetOf(Type::kBfloat16), Layout::kPacked,
    PairProducts::kSizes, MultiplyPairs,          {2, PackA, PackB}};
extern constexpr Microkernel<float> kBfloat16PreparedPairs = {
    kAvx512Bf16,       SetOf(Type::kBfloat16),    SetOf(Type::kBfloat16),
    Layout::kPrepared, PanelPairProducts::kSizes, MultiplyPanels<OuterProducts<PanelPairProducts>>,
    {2, PackA}};

}  // namespace jax_ext::JAX_EXT_ISA

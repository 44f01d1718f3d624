// The tile for rounded activations and version 2 of prepared weights.
//
// A step is a word of four inputs. Over a run, the sums are exact 32-bit integers. At its end they
// are scaled by the weights' group and the activations' run, and added to totals in float32. So all
// these microkernels give the same bits, wherever multiply-adds are fused.
//
// A microkernel supplies a struct `Op` with these members:
//   kSizes             its tiles
//   kWidth             the bits of a weight
//   Weights Load(Bits<float> bytes)              readies a vector of unsigned weights
//   Integers Add(Integers a, Weights, Integers)  adds each lane's four products to its sum
//   kOffset            what Add has subtracted from every weight, to make it signed
#pragma once

#include "jaxlib_ext/cpu/matmul/kernels/groups.h"
#include "jaxlib_ext/cpu/matmul/rounding.h"

namespace jax_ext::JAX_EXT_ISA {

template <int Width, int MostSums = kMostSums>
struct IntegerProducts {
  using Sum = float;
  static constexpr TileSizes kSizes = PanelTileSizes(MostSums);
  static constexpr int kWidth = Width;
  static constexpr int kOffset = 0;

  static JAX_EXT_INLINE Bits<float> Load(Bits<float> bytes) { return bytes; }
};

template <class Op, int Height, int Panels>
class IntegerTile {
  static constexpr int kVectors = Panels * kVectorsInPanel;
  static constexpr int kStepsInGrain = kInputGrain / kInputsInWord;
  static constexpr int kStepsInLine = 8 / Op::kWidth;

 public:
  static void Run(const Tiles<float>& tiles) {
    const PreparedMatrix& matrix = *tiles.prepared;
    const int64_t run = matrix.format.RunLength() / kInputsInWord, stride = tiles.a.row_stride;
    // From the first step's word to its run's summary.
    const int64_t to_summary = IntegerWords(matrix.inputs) - tiles.first_step +
                               tiles.first_step / run * sizeof(RunSummary) / sizeof(float);
    const GrainPrefetcher<Panels> prefetcher(tiles, kStepsInGrain);
    const Groups<kVectors> first_groups(tiles, tiles.first_step * kInputsInWord);
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      TileSums<float, Height, kVectors> totals;
      totals.Clear();
      // Large tiles keep their totals in memory. Left to choose, GCC would put some sums there.
      if constexpr (2 * Height * kVectors > kMostSums) asm("" : : "r"(&totals) : "memory");
      Groups<kVectors> groups = first_groups;
      const float* a = tiles.a.data + tile * Height * stride;
      const float* summary = a + to_summary;
      const char* line = tiles.b;
      for (int64_t left = tiles.depth; left > 0; left -= run) {
        IntegerTile sums;
        sums.Start(groups, summary, stride);
        const bool prefetches = prefetcher.is_active();
        if (prefetches) groups.PrefetchBeside();
        const float* const end = a + Min(left, run);
        do {
          if (prefetches) prefetcher.Fetch();
          for (int step = 0; step < kStepsInGrain; step += kStepsInLine) {
            sums.AddLine(tiles, a, stride, line);
            a += kStepsInLine;
            line += kLineBytes;
          }
        } while (a != end);
        sums.AddTo(totals, groups, summary, stride);
        if constexpr (2 * Height * kVectors > kMostSums) asm("" : : : "memory");
        groups.Advance(run * kInputsInWord);
        summary += sizeof(RunSummary) / sizeof(float);
      }
      totals.Finish(tiles, tile * Height);
    }
  }

 private:
  static JAX_EXT_INLINE Integers Broadcast(const float* word) {
    int32_t bits;
    std::memcpy(&bits, word, sizeof bits);
    return Splat(bits);
  }
  static JAX_EXT_INLINE RunSummary SummaryAt(const float* words) {
    RunSummary summary;
    std::memcpy(&summary, words, sizeof summary);
    return summary;
  }

  // The sums start with what the zero points take away.
  JAX_EXT_INLINE void Start(const Groups<kVectors>& groups, const float* summary, int64_t stride) {
    const auto start = [&](const auto& zero_points) __attribute__((always_inline)) {
      EachPlace<Height, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
        const Integers negated = Splat(SummaryAt(summary + row * stride).negated);
        sums_[row][vector] = negated * (zero_points(vector) - Op::kOffset);
      });
    };
    if (groups.has_zero_points())
      return start([&](int vector) { return groups.ZeroPoints(vector); });
    start([](int) { return 1 << (Op::kWidth - 1); });
  }

  JAX_EXT_INLINE void AddLine(const Tiles<float>& tiles, const float* a, int64_t stride,
                              const char* line) {
    JAX_EXT_UNROLL
    for (int step = 0; step < kStepsInLine; ++step) {
      decltype(Op::Load(Bits<float>{})) weights[kVectors];
      JAX_EXT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Bits<float> words = LoadWords(tiles, line, vector);
        weights[vector] = Op::Load(Op::kWidth == 8 ? words : words >> 4 * step & 0x0f0f0f0f);
      }
      EachPlace<Height, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
        sums_[row][vector] =
            Op::Add(Broadcast(a + row * stride + step), weights[vector], sums_[row][vector]);
      });
    }
  }

  JAX_EXT_INLINE void AddTo(TileSums<float, Height, kVectors>& totals,
                            const Groups<kVectors>& groups, const float* summary,
                            int64_t stride) const {
    Vector<float> scales[kVectors];
    groups.LoadScales(scales);
    EachPlace<Height, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
      const auto sum = __builtin_convertvector(sums_[row][vector], Vector<float>);
      Vector<float>& total = totals.at[row][vector];
      total =
          MultiplyAdd(sum * scales[vector], Splat(SummaryAt(summary + row * stride).scale), total);
    });
  }

  Integers sums_[Height][kVectors];
};

template <class Op>
constexpr Microkernel<float> IntegerMicrokernel(Features features) {
  return {
      features,          SetOf(Type::kInt8), SetOf(Op::kWidth == 8 ? Type::kUint8 : Type::kUint4),
      Layout::kPrepared, Op::kSizes,         MultiplyPanels<TileTable<IntegerTile, Op>>,
      {kInputsInWord}};
}

}  // namespace jax_ext::JAX_EXT_ISA

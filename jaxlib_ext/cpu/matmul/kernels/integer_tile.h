// The tile for rounded activations and version 2 of prepared weights.
//
// A step is a word of four inputs. Over a run, the sums are exact 32-bit integers. At its end they
// are scaled by the weights' group and the activations' run, and added to totals in float32. So all
// these microkernels give the same bits, wherever multiply-adds are fused.
//
// A microkernel supplies a struct `Op` with these members:
//   kSizes             its tiles
//   kWidth             the bits of a weight
//   Load(bytes)        readies a vector of unsigned weights
//   Add(a, weights, sums)  adds each lane's four products to its sum
//   Finish(sums)       gives them as 32-bit integers, at the end of a run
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
  static JAX_EXT_INLINE Integers Finish(Integers sums) { return sums; }
};

template <class Op, int Height, int Panels>
class IntegerTile {
  static constexpr int kVectors = Panels * kVectorsInPanel;
  static constexpr int kStepsInLine = 8 / Op::kWidth;
  static constexpr int kMiddle = 1 << (Op::kWidth - 1);
  // The zero point that the sums start from. Weights of 4 bits usually bring their own.
  static constexpr int kAssumedZero = Op::kWidth == 8 ? kMiddle : 0;
  static constexpr int kSummaryWords = sizeof(RunSummary) / sizeof(float);
  // Large tiles keep their totals in memory. Left to choose, GCC would put some sums there.
  static constexpr bool kTotalsFit = 2 * Height * kVectors <= kMostSums;
  using Totals = TileSums<float, Height, kVectors>;

 public:
  static void Run(const Tiles<float>& tiles) {
    const PreparedMatrix& matrix = *tiles.prepared;
    const int64_t run = matrix.format.RunLength() / kInputsInWord, stride = tiles.a.row_stride;
    // From the first step's word to its run's summary.
    const int64_t to_summary = IntegerWords(matrix.inputs) - tiles.first_step +
                               (tiles.first_step ? tiles.first_step / run * kSummaryWords : 0);
    const Groups<kVectors> first_groups(tiles, tiles.first_step * kInputsInWord);
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      Totals totals;
      totals.Clear();
      Groups<kVectors> groups = first_groups;
      const float* a = tiles.a.data + tile * Height * stride;
      const float* summary = a + to_summary;
      const char* line = tiles.b;
      for (int64_t left = tiles.depth; left > 0; left -= run) {
        if constexpr (!kTotalsFit) asm("" : : "r"(&totals), "r"(&groups) : "memory");
        if (tiles.prefetcher && tile == 0) groups.PrefetchAhead();
        IntegerTile own;
        own.Start(summary, stride);
        own.Separate();
        own.Accumulate(tiles, Min(left, run), a, line);
        own.Separate();
        own.AddTo(totals, groups, summary, stride);
        groups.Advance(run * kInputsInWord);
        summary += kSummaryWords;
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

  // The sums start with what the assumed zero point takes away.
  JAX_EXT_INLINE void Start(const float* summary, int64_t stride) {
    EachPlace<Height, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
      sums_[row][vector] =
          Splat(SummaryAt(summary + row * stride).negated) * (kAssumedZero - Op::kOffset);
    });
  }

  // Gives each sum a register of its own here. Otherwise GCC moves them around in the inner loop.
  JAX_EXT_INLINE void Separate() {
    EachPlace<Height, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
      Integers sum = sums_[row][vector];
#if defined(__x86_64__)
      asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
      asm volatile("" : "+w"(sum));
#endif
      sums_[row][vector] = sum;
    });
  }

  JAX_EXT_INLINE void Accumulate(const Tiles<float>& tiles, int64_t depth, const float*& a,
                                 const char*& line) {
    const int64_t stride = tiles.a.row_stride;
    EachStretch<Panels>(tiles, depth, [&](int64_t steps) __attribute__((always_inline)) {
      do {
        AddLine(tiles, a, stride, line);
        a += kStepsInLine;
        line += kLineBytes;
        asm("" : "+r"(a), "+r"(line));  // As in outer_product.h.
      } while ((steps -= kStepsInLine) != 0);
    });
  }

  JAX_EXT_INLINE void AddLine(const Tiles<float>& tiles, const float* a, int64_t stride,
                              const char* line) {
    JAX_EXT_UNROLL
    for (int step = 0; step < kStepsInLine; ++step) {
      // The second half reads the line again, as a large tile has no registers to keep it in.
      if (step > 0 && !kTotalsFit) asm("" : "+r"(line));
      Bits<float> weights[kVectors];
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

  JAX_EXT_INLINE void AddTo(Totals& totals, const Groups<kVectors>& groups, const float* summary,
                            int64_t stride) const {
    Vector<float> scales[kVectors];
    groups.LoadScales(scales);
    const auto add = [&](auto has_zero_points) __attribute__((always_inline)) {
      JAX_EXT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Integers zero_points = has_zero_points ? groups.ZeroPoints(vector) : Splat(kMiddle);
        const Vector<float> shifts = ToFloats(zero_points - kAssumedZero);
        JAX_EXT_UNROLL
        for (int row = 0; row < Height; ++row) {
          const RunSummary own = SummaryAt(summary + row * stride);
          Vector<float> sum = ToFloats(Op::Finish(sums_[row][vector]));
          // This is exact, because all of these are whole numbers below 2^24.
          if constexpr (has_zero_points || kAssumedZero != kMiddle)
            sum = MultiplyAdd(shifts, ToFloats(Splat(own.negated)), sum);
          Vector<float>& total = totals.at[row][vector];
          total = MultiplyAdd(sum * scales[vector], Splat(own.scale), total);
        }
      }
    };
    if (groups.has_zero_points()) return add(std::true_type{});
    add(std::false_type{});
  }

  static JAX_EXT_INLINE Vector<float> ToFloats(Integers integers) {
    return __builtin_convertvector(integers, Vector<float>);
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

// jax_ext/_src/dense/rounding.py defines the rule, and this gives the same integers.
#include "jaxlib_ext/cpu/matmul/rounding.h"

#include "jaxlib_ext/cpu/simd/shuffle.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int kRuns = kLanes<float>;  // That are measured together, one in each lane.
constexpr int32_t kInfinityBits = 0x7f800000, kLeastHalfPeakBits = 0x08000000;
constexpr int32_t kUpperHalf = -0x10000;
// Adding this rounds to a whole number, and leaves that in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

// Where a run is read from, and where its integers and its summary go.
struct Run {
  const char* row;
  Range inputs;
  char *integers, *summary;
};

// The bits of a magnitude order as an integer does, with infinity and then NaN on top.
constexpr auto LargerBits = [](Integers a, Integers b) { return a > b ? a : b; };
JAX_EXT_INLINE Integers MagnitudeBits(Vector<float> x) { return BitCast<Integers>(x) & INT32_MAX; }

// Calls use(offset, values) for each vector of a run, with zeros past its end.
template <class Format, class Use>
JAX_EXT_INLINE void EachOfRun(Format format, const Run& run, const Use& use) {
  const char* first = run.row + run.inputs.begin * sizeof(typename Format::Element);
  const auto read = [&](int64_t at, int64_t end)
                        __attribute__((always_inline)) { use(at, Read(format, first, at, end)); };
  // The usual length is a constant here, so that its short loop is unrolled.
  if (run.inputs.size() == kLongestRun) return EachVector<float>(kLongestRun, read);
  EachVector<float>(run.inputs.size(), read);
  for (int64_t at = Padded<float>(run.inputs.size()); at % kInputGrain; at += kLanes<float>) {
    use(at, Vector<float>{});
  }
}

template <class Format>
JAX_EXT_INLINE void RoundRuns(Format format, const Run* runs, int count) {
  // These are halves of the peaks, as the sum of two values could overflow.
  Integers lanes[kRuns] = {};
  for (int i = 0; i < count; ++i) {
    Integers peaks = {};
    EachOfRun(format, runs[i], [&](int64_t, Vector<float> values) __attribute__((always_inline)) {
      const Vector<float> halves = values * 0.5f, pairs = halves + SwapNeighbours<float>(halves);
      peaks = LargerBits(peaks, LargerBits(MagnitudeBits(halves), MagnitudeBits(pairs)));
    });
    lanes[i] = peaks;
  }
  const Integers peaks = ReduceEach<int32_t>(lanes, LargerBits);
  const Integers is_finite = peaks < kInfinityBits;
  const Integers bounded =
      is_finite ? LargerBits(peaks, Splat(kLeastHalfPeakBits)) : Splat(INT32_MAX);
  const Vector<float> quotients = 63 / BitCast<Vector<float>>(bounded & kUpperHalf);
  const auto factors =
      BitCast<Vector<float>>(is_finite & (BitCast<Bits<float>>(quotients) + 0x8000) & kUpperHalf);

  for (Integers& lane : lanes) lane = Integers{};
  for (int i = 0; i < count; ++i) {
    const Vector<float> factor = Splat(factors[i]);
    char* const to = runs[i].integers;
    Bits<float> sums = {};
    EachOfRun(format, runs[i],
              [&](int64_t at, Vector<float> values) __attribute__((always_inline)) {
                const Bits<float> integers =
                    BitCast<Bits<float>>(values * factor + kRounder) - BitCast<uint32_t>(kRounder);
                sums += integers;
                const auto bytes = LowestBytes(integers);
                std::memcpy(to + at, &bytes, sizeof bytes);
              });
    // A run that is not finite has any integers. Its scale of NaN hides them.
    lanes[i] = BitCast<Integers>(sums) & is_finite[i];
  }
  const Integers negated = -SumEach<int32_t>(lanes);
  const Vector<float> scales = is_finite ? 1 / factors : Splat(__builtin_nanf(""));
  for (int i = 0; i < count; ++i) {
    const RunSummary summary{scales[i], negated[i]};
    std::memcpy(runs[i].summary, &summary, sizeof summary);
  }
}

}  // namespace

void RoundRows(StoredRows from, int64_t run_length, Rows<float> to) {
  WithFormat<float>(from.type, [&](auto format) {
    Run runs[kRuns];
    int count = 0;
    for (int64_t row = 0; row < from.count; ++row) {
      char* integers = reinterpret_cast<char*>(to.data + row * to.stride);
      char* summary = integers + IntegerWords(from.width) * sizeof(float);
      for (int64_t first = 0; first < from.width; first += run_length) {
        const Range inputs{first, Min(from.width, first + run_length)};
        runs[count++] = {from[row], inputs, integers + first, summary};
        summary += sizeof(RunSummary);
        if (count < kRuns && (row + 1 < from.count || inputs.end < from.width)) continue;
        RoundRuns(format, runs, count);
        count = 0;
      }
    }
  });
}

}  // namespace jax_ext::JAX_EXT_ISA

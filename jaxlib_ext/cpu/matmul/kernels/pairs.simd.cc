#include "jaxlib_ext/cpu/matmul/kernels/pairs.h"

#include "jaxlib_ext/cpu/simd/shuffle.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kWords = kLanes<float>;

// A format for simd/storage.h that reads a vector of pairs as it is.
struct UnconvertedPairs {
  using Element = uint16_t;
  using Raw = Vector<uint16_t>;
  static JAX_EXT_INLINE Pairs Widen(Raw raw) { return Pairs(raw); }
};

// A vector whose upper halves are the nearest bfloat16 values. It is zero past the row's end.
template <class Format>
JAX_EXT_INLINE Vector<float> ReadRounded(Format format, const char* row, int64_t at, int64_t end) {
  if (!row || at >= end) return Vector<float>{};
  const Vector<float> values = Read(format, row, at, end);
  if constexpr (std::is_same_v<Format, Bfloat16>) return values;
  return Vector<float>(Bfloat16::Rounded(values));
}

template <class Format>
JAX_EXT_INLINE Pairs ReadPairs(Format format, const char* row, int64_t at, int64_t end) {
  if constexpr (std::is_same_v<Format, Bfloat16>) {
    return row ? Read(UnconvertedPairs{}, row, at, end) : Pairs{};
  } else {
    return JoinNeighbours(ReadRounded(format, row, at, end),
                          ReadRounded(format, row, at + kWords, end));
  }
}

}  // namespace

void PackRowsInPairs(StoredRows from, Rows<float> to) {
  WithFormat<float>(from.type, [=](auto format) {
    for (int64_t row = 0; row < from.count; ++row) {
      const char* start = from[row];
      for (int64_t at = 0; at < from.width; at += 2 * kWords) {
        StorePairs(to.data + row * to.stride + at / 2, ReadPairs(format, start, at, from.width));
      }
    }
  });
}

void PackColumnsInPairs(StoredRows from, Rows<float> to, float scale) {
  constexpr int64_t kSteps = 16 * kWords;  // Enough of each stored row to read it as a stream.
  alignas(64) float rows[kWords][kSteps / 2];
  for (int64_t column = 0; column < from.count; column += kWords) {
    const Range columns{column, Min(from.count, column + kWords)};
    for (int64_t first = 0; first < from.width; first += kSteps) {
      const Range steps{first, Min(from.width, first + kSteps)};
      PackRowsInPairs(from.Block(columns, steps), {rows[0], kSteps / 2});
      for (int64_t word = 0, words = CeilDiv(steps.size(), 2); word < words; word += kWords) {
        Vector<float> square[kWords];
        JAX_EXT_UNROLL
        for (int i = 0; i < kWords; ++i) {
          square[i] = i < columns.size() ? Load(rows[i] + word) : Vector<float>{};
        }
        Transpose<float>(square);
        JAX_EXT_UNROLL
        for (int i = 0; i < kWords; ++i) {
          if (word + i >= words) continue;
          const Pairs pairs = Pairs(square[i]);
          StorePairs(to.data + (first / 2 + word + i) * to.stride + column,
                     JoinSteps(Vector<float>(pairs << 16) * scale,
                               Vector<float>(pairs & kUpperHalf) * scale));
        }
      }
    }
  }
}

void PackStepsInPairs(StoredRows from, Rows<float> to) {
  WithFormat<float>(from.type, [=](auto format) {
    for (int64_t step = 0; step < from.count; step += 2) {
      const char *first = from[step], *second = step + 1 < from.count ? from[step + 1] : nullptr;
      float* target = to.data + step / 2 * to.stride;
      EachVector<float>(from.width, [&](int64_t at, int64_t end) __attribute__((always_inline)) {
        StorePairs(target + at, JoinSteps(ReadRounded(format, first, at, end),
                                          ReadRounded(format, second, at, end)));
      });
    }
  });
}

}  // namespace jax_ext::JAX_EXT_ISA

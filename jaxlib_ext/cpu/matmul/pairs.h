// The product of bfloat16 matrices that multiplies two steps of depth at once, for builds with
// kHasPairProducts. Each product is exact and the sums are float32.
#pragma once

#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {

// The bits of two neighbours in depth, with the first in the lower half.
enum class Bfloat16Pair : uint32_t {};

// T is float. As a template, it is compiled only in the builds that use it.
template <class T>
struct PairedProduct {
  static constexpr Type kStored = Type::kBfloat16;
  using PackedA = Bfloat16Pair;
  using PackedB = Bfloat16Pair;
  using Sum = T;
  static constexpr int kPackedDepth = 2;

  static void PackA(StoredRows from, Rows<Bfloat16Pair> to) {
    for (int64_t row = 0; row < from.count; ++row) {
      const char* start = from[row];
      for (int64_t column = 0; column < from.width; column += 2 * kLanes<T>) {
        const auto pairs = start ? Read(Unconverted{}, start, column, from.width) : Bits<T>{};
        std::memcpy(to.data + row * to.stride + column / 2, &pairs, sizeof pairs);
      }
    }
  }

  // The scale is a power of two, or 0, so that bfloat16 can hold the results.
  static void PackB(StoredRows from, Rows<Bfloat16Pair> to, T scale) {
    constexpr int64_t kDepth = 128;
    alignas(64) T wide[(kDepth + 1) * kLanes<T>];  // With room for the last step's partner.
    const auto bits = [&](int64_t step) { return BitCast<Bits<T>>(Load(wide + step * kLanes<T>)); };
    for (int64_t lane = 0; lane < from.count; lane += kLanes<T>) {
      for (int64_t first = 0; first < from.width; first += kDepth) {
        const Range steps{first, Min(from.width, first + kDepth)};
        Pack<T>::Transposed(from.Block({lane, Min(from.count, lane + kLanes<T>)}, steps),
                            {wide, kLanes<T>}, scale);
        Store(wide + steps.size() * kLanes<T>, Vector<T>{});
        for (int64_t i = 0; i < steps.size(); i += 2) {
          const Bits<T> pairs = bits(i) >> 16 | (bits(i + 1) & 0xffff0000);
          std::memcpy(to.data + (first + i) / 2 * to.stride + lane, &pairs, sizeof pairs);
        }
      }
    }
  }

  static JAX_EXT_INLINE Vector<T> Step(const Bfloat16Pair* a, const Bfloat16Pair* b,
                                       Vector<T> sum) {
    Bits<T> pairs;
    std::memcpy(&pairs, b, sizeof pairs);
    return AddPairProducts(Splat(static_cast<uint32_t>(*a)), pairs, sum);
  }
  template <class EachSum>
  JAX_EXT_INLINE void Finish(const EachSum& each_sum) const {
    if (factor != 1) each_sum([&](Vector<T>& sum, int, int) { sum *= factor; });
  }

  T factor = 1;  // Of the whole product.

 private:
  struct Unconverted {
    using Element = uint16_t;
    using Raw = Vector<uint16_t>;
    static JAX_EXT_INLINE Bits<T> Widen(Raw raw) { return BitCast<Bits<T>>(raw); }
  };
};

}  // namespace jax_ext::JAX_EXT_ISA

// Pairs of bfloat16, which is how every matrix unit takes them. A pair is a word that holds two
// neighbours in depth, with the first in its lower half. a is [row][word], and b is [word][column].
#pragma once

#include "jaxlib_ext/cpu/matmul/microkernel.h"

namespace jax_ext::JAX_EXT_ISA {

using Pairs = Bits<float>;
constexpr uint32_t kUpperHalf = 0xffff0000;

JAX_EXT_INLINE Pairs LoadPairs(const void* from) {
  Pairs pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return pairs;
}
JAX_EXT_INLINE void StorePairs(float* to, Pairs pairs) { std::memcpy(to, &pairs, sizeof pairs); }

// Counts the halves of a and then b. Lane i of the result pairs halves First + i Stride and the one
// Gap after it.
template <int First, int Stride, int Gap, int... Half>
JAX_EXT_INLINE Pairs PickHalves(Pairs a, Pairs b, std::integer_sequence<int, Half...>) {
  using V = Vector<uint16_t>;
#if defined(__clang__)
  return Pairs(__builtin_shufflevector(V(a), V(b), First + Half / 2 * Stride + Half % 2 * Gap...));
#else
  return Pairs(__builtin_shuffle(V(a), V(b), V{First + Half / 2 * Stride + Half % 2 * Gap...}));
#endif
}
template <int First, int Stride, int Gap>
JAX_EXT_INLINE Pairs PickHalves(Pairs a, Pairs b) {
  return PickHalves<First, Stride, Gap>(a, b, std::make_integer_sequence<int, kLanes<uint16_t>>{});
}

// These two keep the upper halves of floats. The first pairs each lane of one step with the same
// lane of the next. The second pairs neighbours, in two vectors that follow each other in depth.
JAX_EXT_INLINE Pairs JoinSteps(Vector<float> first, Vector<float> second) {
  return Pairs(first) >> 16 | (Pairs(second) & kUpperHalf);
}
JAX_EXT_INLINE Pairs JoinNeighbours(Vector<float> first, Vector<float> second) {
  return PickHalves<1, 4, 2>(Pairs(first), Pairs(second));
}

// A prepared panel has a row for each step, so one shuffle makes a vector of pairs from two rows.
JAX_EXT_INLINE Pairs PairsOfPanel(const char* rows, int vector) {
  constexpr int kCount = kLanes<float>;
  if constexpr (kCount == kPreparedWidth) {
    return PickHalves<0, 1, kCount>(LoadPairs(rows), LoadPairs(rows));
  } else {
    const char* from = rows + vector / 2 * sizeof(Pairs);
    const Pairs first = LoadPairs(from), second = LoadPairs(from + 2 * kPreparedWidth);
    return vector % 2 ? PickHalves<kCount, 1, 2 * kCount>(first, second)
                      : PickHalves<0, 1, 2 * kCount>(first, second);
  }
}

// These take any floating type, and round it to the nearest bfloat16.
void PackRowsInPairs(StoredRows from, Rows<float> to);
void PackColumnsInPairs(StoredRows from, Rows<float> to, float scale);
void PackStepsInPairs(StoredRows from, Rows<float> to);

constexpr Packing<float> kPairPacking = {2, PackRowsInPairs, PackColumnsInPairs, PackStepsInPairs};

}  // namespace jax_ext::JAX_EXT_ISA

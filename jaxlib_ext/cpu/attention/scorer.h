// The scaled products of a panel's queries with a tile's keys. Both passes use it, since the
// backward pass needs the forward's bits.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"
#include "jaxlib_ext/cpu/matmul/pairs.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
class Scorer {
 public:
  explicit Scorer(const AttentionProblem& p)
      : p_(p), depth_(paired() ? CeilDiv(p.width, 2) : p.width), query_scale_(p.scale) {
    if (!paired() || p.scale == 0) return;
    // bfloat16 can take the scale's power of two, which keeps the sums as far from overflow.
    int exponent;
    sum_scale_ = 2 * __builtin_frexp(p.scale, &exponent);
    query_scale_ = __builtin_ldexp(0.5, exponent);
  }

  // If not, packed keys are plain copies.
  bool paired() const { return kHasPairs<T> && p_.bfloat16_products; }
  int64_t key_stride() const { return Skewed<T>(depth_); }

  // `to` has room for [width][lane].
  void PackQueries(StoredRows from, T* to) const {
    Pack<T>::Transposed(from, {to, kWidth}, query_scale_);
    if constexpr (kHasPairs<T>) {
      if (paired()) JoinPairs({to, kWidth}, p_.width, VectorsIn<T>(from.count));
    }
  }

  void PackKeys(StoredRows from, T* to) const {
    if constexpr (kHasPairs<T>) {
      if (paired()) return CopyPairs(from, {to, key_stride()});
    }
    Pack<T>::Copy(from, {to, key_stride()});
  }

  void Score(int64_t count, const T* keys, int64_t vectors, const T* queries, T* logits,
             Prefetcher* prefetcher) const {
    const Scalars<T> a{keys, key_stride(), 1};
    if constexpr (kHasPairs<T>) {
      if (paired()) {
        return MultiplyPairs(count, vectors, depth_, a, {queries, kWidth}, {logits, kWidth},
                             sum_scale_, prefetcher);
      }
    }
    Multiply<T>(count, vectors, depth_, a, {queries, kWidth}, {logits, kWidth}, Update::kOverwrite,
                prefetcher);
  }

 private:
  static constexpr int kWidth = kPanelRows<T>;

  const AttentionProblem& p_;
  int64_t depth_;
  T query_scale_, sum_scale_ = 1;
};

}  // namespace jax_ext::JAX_EXT_ISA

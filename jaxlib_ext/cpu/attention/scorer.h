// The scaled products of a panel's queries with a tile's keys. Both passes use it, since the
// backward pass needs the forward's bits.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"
#include "jaxlib_ext/cpu/matmul/pairs.h"
#include "jaxlib_ext/cpu/runtime/instruction_set.h"

namespace jax_ext::JAX_EXT_ISA {

template <class Product>
class Scorer {
  using T = typename Product::Sum;
  using Key = typename Product::PackedA;
  using Query = typename Product::PackedB;

 public:
  static constexpr bool kPlain = std::is_same_v<Product, PlainProduct<T>>;

  explicit Scorer(const AttentionProblem& p)
      : depth_(CeilDiv(p.width, Product::kPackedDepth)), query_scale_(p.scale) {
    if constexpr (!kPlain) {
      if (p.scale == 0) return;
      // Narrow queries take the scale's power of two, which keeps the sums as far from overflow.
      int exponent;
      product_.factor = 2 * __builtin_frexp(p.scale, &exponent);
      query_scale_ = __builtin_ldexp(0.5, exponent);
    }
  }

  // Packed keys are [key][key_stride()], and a panel's packed queries are [depth()][lane].
  int64_t depth() const { return depth_; }
  int64_t key_stride() const { return Skewed<Key>(depth_); }

  void PackKeys(StoredRows from, Key* to) const { Product::PackA(from, {to, key_stride()}); }
  void PackQueries(StoredRows from, Query* to) const {
    Product::PackB(from, {to, kPanelRows<T>}, query_scale_);
  }

  void Score(int64_t count, const Key* keys, int64_t vectors, const Query* queries, T* logits,
             Prefetcher* prefetcher) const {
    Multiply<T, Product>(count, vectors, depth_, {keys, key_stride(), 1}, {queries, kPanelRows<T>},
                         {logits, kPanelRows<T>}, Update::kOverwrite, prefetcher, nullptr,
                         product_);
  }

 private:
  int64_t depth_;
  T query_scale_;
  Product product_;
};

// Calls function(product) with the one that multiplies this problem's queries and keys.
template <class T, class Function>
JAX_EXT_INLINE void WithProduct(const AttentionProblem& p, const Function& function) {
  if constexpr (kHasPairProducts && sizeof(T) == 4) {
    constexpr Type kStored = PairedProduct<T>::kStored;
    const bool suits = p.query.type == kStored && p.key.type == kStored;
    if (suits && SelectedHasPairProducts()) return function(PairedProduct<T>{});
  }
  function(PlainProduct<T>{});
}

}  // namespace jax_ext::JAX_EXT_ISA

// The scaled products of a panel's rows with a tile's keys or values. Both passes score the keys
// with it, since the backward pass needs the forward's bits.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"

namespace jax_ext::JAX_EXT_ISA {

// Packed keys are [key][key_stride()], and a panel's packed queries are [depth()][lane]. In the
// backward pass, values and the outputs' gradients can take their places.
template <class T>
class Scorer {
 public:
  explicit Scorer(const AttentionProblem& p) : Scorer(p.key.type, p.query.type, p.width, p.scale) {}

  Scorer(Type key_type, Type query_type, int64_t width, double scale)
      : kernel_(FindMicrokernel<T>(Layout::kPacked, query_type, key_type)),
        multiplier_(PacksToPlainCopy() ? PaddedKernel<T>() : kernel_),
        depth_(CeilDiv(width, kernel_.packing.steps_in_word)),
        key_bits_(BitsOf(key_type)),
        query_scale_(scale) {
    if (PacksToPlainCopy() || scale == 0) return;
    // Narrow queries take the scale's power of two, which keeps the sums as far from overflow. The
    // finished sums take the rest.
    int exponent;
    const T rest = 2 * __builtin_frexp(scale, &exponent);
    query_scale_ = __builtin_ldexp(0.5, exponent);
    has_rest_ = rest != 1;
    Fill(rest_of_scale_, kPanelRows<T>, rest);
  }

  // Whether packed keys are no more than the keys, widened to T.
  bool PacksToPlainCopy() const { return kernel_.packing.steps_in_word == 1; }
  int64_t depth() const { return depth_; }
  int64_t key_stride() const { return Skewed<T>(depth_); }

  void PackKeys(StoredRows from, T* to) const { kernel_.packing.pack_a(from, {to, key_stride()}); }
  void PackQueries(StoredRows from, T* to) const {
    kernel_.packing.pack_b(from, {to, kPanelRows<T>}, query_scale_);
  }

  void Score(int64_t count, const T* keys, int64_t vectors, const T* queries, T* logits,
             Prefetcher& prefetcher) const {
    RightOperand<T> b = PaddedRows(multiplier_, queries, kPanelRows<T>, depth_, vectors);
    b.bits.a = key_bits_;
    if (has_rest_) b.scales = rest_of_scale_;
    Multiply<T>(count, {keys, key_stride()}, b, {{logits, kPanelRows<T>}},
                Prefetch::InBackground(prefetcher));
  }

  // Scores each of a panel's rows with a key of its own, summing in the order that Score does.
  // `keys` has room to pack as many as a vector has lanes.
  void ScoreEachRow(StoredRows own_keys, T* keys, const T* queries, T* scores) const {
    alignas(64) T square[kLanes<T> * kPanelRows<T>];
    Prefetcher nothing;
    Fill(scores, Padded<T>(own_keys.count), T{0});
    for (int64_t first = 0; first < own_keys.count; first += kLanes<T>) {
      const Range rows{first, Min(own_keys.count, first + kLanes<T>)};
      PackKeys(own_keys.Block(rows, {0, own_keys.width}), keys);
      Score(rows.size(), keys, 1, queries + first, square, nothing);
      for (int64_t i = 0; i < rows.size(); ++i) scores[first + i] = square[i * kPanelRows<T> + i];
    }
  }

  // Whether a score is one chain of multiply-adds, in order of depth.
  bool IsPlain() const { return PacksToPlainCopy() && multiplier_.sums_step_by_step; }

 private:
  const Microkernel<T>&kernel_, &multiplier_;
  int64_t depth_;
  int key_bits_;
  T query_scale_;
  bool has_rest_ = false;
  T rest_of_scale_[kPanelRows<T>];
};

}  // namespace jax_ext::JAX_EXT_ISA

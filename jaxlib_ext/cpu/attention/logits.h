// Turns a tile's products into logits. Every pass goes through here, so an option that changes
// which keys a row sees, or their logits, is written once. An excluded key's logit is -infinity.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
class Tile {
 public:
  static constexpr int kWidth = kPanelWidth<T>;

  // The part of `candidates`, at most kKeyTile keys, that any row of the panel may see.
  Tile(const AttentionProblem& problem, const Panel<T>& panel, Range candidates)
      : p_(problem), panel_(panel), keys_(candidates.Within(panel.seen_by_any)) {
    if (p_.mask && !keys_.empty()) TrimToMask();
    ragged_ = keys_.begin < panel.seen_by_all.begin || keys_.end > panel.seen_by_all.end;
  }

  Range keys() const { return keys_; }
  bool MayExclude() const { return ragged_ || masked_ || p_.bias; }

  // `logits` holds the scaled products, and `spare` is as large.
  void Finish(T* logits, T* spare) const {
    const Vector<T> excluded = Splat(-kInfinity<T>);
    if (p_.bias) {
      Combine(panel_.bias, T(1 / p_.gain), logits, spare, [=](Vector<T> logit, Vector<T> bias) {
        return bias == excluded ? excluded : logit + bias;
      });
    }
    if (masked_) {
      Combine(panel_.mask, 1, logits, spare,
              [=](Vector<T> logit, Vector<T> mask) { return mask == 0 ? excluded : logit; });
    }
    if (ragged_) ExcludeOutsideRanges(logits);
  }

 private:
  void TrimToMask() {
    char* starts[kWidth];
    const StoredRows rows = panel_.PairRows(panel_.mask, keys_, starts);
    uint8_t any[kKeyTile] = {}, all[kKeyTile];
    std::memset(all, 1, sizeof all);
    for (int row = 0; row < rows.count; ++row) {
      if (row > 0 && starts[row] == starts[row - 1]) continue;
      const uint8_t* __restrict flags = reinterpret_cast<const uint8_t*>(starts[row]);
      for (int64_t key = 0; key < rows.width; ++key) any[key] |= flags[key], all[key] &= flags[key];
    }
    int64_t first = 0, end = rows.width;
    while (first < end && !any[first]) ++first;
    while (first < end && !any[end - 1]) --end;
    for (int64_t key = first; key < end; ++key) masked_ |= !all[key];
    if (first == end || rows.width > 1) keys_ = {keys_.begin + first, keys_.begin + end};
  }

  template <class Function>
  void Combine(const Slice& slice, T scale, T* logits, T* spare, const Function& function) const {
    char* starts[kWidth];
    const StoredRows rows = panel_.PairRows(slice, keys_, starts);
    Pack<T>::Transposed(rows, {spare, kWidth}, scale);
    const int64_t stride = rows.width > 1 ? kWidth : 0, count = keys_.size();
    panel_.EachVector([&](int64_t lane) {
      for (int64_t key = 0; key < count; ++key) {
        T* logit = logits + key * kWidth + lane;
        Store(logit, function(Load(logit), Load(spare + key * stride + lane)));
      }
    });
  }

  void ExcludeOutsideRanges(T* logits) const {
    const int64_t count = keys_.size();
    T begin[kWidth] = {}, end[kWidth] = {};
    for (int row = 0; row < panel_.rows; ++row) {
      begin[row] = Clamp(panel_.keys[row].begin - keys_.begin, 0, count);
      end[row] = Clamp(panel_.keys[row].end - keys_.begin, 0, count);
    }
    panel_.EachVector([&](int64_t lane) {
      const Vector<T> first = Load(begin + lane), last = Load(end + lane);
      Vector<T> index = {};
      for (int64_t key = 0; key < count; ++key, index += 1) {
        T* logit = logits + key * kWidth + lane;
        const Vector<T> from_first = index >= first ? Load(logit) : Splat(-kInfinity<T>);
        Store(logit, index < last ? from_first : Splat(-kInfinity<T>));
      }
    });
  }

  const AttentionProblem& p_;
  const Panel<T>& panel_;
  Range keys_;
  bool ragged_ = false;  // The rows' ranges differ inside the tile.
  bool masked_ = false;  // The mask hides something inside the tile.
};

}  // namespace jax_ext::JAX_EXT_ISA

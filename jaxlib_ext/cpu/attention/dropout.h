// Decides which weights dropout keeps, from a head's seed, a query's position and a key's index
// alone. jax_ext/_src/attention/dropout.py makes the same decisions, and the two must stay equal.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"

namespace jax_ext::JAX_EXT_ISA {

// A bijection of 32-bit words in which each input bit flips each output bit about half the time.
template <class Word>
JAX_EXT_INLINE Word Scramble(Word word, Word salt) {
  word = (word ^ word >> 16) * 0x21f0aaadu ^ salt;
  word = (word ^ word >> 15) * 0x735a2d97u;
  return word ^ word >> 15;
}

template <class T>
class Dropout {
 public:
  void Assign(const AttentionProblem& p, const Panel<T>& panel) {
    if (!p.dropout_seeds) return;
    threshold_ = static_cast<uint32_t>(p.dropout_rate * 0x1p32);
    const Slice seeds = p.dropout_seeds.Select(p.batch, panel.example);
    for (int row = 0; row < panel.vectors * kLanes<T>; ++row) {
      const int64_t head = panel.head[Min(row, panel.rows - 1)];
      const uint32_t position = panel.position[Min(row, panel.rows - 1)] + panel.offset;
      const uint32_t first = seeds.Element<uint32_t>(head, 0),
                     second = seeds.Element<uint32_t>(head, 1);
      start_[row] = Scramble(first + position * kStride, second);
      salt_[row] = Scramble(second + position * kStride, first);
    }
  }

  // Zeroes the dropped elements of a tile, and multiplies the others by `factor`.
  void Apply(const Panel<T>& panel, Range keys, T* tile, T factor) const {
    using Words = LanesOf<uint32_t, T>;
    const uint32_t threshold = threshold_;
    panel.EachVector([&](int64_t lane) {
      Words counter, salt;
      std::memcpy(&counter, start_ + lane, sizeof counter);
      std::memcpy(&salt, salt_ + lane, sizeof salt);
      counter += static_cast<uint32_t>(keys.begin) * kStride;
      T* element = tile + lane;
      for (int64_t left = keys.size(); left > 0;
           --left, counter += kStride, element += kPanelRows<T>) {
        const Bits<T> draw = __builtin_convertvector(Scramble(counter, salt), Bits<T>);
        Store(element, draw >= threshold ? Load(element) * factor : Vector<T>{});
      }
    });
  }

 private:
  static constexpr uint32_t kStride = 0x9e3779b9;

  uint32_t threshold_;
  uint32_t start_[kPanelRows<T>], salt_[kPanelRows<T>];
};

}  // namespace jax_ext::JAX_EXT_ISA

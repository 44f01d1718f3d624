// The running softmax of a panel's rows, updated one tile of keys at a time.
#pragma once

#include "jaxlib_ext/cpu/attention/panel.h"
#include "jaxlib_ext/cpu/simd/math.h"

namespace jax_ext::JAX_EXT_ISA {

// exp(gain * (logit - max)). Subtracting first keeps it exact at the maximum, however large.
template <class T>
class RelativeWeight {
 public:
  explicit RelativeWeight(const AttentionProblem& p) : to_base_two_(p.gain * kLog2E) {}
  JAX_EXT_INLINE Vector<T> operator()(Vector<T> logit, Vector<T> max) const {
    return SoftmaxExp2<T>((logit - max) * to_base_two_);
  }

 private:
  T to_base_two_;
};

// The forward kernels sum the weighted values before they divide, which takes one pass and keeps
// tiny values from underflow. Those sums can overflow where the output does not. So a panel whose
// output is not finite gets a second pass, with normalised weights, and only the elements that
// were not finite take its result: no element depends on which rows share its panel.
enum class Pass { kRunning, kNormalised };

// Finds whether any of some vectors held NaN or infinity.
template <class T>
class FiniteCheck {
 public:
  JAX_EXT_INLINE void Add(Vector<T> value) { marks_ |= BitCast<Bits<T>>(value - value); }
  bool passed() const {
    auto any = marks_[0];
    for (int lane = 1; lane < kLanes<T>; ++lane) any |= marks_[lane];
    return any == 0;
  }

 private:
  Bits<T> marks_ = {};  // A finite number less itself has no bit set.
};

template <class T>
JAX_EXT_INLINE void ReplaceUnlessFinite(T* first_pass, const T* second_pass) {
  const Vector<T> value = Load(first_pass);
  Store(first_pass, value - value == 0 ? value : Load(second_pass));
}

template <class T>
struct alignas(64) Softmax {
  static constexpr int kWidth = kPanelRows<T>;

  T max[kWidth];      // Starts finite, so that an excluded key's weight is 0 and not NaN.
  T sum[kWidth];      // 0 until the row sees a key.
  T rescale[kWidth];  // What the last update did to the earlier weights.

  void Reset() {
    Fill(max, kWidth, -kLargest<T>);
    Fill(sum, kWidth, T{0});
  }

  // Replaces a tile's logits with weights relative to the new maximum.
  void Update(const AttentionProblem& p, int64_t vectors, int64_t keys, T* logits) {
    const RelativeWeight<T> weight_of(p);
    for (int first = 0; first < vectors; first += kPanelVectors)
      WithConstant<kPanelVectors>(vectors - first, [&](auto constant) {
        constexpr int kVectors = constant();
        Vector<T> largest[kVectors], total[kVectors];
        const auto each = [first](auto function) __attribute__((always_inline)) {
          JAX_EXT_UNROLL
          for (int i = 0; i < kVectors; ++i) function(i, (first + i) * kLanes<T>);
        };
        each([&](int i, int lane) { largest[i] = Load(max + lane), total[i] = Vector<T>{}; });
        for (T* row = logits; row < logits + keys * kWidth; row += kWidth) {
          each([&](int i, int lane) { largest[i] = Larger(Load(row + lane), largest[i]); });
        }
        for (T* row = logits; row < logits + keys * kWidth; row += kWidth) {
          each([&](int i, int lane) {
            const Vector<T> weight = weight_of(Load(row + lane), largest[i]);
            Store(row + lane, weight);
            total[i] += weight;
          });
        }
        each([&](int i, int lane) { Rescale(weight_of, lane, largest[i], total[i]); });
      });
  }

  // Takes in the same rows' softmax over other keys, and sets that one's `rescale` too.
  void Merge(const AttentionProblem& p, const Panel<T>& panel, Softmax& other) {
    const RelativeWeight<T> weight_of(p);
    panel.EachVector([&](int64_t lane) {
      const Vector<T> largest = Larger(Load(other.max + lane), Load(max + lane));
      other.Rescale(weight_of, lane, largest, Vector<T>{});
      Rescale(weight_of, lane, largest, Load(other.sum + lane));
    });
  }

  // Writes the per-row results, and leaves in `rescale` what turns weighted sums into the output.
  void Finish(const AttentionProblem& p, const Panel<T>& panel) {
    T sinks[kWidth], of_keys[kWidth];
    if (p.sinks) panel.ReadSinks(p, sinks);
    const RelativeWeight<T> weight_of(p);
    panel.EachVector([&](int64_t lane) {
      Store(of_keys + lane, Load(sum + lane));
      Store(rescale + lane, Splat<T>(1));
      if (p.sinks) {
        const Vector<T> largest = Larger(Load(sinks + lane), Load(max + lane));
        Rescale(weight_of, lane, largest, weight_of(Load(sinks + lane), largest));
      }
      const Vector<T> factor = Load(rescale + lane) / (Load(sum + lane) * T(1 - p.dropout_rate));
      Store(rescale + lane, Load(of_keys + lane) == 0 ? Vector<T>{} : factor);
    });
    const auto write = [&](const Tensor& tensor, const auto& value_of) {
      if (!tensor) return;
      const Slice slice = tensor.Select(p.batch, panel.example);
      for (int row = 0; row < panel.rows; ++row) {
        slice.Element<decltype(value_of(row))>(panel.position[row], panel.head[row]) =
            value_of(row);
      }
    };
    write(p.row_max, [&](int row) { return max[row]; });
    write(p.row_sum, [&](int row) { return of_keys[row] == 0 ? 0 : sum[row]; });
    write(p.row_origin, [&](int row) { return static_cast<int32_t>(panel.origin[row]); });
    write(p.log_sum_exp,
          [&](int row) { return max[row] * T(p.gain) + Log(sum[row]) - panel.Shift(p, row); });
  }

  // After Finish, replaces a tile's logits with their final weights.
  [[gnu::noinline]] void Normalise(const AttentionProblem& p, const Panel<T>& panel, int64_t keys,
                                   T* logits) const {
    const RelativeWeight<T> weight_of(p);
    panel.EachVector([&](int64_t lane) {
      const Vector<T> factor = 1 / (Load(sum + lane) * T(1 - p.dropout_rate));
      for (T* logit = logits + lane; logit < logits + keys * kWidth; logit += kWidth) {
        Store(logit, weight_of(Load(logit), Load(max + lane)) * factor);
      }
    });
  }

 private:
  JAX_EXT_INLINE void Rescale(RelativeWeight<T> weight_of, int64_t lane, Vector<T> largest,
                              Vector<T> added) {
    const Vector<T> factor = weight_of(Load(max + lane), largest);
    Store(rescale + lane, factor);
    Store(sum + lane, MultiplyAdd(Load(sum + lane), factor, added));
    Store(max + lane, largest);
  }
};

}  // namespace jax_ext::JAX_EXT_ISA

// The backward pass of one chunk, in the terms of chunk.h. d stands for a gradient.
//
//   dU = P^T dO + l K dS', where S' is the next state.
//   R = dU - A^T dE and dE = beta R, by substitution. Without beta, dE = dU. Then dV = dE.
//   dS = g[last] dS' + Q^T g dO - K^T g dE. None of these needs the states.
//   F = (dO U^T) * L and G = -(dE U^T) * L, masked as P and A are.
//   dQ = g dO S^T + F K, and dK = l U dS'^T - g dE S^T + F^T Q + (G + G^T) K.
//
// dQ and dK are formed transposed, with a step in each lane, so that no state has to be. A log
// decay's gradient is the sum of the terms that its decay is a factor of. None is subtracted again.
#pragma once

#include "jaxlib_ext/cpu/linear_recurrence/chunk.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
class ChunkGradients : public ChunkProducts<T> {
  using Base = ChunkProducts<T>;
  using Base::p_, Base::count_, Base::width_, Base::both_, Base::transposed_keys_, Base::scores_,
      Base::spans_, Base::updates_, Base::keys, Base::decays, Base::betas, Base::remaining,
      Base::weighted_rows, Base::Places, Base::Multiply;

 public:
  ChunkGradients(Arena& arena, const LinearAttentionProblem& p)
      : Base(arena, p),
        cotangents_(TakeRows<T>(arena, 2 * kChunkSteps, this->stride_)),
        d_updates_(TakeRows<T>(arena, kChunkSteps, this->stride_)),
        transposed_(TakeRows<T>(arena, p.value_width, kChunkSteps)),
        transposed_queries_(TakeRows<T>(arena, p.width, kChunkSteps)),
        d_queries_(TakeRows<T>(arena, p.width, kChunkSteps)),
        d_keys_(TakeRows<T>(arena, p.width, kChunkSteps)),
        key_terms_(TakeRows<T>(arena, p.width, kChunkSteps)),
        d_scores_(TakeRows<T>(arena, 2 * kChunkSteps, kChunkSteps)),
        square_(TakeRows<T>(arena, kChunkSteps, kChunkSteps)),
        lines_(TakeRows<T>(arena, 4, kChunkSteps)) {}

  // These three follow Stage with the queries, in this order. The second may be left out.
  void FindValueGradients(const Columns& d_y, Range steps, Rows<T> d_next) {
    const Rows<T> d_updates = p_.beta ? d_updates_ : d_values();
    d_y.Read(steps, cotangents_);
    Multiply(count_, AsIs(keys()), d_next, p_.width, width_, d_updates);
    ScaleRows(d_updates, d_updates, count_, width_, remaining());
    Multiply(count_, Transposed(scores_), cotangents_, count_, width_, d_updates, Update::kAdd);
    if (p_.beta) this->template Substitute</*kBackward=*/true>(d_updates_, d_values());
  }

  // Returns whether they are finite.
  bool FindOtherGradients(const Head& head, Range steps, Rows<T> state, Rows<T> d_next,
                          Rows<T> errors) {
    if (p_.beta) {
      ScaleRows(errors, updates_, count_, width_, betas());
      FindBetaGradients(errors);
    } else {
      head.values.Read(steps, updates_);
    }
    Pack<T>::Transposed(Stored(both_, p_.width), transposed_queries_);
    T *earlier = Row(lines_, 2), *later = Row(lines_, 3);  // The terms with g, and those with l.
    Fill(earlier, 2 * kChunkSteps, T{0});
    ThroughState(state, cotangents_, decays(), d_queries_);
    AddDots(transposed_queries_, d_queries_, 1, earlier);
    if (p_.beta) {
      ThroughState(state, d_values(), decays(), key_terms_);
      AddDots(transposed_keys_, key_terms_, -1, earlier);
    }
    ThroughState(d_next, updates_, remaining(), d_keys_);
    AddDots(transposed_keys_, d_keys_, 1, later);
    if (p_.beta) Combine(d_keys_, key_terms_, p_.width, [](auto a, auto b) { return a - b; });

    // ThroughState has left U transposed.
    Multiply(weighted_rows(), AsIs(cotangents_), transposed_, width_, count_, d_scores_);
    if (p_.d_log_decay) FindDecayGradients(state, d_next);
    ThroughWeights();
    return AreFinite(d_queries_, p_.width, count_) && AreFinite(d_keys_, p_.width, count_) &&
           AreFinite(d_values(), count_, width_);
  }

  // Takes the state's gradient back through the chunk. The values' gradients do not survive it.
  void Retreat(Rows<T> d_next, Rows<T> d_state) {
    EachVectorOf<T>(weighted_rows(), width_, [this](int64_t row, int64_t at) {
      const T factor = row < count_ ? decays()[row] : -decays()[row - count_];
      Store(Row(cotangents_, row) + at, Load(Row(cotangents_, row) + at) * factor);
    });
    this->AddToDecayed(weighted_rows(), Transposed(both_), cotangents_, d_next, d_state);
  }

  Rows<T> d_values() const { return From(cotangents_, count_); }
  // The rest are transposed. That of the queries has yet to be scaled.
  Rows<T> d_queries() const { return d_queries_; }
  Rows<T> d_keys() const { return d_keys_; }
  Rows<T> d_log_decays() const { return From(lines_, 0); }
  Rows<T> d_betas() const { return From(lines_, 1); }

 private:
  StoredRows Stored(Rows<T> rows, int64_t width) const {
    return AsStored<T>({rows.data, rows.stride}, count_, width);
  }

  template <class Function>
  void Combine(Rows<T> to, Rows<T> other, int64_t rows, const Function& function) const {
    EachVectorOf<T>(rows, count_, [&](int64_t row, int64_t at) {
      Store(Row(to, row) + at, function(Load(Row(to, row) + at), Load(Row(other, row) + at)));
    });
  }

  // to = (factors rows state^T)^T
  void ThroughState(Rows<T> state, Rows<T> rows, const T* factors, Rows<T> to) {
    Pack<T>::Transposed(Stored(rows, width_), transposed_);
    RightOperand<T> b = PaddedRows<T>(transposed_.data, kChunkSteps, width_, VectorsIn<T>(count_));
    b.scales = factors;
    JAX_EXT_ISA::Multiply<T>(p_.width, AsIs(state), b, {{to.data, to.stride}},
                             Prefetch::InBackground(this->prefetcher()));
  }

  // Adds each step's dot product of two transposed matrices.
  void AddDots(Rows<T> a, Rows<T> b, T sign, T* sums) const {
    if (!p_.d_log_decay) return;
    for (int64_t at = 0; at < count_; at += kLanes<T>) {
      const Vector<T> dots = SumOfProducts(a.data + at, b.data + at, p_.width, kChunkSteps);
      Store(sums + at, Load(sums + at) + sign * dots);
    }
  }

  // Of `count` vectors, `stride` apart. Four partial sums hide the latency.
  static Vector<T> SumOfProducts(const T* a, const T* b, int64_t count, int64_t stride) {
    Vector<T> sums[4] = {};
    const auto add = [&](int64_t index, Vector<T>& sum) {
      sum = MultiplyAdd(Load(a + index * stride), Load(b + index * stride), sum);
    };
    int64_t index = 0;
    for (; index + 4 <= count; index += 4) Unrolled<4>([&](int i) { add(index + i, sums[i]); });
    for (; index < count; ++index) add(index, sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  void FindBetaGradients(Rows<T> errors) const {
    for (int64_t i = 0; i < count_; ++i) {
      d_betas().data[i] = SumLanes<T>(
          SumOfProducts(Row(d_updates_, i), Row(errors, i), VectorsIn<T>(width_), kLanes<T>));
    }
    Fill(d_betas().data + count_, kChunkSteps - count_, T{0});
  }

  void FindDecayGradients(Rows<T> state, Rows<T> d_next) const {
    Vector<T> dots = {};
    for (int64_t row = 0; row < p_.width; ++row) {
      dots += SumOfProducts(Row(state, row), Row(d_next, row), VectorsIn<T>(width_), kLanes<T>);
    }
    T* gradients = d_log_decays().data;
    Fill(gradients, kChunkSteps, T{0});
    T sum = decays()[count_ - 1] * SumLanes<T>(dots);
    for (int64_t step = 0; step < count_; ++step) {
      gradients[step] = sum;
      sum += Row(lines_, 3)[step];
    }
    // The weight of step i on step j has the decays after j, up to i.
    T* const from_later_rows = square_.data;
    Fill(from_later_rows, kChunkSteps, T{0});
    sum = 0;
    for (int64_t step = count_ - 1; step >= 0; --step) {
      Vector<T> crossing = {};
      for (int64_t at = 0; at < step; at += kLanes<T>) {
        const auto term = [&](int64_t row) {
          return Load(Row(d_scores_, row) + at) * Load(Row(scores_, row) + at);
        };
        const Vector<T> own = p_.beta ? term(step) - term(count_ + step) : term(step);
        const Vector<T> total = Load(from_later_rows + at) + own;
        Store(from_later_rows + at, total);
        crossing += Places(at) < T(step) ? total : Vector<T>{};
      }
      sum += Row(lines_, 2)[step];
      gradients[step] += sum + SumLanes<T>(crossing);
    }
  }

  // Adds the terms of F and G.
  void ThroughWeights() {
    const Rows<T> of_queries = d_scores_, of_keys = From(d_scores_, count_);
    Combine(of_queries, spans_, count_, [](auto a, auto b) { return a * b; });
    Pack<T>::Transposed(Stored(of_queries, count_), square_);
    Multiply(p_.width, AsIs(transposed_keys_), square_, count_, count_, d_queries_, Update::kAdd);
    if (p_.beta) {
      EachVectorOf<T>(count_, count_, [&](int64_t row, int64_t at) {
        const Vector<T> own = -Load(Row(of_keys, row) + at) * Load(Row(spans_, row) + at);
        Store(Row(of_keys, row) + at, Places(at) < T(row) ? own : Vector<T>{});
      });
      Pack<T>::Transposed(Stored(of_keys, count_), square_);
      Combine(of_keys, square_, count_, [](auto a, auto b) { return a + b; });
    }
    Multiply(p_.width, Transposed(both_), d_scores_, weighted_rows(), count_, d_keys_,
             Update::kAdd);
  }

  const Rows<T> cotangents_;  // dO, and then dE.
  const Rows<T> d_updates_;   // R
  const Rows<T> transposed_, transposed_queries_;
  const Rows<T> d_queries_, d_keys_, key_terms_;
  const Rows<T> d_scores_;  // F, and then any G + G^T.
  const Rows<T> square_;
  const Rows<T> lines_;  // The gates' gradients, and the terms of the decays'.
};

}  // namespace jax_ext::JAX_EXT_ISA

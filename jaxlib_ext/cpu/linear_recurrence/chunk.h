// One chunk of linear attention's steps, as matrix products.
//
// With S the state before it, and a row of Q, K and V for each step:
//
//   L[i][j] is the product of the decays of the steps after j, up to i. It is 0 for j > i.
//   g[i] is the product of all the decays up to i, and l is the last row of L.
//   P = (Q K^T) * L, and A is the same with K for Q, below the diagonal.
//   The errors are E = V - g K S - A U, and the updates are U = beta E. Without beta, U = V.
//   The outputs are g Q S + P U, and the next state is g[last] S + K^T l U.
//
// L is built by multiplying decays, as the recurrence does, so nothing cancels or overflows under a
// strong decay. E is found by substitution, row by row, which is stable for identical keys.
#pragma once

#include "jaxlib_ext/cpu/linear_recurrence/attention.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr int64_t kChunkSteps = 32;

inline Range StepsOfChunk(int64_t index, int64_t length) {
  return {index * kChunkSteps, Min(length, (index + 1) * kChunkSteps)};
}

template <class T>
Rows<T> TakeRows(Arena& arena, int64_t rows, int64_t stride) {
  return {arena.Take<T>(rows, stride), stride};
}

template <class T>
Rows<T> From(Rows<T> rows, int64_t first) {
  return {Row(rows, first), rows.stride};
}
template <class T>
Strided<const T> AsIs(Rows<T> rows) {
  return {rows.data, rows.stride};
}
template <class T>
Strided<const T> Transposed(Rows<T> rows) {
  return {rows.data, 1, rows.stride};
}

// Calls function(row, column) for each vector of a matrix with padded rows.
template <class T, class Function>
JAX_EXT_INLINE void EachVectorOf(int64_t rows, int64_t width, const Function& function) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; column += kLanes<T>) function(row, column);
  }
}

template <class T>
void ScaleRows(Rows<T> from, Rows<T> to, int64_t rows, int64_t width, const T* factors) {
  EachVectorOf<T>(rows, width, [=](int64_t row, int64_t at) {
    Store(Row(to, row) + at, Load(Row(from, row) + at) * factors[row]);
  });
}

template <class T>
bool AreFinite(Rows<T> rows, int64_t count, int64_t width) {
  Bits<T> nonzero = {};
  EachVectorOf<T>(count, width, [&](int64_t row, int64_t at) {
    const Vector<T> values = Load(Row(rows, row) + at);
    nonzero |= BitCast<Bits<T>>(values - values);
  });
  return SumLanes<T>(BitCast<Vector<T>>(nonzero)) == 0;
}

template <class T>
class ChunkProducts {
 public:
  ChunkProducts(Arena& arena, const LinearAttentionProblem& p)
      : p_(p),
        stride_(Skewed<T>(p.value_width)),
        both_(TakeRows<T>(arena, 2 * kChunkSteps, Skewed<T>(p.width))),
        transposed_keys_(TakeRows<T>(arena, p.width, kChunkSteps)),
        scores_(TakeRows<T>(arena, 2 * kChunkSteps, kChunkSteps)),
        spans_(TakeRows<T>(arena, kChunkSteps, kChunkSteps)),
        products_(TakeRows<T>(arena, 2 * kChunkSteps, stride_)),
        updates_(TakeRows<T>(arena, kChunkSteps, stride_)),
        gates_(TakeRows<T>(arena, 4, kChunkSteps)),
        factors_(arena.Take<T>(stride_)) {}

  // Reads the queries, if they are wanted, the keys and the gates, and forms the weights.
  void Stage(const Head& head, Range steps, bool with_queries) {
    count_ = steps.size();
    width_ = head.columns.size();
    query_rows_ = with_queries ? count_ : 0;
    if (with_queries) head.queries.Read(steps, both_, T(p_.scale));
    head.keys.Read(steps, keys());
    Pack<T>::Transposed(AsStored<T>({keys().data, both_.stride}, count_, p_.width),
                        transposed_keys_);
    ReadGates(head, steps);
    Multiply(weighted_rows(), AsIs(both_), transposed_keys_, p_.width, count_, scores_);
    EachVectorOf<T>(weighted_rows(), count_, [this](int64_t row, int64_t at) {
      const bool is_key = row >= query_rows_;
      const int64_t step = is_key ? row - query_rows_ : row;
      T* score = Row(scores_, row) + at;
      const Vector<T> weight = Load(score) * Load(Row(spans_, step) + at);
      Store(score, Places(at) <= T(step - is_key) ? weight : Vector<T>{});
    });
  }

  // Takes the state through the chunk, into `next`, which may be the same. It leaves the outputs in
  // `outputs()` if there are queries. Under the delta rule, it leaves the errors in `errors`.
  void Advance(const Head& head, Range steps, Rows<T> state, Rows<T> next, Rows<T> errors) {
    Multiply(weighted_rows(), AsIs(both_), state, p_.width, width_, products_);
    head.values.Read(steps, p_.beta ? errors : updates_);
    if (p_.beta) {
      const Rows<T> predictions = From(products_, query_rows_);
      EachVectorOf<T>(count_, width_, [&](int64_t row, int64_t at) {
        T* error = Row(errors, row) + at;
        Store(error,
              MultiplyAdd(Splat(-decays()[row]), Load(Row(predictions, row) + at), Load(error)));
      });
      Substitute</*kBackward=*/false>(errors, updates_);
    }
    ScaleRows(products_, products_, query_rows_, width_, decays());
    Multiply(query_rows_, AsIs(scores_), updates_, count_, width_, products_, Update::kAdd);
    ScaleRows(updates_, updates_, count_, width_, remaining());
    AddToDecayed(count_, AsIs(transposed_keys_), updates_, state, next);
  }

  Rows<T> outputs() const { return products_; }
  Prefetcher& prefetcher() { return prefetcher_; }

 protected:
  Rows<T> keys() const { return From(both_, query_rows_); }
  // The rows of P and A, and those of Q and K that meet the state.
  int64_t weighted_rows() const { return query_rows_ + (p_.beta ? count_ : 0); }
  T* decays() const { return Row(gates_, 0); }  // g
  T* betas() const { return Row(gates_, 1); }
  T* remaining() const { return Row(spans_, count_ - 1); }  // l

  // The numbers of the steps that a vector's lanes stand for.
  JAX_EXT_INLINE Vector<T> Places(int64_t first) const { return Load(Row(gates_, 2) + first); }

  void Multiply(int64_t rows, Strided<const T> a, Rows<T> b, int64_t depth, int64_t width,
                Rows<T> c, Update update = Update::kOverwrite) {
    JAX_EXT_ISA::Multiply<T>(rows, a, PaddedRows<T>(b.data, b.stride, depth, VectorsIn<T>(width)),
                             {{c.data, c.stride}, update}, Prefetch::InBackground(prefetcher_));
  }

  // to = g[last] from + a b, for a state or its gradient.
  void AddToDecayed(int64_t depth, Strided<const T> a, Rows<T> b, Rows<T> from, Rows<T> to) {
    Fill(factors_, Padded<T>(width_), decays()[count_ - 1]);
    JAX_EXT_ISA::Multiply<T>(
        p_.width, a, PaddedRows<T>(b.data, b.stride, depth, VectorsIn<T>(width_)),
        {{to.data, to.stride}, Update::kOverwrite, factors_, {from.data, from.stride}},
        Prefetch::InBackground(prefetcher_));
  }

  // Solves x = x - A y with y = beta x, in place, or going back the same with A transposed.
  template <bool kBackward>
  void Substitute(Rows<T> x, Rows<T> y) const {
    constexpr int kMostVectors = 8;
    const Rows<T> weights = From(scores_, query_rows_);
    for (int64_t first = 0; first < width_; first += kMostVectors * kLanes<T>) {
      WithConstant<kMostVectors>(VectorsIn<T>(width_ - first), [&](auto vectors) {
        constexpr int kVectors = vectors();
        for (int64_t done = 0; done < count_; ++done) {
          const int64_t row = kBackward ? count_ - 1 - done : done;
          Vector<T> sums[kVectors];
          Unrolled<kVectors>([&](int i) { sums[i] = Load(Row(x, row) + first + i * kLanes<T>); });
          for (int64_t turn = 0; turn < done; ++turn) {
            const int64_t other = kBackward ? count_ - 1 - turn : turn;
            const T weight = kBackward ? Row(weights, other)[row] : Row(weights, row)[other];
            const T* known = Row(y, other) + first;
            Unrolled<kVectors>([&](int i) {
              sums[i] = MultiplyAdd(Splat(-weight), Load(known + i * kLanes<T>), sums[i]);
            });
          }
          Unrolled<kVectors>([&](int i) {
            Store(Row(x, row) + first + i * kLanes<T>, sums[i]);
            Store(Row(y, row) + first + i * kLanes<T>, sums[i] * betas()[row]);
          });
        }
      });
    }
  }

  const LinearAttentionProblem& p_;
  const int64_t stride_;
  const Rows<T> both_;  // Any scaled queries, and then the keys.
  const Rows<T> transposed_keys_;
  const Rows<T> scores_;  // Any P, and then any A.
  const Rows<T> spans_;   // L
  const Rows<T> products_, updates_;
  int64_t count_, width_, query_rows_;

 private:
  void ReadGates(const Head& head, Range steps) {
    T* own = Row(gates_, 3);
    Fill(own, kChunkSteps, T{0});
    for (int64_t i = 0; i < kChunkSteps; ++i) Row(gates_, 2)[i] = i;
    if (p_.log_decay) Pack<T>::Transposed(head.log_decays.At(steps), {own, kChunkSteps});
    if (p_.beta) Pack<T>::Transposed(head.betas.At(steps), {betas(), kChunkSteps});
    for (int64_t at = 0; at < count_; at += kLanes<T>) {
      Store(own + at, SaturatingExp2<T>(Load(own + at) * T(kLog2E)).Value());
    }
    constexpr int kVectors = kChunkSteps / kLanes<T>;
    Vector<T> spans[kVectors] = {};
    T product = 1;
    Fill(decays(), kChunkSteps, T{0});
    for (int64_t i = 0; i < count_; ++i) {
      const T decay = head.sequence.IsReset(steps.begin + i) ? 0 : own[i];
      decays()[i] = product *= decay;
      Unrolled<kVectors>([&](int v) {
        spans[v] = Places(v * kLanes<T>) == T(i) ? Splat<T>(1) : spans[v] * decay;
        Store(Row(spans_, i) + v * kLanes<T>, spans[v]);
      });
    }
  }

  const Rows<T> gates_;  // g, beta, the steps' numbers, and their own decays.
  T* const factors_;
  Prefetcher prefetcher_;
};

}  // namespace jax_ext::JAX_EXT_ISA

// The five products of the backward pass, with the copies that they need. Tiles are [key][lane].
//
// The logits must have the forward pass's bits, so there is a kind for each forward kernel. Both
// sum a row's mean in the same order as the weights' gradients, so that the two cancel exactly
// where one key has all the weight.
#pragma once

#include "jaxlib_ext/cpu/attention/schedule.h"
#include "jaxlib_ext/cpu/attention/scorer.h"
#include "jaxlib_ext/cpu/attention/staging.h"

namespace jax_ext::JAX_EXT_ISA {

struct PairShape {
  const AttentionProblem& problem;
  int64_t keys;
};

// What both kinds share: the pair and panel in hand, and their rows in the caller's buffers.
template <class T>
class PairRows {
 public:
  static constexpr int kWidth = kPanelRows<T>;

  const ChunkPair* pair = nullptr;
  Panel<T> panel;
  bool started = false;  // Whether the panel has met a tile.

 protected:
  PairRows(Arena& arena, const AttentionProblem& p, const Microkernel<T>& kernel)
      : p_(p),
        kernel_(kernel),
        tile_bits_(Max(BitsFor(p.query.type), Max(BitsFor(p.key.type), BitsFor(p.value.type)))),
        stride_(Skewed<T>(p.width)),
        value_stride_(Skewed<T>(p.value_width)),
        queries_(arena, kWidth, p.width),
        d_outputs_(arena, kWidth, p.value_width) {}

  StoredRows Stored(const Tensor& tensor, Range keys, int64_t width) const {
    return panel.KeyRows(p_, tensor.Select(p_.batch, pair->example), pair->key_head, keys, width);
  }

  // A row that sees no key is padding, and may hold anything.
  StoredRows UnpaddedRows(const Tensor& tensor, int64_t width, const T* row_sum,
                          char** starts) const {
    const StoredRows rows = panel.QueryRows(p_, tensor, width, starts);
    for (int row = 0; row < panel.rows; ++row) {
      if (row_sum[row] == 0) starts[row] = nullptr;
    }
    return rows;
  }

  // sums (+)= tile rows, where `rows` are the panel's queries or its outputs' gradients, as
  // copied from `source`.
  void AddKeyGradients(int64_t keys, const T* tile, const StagedRows<T>& rows, const Tensor& source,
                       T* sums, Update update) {
    const int64_t vectors = VectorsIn<T>(source.dims[source.rank - 1]);
    RightOperand<T> b = PaddedRows(kernel_, rows.Finite(0), rows.stride(), panel.rows, vectors);
    b.bits = {tile_bits_, BitsOf(source.type)};
    Multiply<T>(keys, {tile, kWidth}, b, {{sums, rows.stride()}, update},
                Prefetch::InBackground(prefetcher_));
    if (!rows.finite()) rows.AddNonFiniteTransposed(keys, tile, sums);
  }

  void WriteKeys(const Tensor& gradient, Range keys, const T* sums, int64_t width, T scale) const {
    if (!gradient) return;
    Pack<T>::CopyBack({sums, Skewed<T>(width)}, Stored(gradient, keys, width),
                      pair->owns_keys ? Update::kOverwrite : Update::kAdd, scale);
  }

  void SkipKeys(Range unseen) const {
    if (!pair->owns_keys) return;
    if (p_.d.key) Stored(pair->gradients.key, unseen, p_.width).Zero();
    if (p_.d.value) Stored(pair->gradients.value, unseen, p_.value_width).Zero();
  }

  template <class CopyBack>
  void WriteQueries(const CopyBack& copy_back, Rows<const T> sums) const {
    char* starts[kWidth];
    const StoredRows rows = panel.QueryRows(p_, pair->gradients.query, p_.width, starts);
    if (started) {
      copy_back(sums, rows, pair->owns_queries ? Update::kOverwrite : Update::kAdd, KeyScale());
    } else if (pair->owns_queries) {
      rows.Zero();
    }
  }

  // Where these keys' gradients go, and the keys that come next.
  void PrefetchAfter(Range keys) {
    const Range head{pair->key_head, pair->key_head + 1};
    ListRows(prefetcher_, p_, pair->gradients.key, pair->example, keys, head);
    ListRows(prefetcher_, p_, pair->gradients.value, pair->example, keys, head);
    ListKeysAndValues(prefetcher_, p_, pair->example,
                      {keys.end, Min(keys.end + kKeyTile, pair->end_key)}, head);
  }

  T KeyScale() const { return p_.scale * p_.gain / p_.early_scale; }

  const AttentionProblem& p_;
  const Microkernel<T>& kernel_;  // For products with a tile.
  int tile_bits_;
  int64_t stride_, value_stride_;
  StagedRows<T> queries_, d_outputs_;
  Prefetcher prefetcher_;
};

// For panels with a row in each lane. The chunk's keys and their gradients are held throughout.
template <class T>
class PanelProducts : public PairRows<T> {
  using Base = PairRows<T>;
  using Base::kWidth, Base::p_, Base::stride_, Base::value_stride_, Base::prefetcher_;

 public:
  using Base::pair, Base::panel;

  PanelProducts(Arena& arena, const PairShape& shape)
      : Base(arena, shape.problem, PaddedKernel<T>()),
        scorer_(p_),
        // It scores the outputs too, for the means.
        value_scorer_(p_.value.type == p_.output.type ? p_.value.type : kTypeOf<T>,
                      p_.d_output.type, p_.value_width, 1),
        keys_(arena, shape.keys, p_.width),
        packed_keys_(
            arena.Take<T>(scorer_.PacksToPlainCopy() ? 0 : shape.keys, scorer_.key_stride())),
        values_(arena.Take<T>(shape.keys, value_scorer_.key_stride())),
        d_keys_(arena.Take<T>(shape.keys, stride_)),
        d_values_(arena.Take<T>(shape.keys, value_stride_)),
        queries_by_lane_(arena.Take<T>(scorer_.depth(), kWidth)),
        d_queries_by_lane_(arena.Take<T>(Max(p_.width, value_stride_), kWidth)),
        d_outputs_by_lane_(arena.Take<T>(value_scorer_.depth(), kWidth)) {}

  void StartPair() { keys_.Reset(pair->first_key); }

  void StartPanel(const T* row_sum, T* mean) {
    char* starts[kWidth];
    const StoredRows queries = this->UnpaddedRows(p_.query, p_.width, row_sum, starts);
    this->queries_.Read(queries, 0);
    scorer_.PackQueries(queries, queries_by_lane_);
    const StoredRows d_outputs = this->UnpaddedRows(p_.d_output, p_.value_width, row_sum, starts);
    this->d_outputs_.Read(d_outputs, 0);
    value_scorer_.PackQueries(d_outputs, d_outputs_by_lane_);
    ScoreOutputs(this->UnpaddedRows(p_.output, p_.value_width, row_sum, starts), mean);
    PrefetchRows();
  }

  void Score(Range keys, T* logits) {
    Stage(keys);
    // The gradients need a plain copy of the keys anyway.
    const T* packed = scorer_.PacksToPlainCopy() ? keys_.Exact(keys.begin) : Packed(keys);
    scorer_.Score(keys.size(), packed, panel.vectors, queries_by_lane_, logits, prefetcher_);
  }
  void ScoreValues(Range keys, T* d_weights) {
    value_scorer_.Score(keys.size(), Values(keys), panel.vectors, d_outputs_by_lane_, d_weights,
                        prefetcher_);
  }
  void AddToValues(Range keys, const T* weights) {
    this->AddKeyGradients(keys.size(), weights, this->d_outputs_, p_.d_output,
                          d_values_ + At(keys) * value_stride_, Update::kAdd);
  }
  void AddToKeys(Range keys, const T* d_logits) {
    this->AddKeyGradients(keys.size(), d_logits, this->queries_, p_.query,
                          d_keys_ + At(keys) * stride_, Update::kAdd);
  }
  void AddToQueries(Range keys, const T* d_logits) {
    const Update update = this->started ? Update::kAdd : Update::kOverwrite;
    RightOperand<T> b = PaddedRows(this->kernel_, d_logits, kWidth, keys.size(), panel.vectors);
    b.bits = {BitsOf(p_.key.type), this->tile_bits_};
    Multiply<T>(p_.width, {keys_.Finite(keys.begin), 1, stride_}, b,
                {{d_queries_by_lane_, kWidth}, update}, Prefetch::InBackground(prefetcher_));
  }

  void FinishQueries() const {
    this->WriteQueries(Pack<T>::TransposedBack, {d_queries_by_lane_, kWidth});
  }

  void FinishPair() const {
    const Range held =
        keys_.held().empty() ? Range{pair->first_key, pair->first_key} : keys_.held();
    this->WriteKeys(pair->gradients.key, held, d_keys_ + At(held) * stride_, p_.width,
                    this->KeyScale());
    this->WriteKeys(pair->gradients.value, held, d_values_ + At(held) * value_stride_,
                    p_.value_width, 1);
    this->SkipKeys({pair->first_key, held.begin});
    this->SkipKeys({held.end, pair->end_key});
  }

 private:
  int64_t At(Range keys) const { return keys.begin - pair->first_key; }
  T* Packed(Range keys) const { return packed_keys_ + At(keys) * scorer_.key_stride(); }
  T* Values(Range keys) const { return values_ + At(keys) * value_scorer_.key_stride(); }

  // Each row's mean of its weights' gradients is its output times that output's gradient.
  void ScoreOutputs(StoredRows outputs, T* mean) const {
    T* spare = d_queries_by_lane_;
    if (!value_scorer_.IsPlain()) {
      return value_scorer_.ScoreEachRow(outputs, spare, d_outputs_by_lane_, mean);
    }
    Pack<T>::Transposed(outputs, {spare, kWidth});
    panel.EachVector([&](int64_t lane) {
      Vector<T> sum = {};
      for (int64_t i = lane; i < p_.value_width * kWidth; i += kWidth) {
        sum = MultiplyAdd(Load(spare + i), Load(d_outputs_by_lane_ + i), sum);
      }
      Store(mean + lane, sum);
    });
  }

  // Extends the range of keys that have been copied, and whose gradients have been zeroed.
  void Stage(Range needed) {
    const auto copy = [&](Range keys) {
      if (keys.empty()) return;
      const StoredRows stored = this->Stored(p_.key, keys, p_.width);
      keys_.Extend(stored, keys.begin);
      if (!scorer_.PacksToPlainCopy()) scorer_.PackKeys(stored, Packed(keys));
      value_scorer_.PackKeys(this->Stored(p_.value, keys, p_.value_width), Values(keys));
      Fill(d_keys_ + At(keys) * stride_, keys.size() * stride_, T{0});
      Fill(d_values_ + At(keys) * value_stride_, keys.size() * value_stride_, T{0});
    };
    const Range held = keys_.held();
    copy(held.empty() ? needed : Range{needed.begin, held.begin});
    if (!held.empty()) copy({held.end, needed.end});
    if (needed.end > held.end) this->PrefetchAfter(needed);
  }

  // Where this panel's gradient goes, and what the next panel will read.
  void PrefetchRows() {
    const Range heads{pair->key_head * p_.group, (pair->key_head + 1) * p_.group};
    const Range own{panel.position[0], panel.position[panel.rows - 1] + 1};
    const Range next{own.end, Min(own.end + own.size(), pair->end_query)};
    ListRows(prefetcher_, p_, p_.query, pair->example, next, heads);
    ListRows(prefetcher_, p_, p_.output, pair->example, next, heads);
    ListRows(prefetcher_, p_, p_.d_output, pair->example, next, heads);
    ListRows(prefetcher_, p_, pair->gradients.query, pair->example, own, heads);
  }

  Scorer<T> scorer_, value_scorer_;
  StagedRows<T> keys_;
  T *packed_keys_, *values_, *d_keys_, *d_values_;                // [key][column]
  T *queries_by_lane_, *d_queries_by_lane_, *d_outputs_by_lane_;  // [column][lane]
};

// For a key head with few rows. They are one panel, so a tile's gradients are final at once.
template <class T>
class FewRowProducts : public PairRows<T> {
  using Base = PairRows<T>;
  using Base::kWidth, Base::p_, Base::stride_, Base::value_stride_;

 public:
  using Base::pair, Base::panel;

  FewRowProducts(Arena& arena, const PairShape& shape)
      : Base(arena, shape.problem, FindMicrokernel<T>(Layout::kRows, kTypeOf<T>)),
        keys_(arena, kKeyTile, p_.width),
        scaled_queries_(arena.Take<T>(kLanes<T>, stride_)),
        d_queries_(arena.Take<T>(kLanes<T>, stride_)),
        sums_(arena.Take<T>(kKeyTile, Max(stride_, value_stride_))) {}

  void StartPair() { done_ = pair->first_key; }

  void StartPanel(const T* row_sum, T* mean) {
    char* starts[kWidth];
    const StoredRows queries = this->UnpaddedRows(p_.query, p_.width, row_sum, starts);
    this->queries_.Read(queries, 0);
    Pack<T>::Copy(queries, {scaled_queries_, stride_}, p_.scale);
    Fill(d_queries_, panel.rows * stride_, T{0});
    this->d_outputs_.Read(this->UnpaddedRows(p_.d_output, p_.value_width, row_sum, starts), 0);
    Pack<T>::Copy(this->UnpaddedRows(p_.output, p_.value_width, row_sum, starts),
                  {sums_, value_stride_});
    Fill(mean, kLanes<T>, T{0});
    for (int64_t row = 0, at = 0; row < panel.rows; ++row, at += value_stride_) {
      const StoredRows output = AsStored<T>({sums_ + at, 0}, 1, p_.value_width);
      Multiply<T>(1, {this->d_outputs_.Exact(row), value_stride_}, TransposedInPlace<T>(output),
                  {{mean + row, 1}});
    }
  }

  void Score(Range keys, T* logits) {
    this->SkipKeys({done_, keys.begin});
    done_ = keys.end;
    keys_.Read(this->Stored(p_.key, keys, p_.width), keys.begin);
    const StoredRows copy = AsStored<T>({keys_.Exact(keys.begin), stride_}, keys.size(), p_.width);
    Prefetcher values;
    this->Stored(p_.value, keys, p_.value_width).ListIn(values);
    Multiply<T>(panel.rows, {scaled_queries_, stride_}, TransposedInPlace<T>(copy),
                {{logits, 1, kWidth}}, Prefetch::AsFastAsRead(values));
  }
  void ScoreValues(Range keys, T* d_weights) const {
    Multiply<T>(panel.rows, {this->d_outputs_.Exact(0), value_stride_},
                TransposedInPlace<T>(this->Stored(p_.value, keys, p_.value_width)),
                {{d_weights, 1, kWidth}});
  }
  void AddToValues(Range keys, const T* weights) {
    this->AddKeyGradients(keys.size(), weights, this->d_outputs_, p_.d_output, sums_,
                          Update::kOverwrite);
    this->WriteKeys(pair->gradients.value, keys, sums_, p_.value_width, 1);
  }
  void AddToKeys(Range keys, const T* d_logits) {
    this->AddKeyGradients(keys.size(), d_logits, this->queries_, p_.query, sums_,
                          Update::kOverwrite);
    this->WriteKeys(pair->gradients.key, keys, sums_, p_.width, this->KeyScale());
  }
  void AddToQueries(Range keys, const T* d_logits) const {
    Multiply<T>(panel.rows, {d_logits, 1, kWidth},
                PaddedRows(keys_.Finite(keys.begin), stride_, keys.size(), VectorsIn<T>(p_.width)),
                {{d_queries_, stride_}, Update::kAdd});
  }

  void FinishQueries() const { this->WriteQueries(Pack<T>::CopyBack, {d_queries_, stride_}); }
  void FinishPair() const { this->SkipKeys({done_, pair->end_key}); }

 private:
  StagedRows<T> keys_;
  T *scaled_queries_, *d_queries_, *sums_;  // [row or key][column]
  int64_t done_ = 0;                        // The keys before this one have their gradients.
};

}  // namespace jax_ext::JAX_EXT_ISA

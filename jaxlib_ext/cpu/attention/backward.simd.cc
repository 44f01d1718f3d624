// The backward pass over one pair of chunks. It recomputes each tile's weights from the saved row
// maxima and sums, and forms all the gradients from them in five products.
#include "jaxlib_ext/cpu/attention/dropout.h"
#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/attention/logits.h"
#include "jaxlib_ext/cpu/attention/schedule.h"
#include "jaxlib_ext/cpu/attention/softmax.h"
#include "jaxlib_ext/cpu/attention/staging.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

struct PairShape {
  const AttentionProblem& problem;
  int64_t keys;
};

template <class T>
class Pair {
 public:
  Pair(Arena& arena, const PairShape& shape)
      : p_(shape.problem),
        stride_(Padded<T>(p_.width)),
        value_stride_(Padded<T>(p_.value_width)),
        keys_(arena, shape.keys, p_.width),
        values_(arena.Take<T>(shape.keys, value_stride_)),
        d_keys_(arena.Take<T>(shape.keys, stride_)),
        d_values_(arena.Take<T>(shape.keys, value_stride_)),
        queries_(arena.Take<T>(kWidth, stride_)),
        d_outputs_(arena.Take<T>(kWidth, value_stride_)),
        queries_by_lane_(arena.Take<T>(p_.width, kWidth)),
        d_queries_by_lane_(arena.Take<T>(Max(p_.width, p_.value_width), kWidth)),
        d_outputs_by_lane_(arena.Take<T>(p_.value_width, kWidth)),
        weights_(arena.Take<T>(kKeyTile, kWidth)),
        d_logits_(arena.Take<T>(kKeyTile, kWidth)),
        cap_slopes_(arena.Take<T>(kKeyTile, kWidth)) {}

  void Run(const ChunkPair& pair) {
    pair_ = &pair;
    keys_.Reset(pair.first_key);
    const int64_t first_row = (pair.key_head * p_.queries + pair.first_query) * p_.group;
    EachPanel<T>((pair.end_query - pair.first_query) * p_.group, [&](int64_t first, int64_t count) {
      panel_.Assign(p_, pair.example, first_row + first, count);
      started_ = false;
      EachTile(panel_.seen_by_any.Within({pair.first_key, pair.end_key}), kKeyTile,
               [&](Range range) {
                 const Tile<T> tile(p_, panel_, range);
                 if (tile.keys().empty()) return;
                 if (!started_) StartPanel(), ForeseeRows();
                 Stage(tile.keys());
                 Differentiate(tile);
                 started_ = true;
               });
      if (p_.d_query) FinishPanel();
    });
    FinishKeys(pair.gradients.key, d_keys_, p_.width, p_.scale * p_.gain);
    FinishKeys(pair.gradients.value, d_values_, p_.value_width, 1);
  }

 private:
  static constexpr int kWidth = kPanelRows<T>;

  StoredRows Stored(const Tensor& tensor, Range keys, int64_t width) const {
    return panel_.KeyRows(p_, tensor.Select(p_.batch, pair_->example), pair_->key_head, keys,
                          width);
  }

  // Extends the range of keys that have been copied, and whose gradients have been zeroed.
  void Stage(Range needed) {
    const auto copy = [&](Range keys) {
      if (keys.empty()) return;
      const int64_t at = keys.begin - pair_->first_key;
      keys_.Extend(Stored(p_.key, keys, p_.width), keys.begin);
      Pack<T>::Copy(Stored(p_.value, keys, p_.value_width),
                    {values_ + at * value_stride_, value_stride_});
      Fill(d_keys_ + at * stride_, keys.size() * stride_, T{0});
      Fill(d_values_ + at * value_stride_, keys.size() * value_stride_, T{0});
    };
    const Range held = keys_.held();
    copy(held.empty() ? needed : Range{needed.begin, held.begin});
    if (!held.empty()) copy({held.end, needed.end});
    if (needed.end <= held.end) return;
    const Range head{pair_->key_head, pair_->key_head + 1};
    Foresee(prefetcher_, p_, pair_->gradients.key, pair_->example, needed, head);
    Foresee(prefetcher_, p_, pair_->gradients.value, pair_->example, needed, head);
    ForeseeKeys(prefetcher_, p_, pair_->example,
                {needed.end, Min(needed.end + kKeyTile, pair_->end_key)}, head);
  }

  void FinishPanel() const {
    char* starts[kWidth];
    const StoredRows rows = panel_.QueryRows(p_, pair_->gradients.query, p_.width, starts);
    if (started_) {
      Pack<T>::TransposedBack({d_queries_by_lane_, kWidth}, rows,
                              pair_->owns_queries ? Update::kOverwrite : Update::kAdd,
                              p_.scale * p_.gain);
    } else if (pair_->owns_queries) {
      rows.Zero();
    }
  }

  void FinishKeys(const Tensor& gradient, const T* sums, int64_t width, T scale) const {
    if (!gradient) return;
    const Range held =
        keys_.held().empty() ? Range{pair_->first_key, pair_->first_key} : keys_.held();
    const int64_t stride = Padded<T>(width);
    Pack<T>::CopyBack({sums + (held.begin - pair_->first_key) * stride, stride},
                      Stored(gradient, held, width),
                      pair_->owns_keys ? Update::kOverwrite : Update::kAdd, scale);
    if (!pair_->owns_keys) return;
    Stored(gradient, {pair_->first_key, held.begin}, width).Zero();
    Stored(gradient, {held.end, pair_->end_key}, width).Zero();
  }

  void ReadPerRow(const Tensor& tensor, T* values) const {
    Fill(values, kWidth, T{0});
    if (!tensor) return;
    const Slice slice = tensor.Select(p_.batch, panel_.example);
    for (int row = 0; row < panel_.rows; ++row) {
      values[row] = slice.Element<T>(panel_.position[row], panel_.head[row]);
    }
  }

  // Where this panel's gradient goes, and what the next panel will read.
  void ForeseeRows() {
    const Range heads{pair_->key_head * p_.group, (pair_->key_head + 1) * p_.group};
    const Range own{panel_.position[0], panel_.position[panel_.rows - 1] + 1};
    const Range next{own.end, Min(own.end + own.size(), pair_->end_query)};
    Foresee(prefetcher_, p_, p_.query, pair_->example, next, heads);
    Foresee(prefetcher_, p_, p_.output, pair_->example, next, heads);
    Foresee(prefetcher_, p_, p_.d_output, pair_->example, next, heads);
    Foresee(prefetcher_, p_, pair_->gradients.query, pair_->example, own, heads);
  }

  void StartPanel() {
    dropout_.Assign(p_, panel_);
    ReadPerRow(p_.row_max, max_);
    ReadPerRow(p_.row_sum, sum_);
    ReadPerRow(p_.d_log_sum_exp, d_log_sum_exp_);
    char* starts[kWidth];
    // A row that sees no key is padding, and may hold anything.
    const auto live_rows = [&](const Tensor& tensor, int64_t width) {
      const StoredRows rows = panel_.QueryRows(p_, tensor, width, starts);
      for (int row = 0; row < panel_.rows; ++row) {
        if (sum_[row] == 0) starts[row] = nullptr;
      }
      return rows;
    };
    const StoredRows queries = live_rows(p_.query, p_.width);
    Pack<T>::Copy(queries, {queries_, stride_});
    Pack<T>::Transposed(queries, {queries_by_lane_, kWidth}, p_.scale);
    const StoredRows d_outputs = live_rows(p_.d_output, p_.value_width);
    Pack<T>::Copy(d_outputs, {d_outputs_, value_stride_});
    Pack<T>::Transposed(d_outputs, {d_outputs_by_lane_, kWidth});

    // Summed in the same order as the weights' gradients, so that the two cancel exactly where one
    // key has all the weight.
    T* outputs_by_lane = d_queries_by_lane_;
    Pack<T>::Transposed(live_rows(p_.output, p_.value_width), {outputs_by_lane, kWidth});
    panel_.EachVector([&](int64_t lane) {
      Vector<T> sum = {};
      for (int64_t i = lane; i < p_.value_width * kWidth; i += kWidth) {
        sum = MultiplyAdd(Load(outputs_by_lane + i), Load(d_outputs_by_lane_ + i), sum);
      }
      Store(mean_d_weight_ + lane, sum);
    });
  }

  // Turns logits into weights, and the weights' gradients into the logits'.
  void DifferentiateSoftmax(int64_t keys) const {
    const RelativeWeight<T> weight_of(p_);
    T *weights = weights_, *d_logits = d_logits_;
    panel_.EachVector([&](int64_t lane) {
      const Vector<T> max = Load(max_ + lane), normaliser = 1 / Load(sum_ + lane);
      const Vector<T> mean = Load(mean_d_weight_ + lane), offset = Load(d_log_sum_exp_ + lane);
      for (int64_t i = lane; i < keys * kWidth; i += kWidth) {
        const Vector<T> logit = Load(weights + i), weight = weight_of(logit, max) * normaliser;
        const auto excluded = logit == -kInfinity<T>;
        Store(weights + i, excluded ? Vector<T>{} : weight);
        Store(d_logits + i, excluded ? Vector<T>{} : weight * (Load(d_logits + i) - mean + offset));
      }
    });
  }

  void Differentiate(const Tile<T>& tile) {
    const int64_t first = tile.keys().begin, count = tile.keys().size();
    const int64_t at = first - pair_->first_key, vectors = panel_.vectors;
    Multiply<T>(count, vectors, p_.width, {keys_.Exact(first), stride_, 1},
                {queries_by_lane_, kWidth}, {weights_, kWidth}, Update::kOverwrite, &prefetcher_);
    tile.Finish(weights_, d_logits_, cap_slopes_);
    Multiply<T>(count, vectors, p_.value_width, {values_ + at * value_stride_, value_stride_, 1},
                {d_outputs_by_lane_, kWidth}, {d_logits_, kWidth}, Update::kOverwrite,
                &prefetcher_);
    const T boost = 1 / (1 - p_.dropout_rate);
    if (p_.dropout_seeds) dropout_.Apply(panel_, tile.keys(), d_logits_, boost);
    DifferentiateSoftmax(count);
    if (p_.dropout_seeds) dropout_.Apply(panel_, tile.keys(), weights_, boost);
    if (p_.d_value) {
      Multiply<T>(count, value_stride_ / kLanes<T>, panel_.rows, {weights_, kWidth, 1},
                  {d_outputs_, value_stride_}, {d_values_ + at * value_stride_, value_stride_},
                  Update::kAdd, &prefetcher_);
    }
    if (p_.d_bias) AddToBias(tile.keys());
    if (p_.d_row_slopes) AddToSlopes(tile);
    if (p_.soft_cap > 0) DifferentiateCap(count);
    if (p_.d_key) {
      Multiply<T>(count, stride_ / kLanes<T>, panel_.rows, {d_logits_, kWidth, 1},
                  {queries_, stride_}, {d_keys_ + at * stride_, stride_}, Update::kAdd,
                  &prefetcher_);
    }
    if (p_.d_query) {
      Multiply<T>(p_.width, vectors, count, {keys_.Finite(first), 1, stride_}, {d_logits_, kWidth},
                  {d_queries_by_lane_, kWidth}, started_ ? Update::kAdd : Update::kOverwrite,
                  &prefetcher_);
    }
  }

  void DifferentiateCap(int64_t keys) const {
    panel_.EachVector([&](int64_t lane) {
      for (int64_t i = lane; i < keys * kWidth; i += kWidth) {
        const Vector<T> d_logit = Load(d_logits_ + i);  // An excluded key's slope may be NaN.
        Store(d_logits_ + i, d_logit == 0 ? d_logit : d_logit * Load(cap_slopes_ + i));
      }
    });
  }

  void AddToBias(Range keys) const {
    char* starts[kWidth];
    const StoredRows rows =
        panel_.PairRows(pair_->gradients.bias.Select(p_.batch, panel_.example), keys, starts);
    if (rows.width > 1) return Pack<T>::TransposedBack({d_logits_, kWidth}, rows, Update::kAdd);
    T sums[kWidth];
    panel_.EachVector([&](int64_t lane) {
      Vector<T> sum = {};
      for (int64_t i = lane; i < keys.size() * kWidth; i += kWidth) sum += Load(d_logits_ + i);
      Store(sums + lane, sum);
    });
    Pack<T>::TransposedBack({sums, kWidth}, rows, Update::kAdd);
  }

  void AddToSlopes(const Tile<T>& tile) const {
    T sums[kWidth] = {};
    tile.EachDistance([&](int64_t lane, int64_t at, Vector<T> distance) {
      Store(sums + lane, MultiplyAdd(Load(d_logits_ + at), -distance, Load(sums + lane)));
    });
    char* starts[kWidth];
    Pack<T>::TransposedBack(
        {sums, kWidth}, panel_.QueryRows(p_, pair_->gradients.row_slopes, 1, starts), Update::kAdd);
  }

  const AttentionProblem& p_;
  int64_t stride_, value_stride_;
  Staged<T> keys_;
  T *values_, *d_keys_, *d_values_;                               // [key][column]
  T *queries_, *d_outputs_;                                       // [row][column]
  T *queries_by_lane_, *d_queries_by_lane_, *d_outputs_by_lane_;  // [column][lane]
  T *weights_, *d_logits_, *cap_slopes_;                          // [key][lane]

  const ChunkPair* pair_ = nullptr;
  Panel<T> panel_;
  Dropout<T> dropout_;
  Prefetcher prefetcher_;
  bool started_ = false;
  T max_[kWidth], sum_[kWidth], mean_d_weight_[kWidth], d_log_sum_exp_[kWidth];
};

}  // namespace

template <class T>
void AttendBackward(const AttentionProblem& p, const Team& team) {
  const BackwardSchedule schedule(p, team);
  const PairShape shape{p, schedule.key_chunk()};
  const Workspaces<Pair<T>, PairShape> workspaces(schedule.workers(), shape);
  schedule.Run([&](int worker, const ChunkPair& pair) { workspaces[worker].Run(pair); });
}

template void AttendBackward<float>(const AttentionProblem&, const Team&);
template void AttendBackward<double>(const AttentionProblem&, const Team&);

}  // namespace jax_ext::JAX_EXT_ISA

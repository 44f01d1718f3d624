// Attention's backward pass, for one chunk of queries against one chunk of keys.
//
// For each panel of query rows and tile of keys, it recomputes the weights from the saved row
// maxima and sums. Four more products then give the gradients of the weights, values, keys and
// queries. Tiles are stored as [key][lane], with a query row in each lane. backward_products.h has
// the products, and schedule.h the order of the chunks.
#include "jaxlib_ext/cpu/attention/alibi.h"
#include "jaxlib_ext/cpu/attention/backward_products.h"
#include "jaxlib_ext/cpu/attention/decode.h"
#include "jaxlib_ext/cpu/attention/dropout.h"
#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/attention/logits.h"
#include "jaxlib_ext/cpu/attention/softmax.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// The work on a tile between its products. It is kept out of line, so that it is compiled once for
// each type and not once for each kind of product.
template <class T>
class TileGradients {
 public:
  static constexpr int kWidth = kPanelRows<T>;

  TileGradients(Arena& arena, const AttentionProblem& p)
      : weights(arena.Take<T>(kKeyTile, kWidth)),
        d_logits(arena.Take<T>(kKeyTile, kWidth)),
        cap_slopes(arena.Take<T>(kKeyTile, kWidth)),
        p_(p),
        has_terms_(p.d.bias || p.d.row_slopes || p.d.relative_bias) {}

  JAX_EXT_OUT_OF_LINE void ReadRows(const PairRows<T>& rows) {
    rows_ = &rows;
    dropout_.Assign(p_, panel());
    ReadPerRow(p_.row_max, max_);
    ReadPerRow(p_.row_sum, row_sum);
    // Keeps the spare lanes finite. Products on AMX are much slower for those that are not.
    Fill(row_sum + panel().rows, kWidth - panel().rows, T{1});
    ReadPerRow(p_.d_log_sum_exp, offset_);
  }

  // Without a sink a row's gradients would sum to 0, were its mean not rounded.
  JAX_EXT_OUT_OF_LINE void CancelResiduals() {
    T sinks[kWidth], residuals[kWidth] = {};
    const Slice slice = p_.row_residuals.Select(p_.batch, panel().example);
    for (int row = 0; row < panel().rows; ++row) {
      residuals[row] = slice.Element<T>(panel().head[row], panel().position[row]);
    }
    if (p_.sinks) panel().ReadSinks(p_, sinks);
    panel().EachVector([&](int64_t lane) {
      Vector<T> excess = Load(residuals + lane);
      if (p_.sinks) {
        const Vector<T> weight = RelativeWeight<T>(p_)(Load(sinks + lane), Load(max_ + lane));
        excess -= weight / Load(row_sum + lane) * Load(mean_d_weight + lane);
      }
      Store(offset_ + lane, Load(offset_ + lane) - excess);
    });
  }

  JAX_EXT_OUT_OF_LINE void ComputeWeights(const Tile<T>& tile) {
    const Range keys = tile.keys();
    const T boost = 1 / (1 - p_.dropout_rate);
    dropout_.Apply(panel(), keys, d_logits, boost);
    DifferentiateSoftmax(keys.size());
    dropout_.Apply(panel(), keys, weights, boost);
  }

  // Gives the terms of the logits their gradients, and leaves that of the scores.
  JAX_EXT_OUT_OF_LINE void DifferentiateTerms(const Tile<T>& tile) {
    const Range keys = tile.keys();
    if (p_.d.bias) AddToBias(keys);
    if (p_.d.row_slopes) AddToSlopes(tile);
    if (p_.d.relative_bias)
      RelativeBias<T>(p_, panel(), keys).Gather(d_logits, gradients().relative_bias);
    if (has_terms_ && p_.early_scale != 1) ApplyEarlyScale(keys.size());
    if (p_.soft_cap > 0) DifferentiateCap(keys.size());
    if (p_.query_exponents || p_.key_exponents) tile.ApplyExponents(d_logits);
  }

  T *weights, *d_logits, *cap_slopes;  // [key][lane]
  T row_sum[kWidth], mean_d_weight[kWidth];

 private:
  const Panel<T>& panel() const { return rows_->panel; }
  const AttentionGradients& gradients() const { return rows_->pair->gradients; }

  void ReadPerRow(const Tensor& tensor, T* values) const {
    Fill(values, kWidth, T{0});
    if (!tensor) return;
    const Slice slice = tensor.Select(p_.batch, panel().example);
    for (int row = 0; row < panel().rows; ++row) {
      values[row] = slice.Element<T>(panel().position[row], panel().head[row]);
    }
  }

  // Turns logits into weights, and the weights' gradients into the logits'.
  void DifferentiateSoftmax(int64_t keys) const {
    const RelativeWeight<T> weight_of(p_);
    T *weights = this->weights, *d_logits = this->d_logits;
    const Vector<T> scale = Splat<T>(has_terms_ ? 1 : p_.early_scale);
    panel().EachVector([&](int64_t lane) {
      const Vector<T> max = Load(max_ + lane), normaliser = 1 / Load(row_sum + lane);
      const Vector<T> mean = Load(mean_d_weight + lane), offset = Load(offset_ + lane) * scale;
      for (int64_t i = lane; i < keys * kWidth; i += kWidth) {
        const Vector<T> logit = Load(weights + i), weight = weight_of(logit, max) * normaliser;
        const auto excluded = logit == -kInfinity<T>;
        Store(weights + i, excluded ? Vector<T>{} : weight);
        const Vector<T> centred = MultiplyAdd(Load(d_logits + i) - mean, scale, offset);
        Store(d_logits + i, excluded ? Vector<T>{} : weight * centred);
      }
    });
  }

  void ApplyEarlyScale(int64_t keys) const {
    panel().EachVector([=, tile = d_logits, scale = T(p_.early_scale)](int64_t lane) {
      for (int64_t i = lane; i < keys * kWidth; i += kWidth)
        Store(tile + i, Load(tile + i) * scale);
    });
  }

  void DifferentiateCap(int64_t keys) const {
    panel().EachVector([&](int64_t lane) {
      for (int64_t i = lane; i < keys * kWidth; i += kWidth) {
        const Vector<T> d_logit = Load(d_logits + i);  // An excluded key's slope may be NaN.
        Store(d_logits + i, d_logit == 0 ? d_logit : d_logit * Load(cap_slopes + i));
      }
    });
  }

  void AddToBias(Range keys) const {
    char* starts[kWidth];
    const StoredRows rows =
        panel().PairRows(gradients().bias.Select(p_.batch, panel().example), keys, starts);
    if (rows.width > 1) return Pack<T>::TransposedBack({d_logits, kWidth}, rows, Update::kAdd);
    T sums[kWidth];
    panel().EachVector([&](int64_t lane) {
      Vector<T> sum = {};
      for (int64_t i = lane; i < keys.size() * kWidth; i += kWidth) sum += Load(d_logits + i);
      Store(sums + lane, sum);
    });
    Pack<T>::TransposedBack({sums, kWidth}, rows, Update::kAdd);
  }

  void AddToSlopes(const Tile<T>& tile) const {
    T sums[kWidth] = {};
    tile.EachDistance([&](int64_t lane, int64_t at, Vector<T> distance) {
      Store(sums + lane, MultiplyAdd(Load(d_logits + at), -distance, Load(sums + lane)));
    });
    char* starts[kWidth];
    Pack<T>::TransposedBack({sums, kWidth},
                            panel().QueryRows(p_, gradients().row_slopes, 1, starts), Update::kAdd);
  }

  const AttentionProblem& p_;
  bool has_terms_;  // Whether a gradient needs those of the logits without the early scale.
  const PairRows<T>* rows_ = nullptr;
  Dropout<T> dropout_;
  T max_[kWidth];
  T offset_[kWidth];  // What each logit's gradient gets besides, over its weight.
};

template <class T, class Products>
class Pair {
 public:
  Pair(Arena& arena, const PairShape& shape)
      : p_(shape.problem), products_(arena, shape), tiles_(arena, p_) {}

  void Run(const ChunkPair& pair) {
    products_.pair = &pair;
    products_.StartPair();
    const int64_t first_row = (pair.key_head * p_.queries + pair.first_query) * p_.group;
    EachPanel<T>((pair.end_query - pair.first_query) * p_.group, true,
                 [&](int64_t first, int64_t count) {
                   products_.panel.Assign(p_, pair.example, first_row + first, count);
                   if (p_.row_origin) ReadOrigins(p_, products_.panel);
                   products_.started = false;
                   EachTile(products_.panel.visible_to_any.Within({pair.first_key, pair.end_key}),
                            kKeyTile, [&](Range range) {
                              const Tile<T> tile(p_, products_.panel, range);
                              if (tile.keys().empty()) return;
                              if (!products_.started) StartPanel();
                              Differentiate(tile);
                              products_.started = true;
                            });
                   if (p_.d.query) products_.FinishQueries();
                 });
    products_.FinishPair();
  }

 private:
  void StartPanel() {
    tiles_.ReadRows(products_);
    products_.StartPanel(tiles_.row_sum, tiles_.mean_d_weight);
    if (p_.row_residuals) tiles_.CancelResiduals();
  }

  void Differentiate(const Tile<T>& tile) {
    const Range keys = tile.keys();
    products_.Score(keys, tiles_.weights);
    tile.ApplyOptions(tiles_.weights, tiles_.d_logits, tiles_.cap_slopes);
    products_.ScoreValues(keys, tiles_.d_logits);
    tiles_.ComputeWeights(tile);
    if (p_.d.value) products_.AddToValues(keys, tiles_.weights);
    tiles_.DifferentiateTerms(tile);
    if (p_.d.key) products_.AddToKeys(keys, tiles_.d_logits);
    if (p_.d.query) products_.AddToQueries(keys, tiles_.d_logits);
  }

  const AttentionProblem& p_;
  Products products_;
  TileGradients<T> tiles_;
};

template <class T, class Products>
void RunPairs(const AttentionProblem& p, const Team& team) {
  const BackwardSchedule schedule(p, team);
  const PairShape shape{p, schedule.key_chunk()};
  const Workspaces<Pair<T, Products>, PairShape> workspaces(schedule.workers(), shape);
  schedule.Run([&](int worker, const ChunkPair& pair) { workspaces[worker].Run(pair); });
}

template <class T>
void AttendBackward(const AttentionProblem& p, const Team& team) {
  if (HasFewRows<T>(p)) return RunPairs<T, FewRowProducts<T>>(p, team);
  RunPairs<T, PanelProducts<T>>(p, team);
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(AttendBackward)

}  // namespace jax_ext::JAX_EXT_ISA

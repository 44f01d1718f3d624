// Both passes of attention for very small heads, where setting up a panel would cost more than the
// arithmetic.
//
// Each lane is an example or, where there are few of those, some heads of an example. A few heads
// are transposed into scratch as [position][head][column], with one vector for each element, and
// all the work is then elementwise: a plain softmax for one query row at a time. The backward pass
// recomputes that, and reads no residuals.
#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/attention/softmax.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kBlockElements = 512;  // Of queries, keys and values: about a first-level cache.
constexpr double kTaskWork = 5e4, kWorkToPackAnExample = 200;

// Where an operand has its heads, after the batch axes. In a bias or a mask they come first.
constexpr int kHeadAxis = 1, kHeadAxisOfBias = 0;

// Narrow heads go together, to fill the squares that are transposed.
int64_t HeadsInSquare(const AttentionProblem& p) { return CeilDiv(16, p.width); }

int64_t KeyHeadsInLane(const AttentionProblem& p) {
  if (p.batch.size >= kLanes<float>) return p.key_heads;
  int64_t heads = Clamp(p.batch.size * p.key_heads / kLanes<float>, 1, HeadsInSquare(p));
  while (p.key_heads % heads != 0) --heads;
  return heads;
}

// Some of the lanes, which are numbered example by example.
struct Lanes : Range {
  int64_t in_example;
};

// Whether several lanes have the same elements of it.
bool IsShared(const AttentionProblem& p, const Tensor& tensor, int head_axis,
              int64_t lanes_in_example) {
  for (int axis = 0; tensor && axis < p.batch.rank; ++axis) {
    if (tensor.dims[axis] != p.batch.dims[axis]) return true;
  }
  return tensor && tensor.dims[p.batch.rank + head_axis] < lanes_in_example;
}

// Where a tensor has each lane's example, from the lane's first head on.
template <class T>
class Examples {
 public:
  void Assign(const AttentionProblem& p, const Tensor& tensor, Lanes lanes, int head_axis) {
    if (!tensor) return;
    const int64_t in_example = lanes.in_example, first_example = lanes.begin / in_example;
    first_ = tensor.Select(p.batch, first_example);
    count_ = lanes.size();
    int64_t bytes = SizeOf(tensor.type);
    for (int axis = p.batch.rank; axis < tensor.rank; ++axis) bytes *= tensor.dims[axis];
    const int64_t own_heads = tensor.dims[p.batch.rank + head_axis] / in_example;
    const bool shared = IsShared(p, tensor, head_axis, in_example);
    int64_t example = first_example, part = lanes.begin % in_example;
    for (int64_t lane = 0; lane < count_; ++lane) {
      char* const start = shared ? tensor.Select(p.batch, example).data
                                 : first_.data + (example - first_example) * bytes;
      starts_[lane] = start + part * own_heads * first_.stride[head_axis];
      if (++part < in_example) continue;
      part = 0;
      ++example;
    }
    update_ = shared ? Update::kAdd : Update::kOverwrite;
  }

  explicit operator bool() const { return count_ > 0; }

  // `width` consecutive elements, from the place (i, j, k) on.
  StoredRows At(int64_t i, int64_t j, int64_t k, int64_t width) const {
    return {first_.type, count_, width, nullptr, 0, starts_, first_.At(i, j, k) - first_.data};
  }

  // Some heads of an array of (positions, all_heads, width).
  struct Part {
    int64_t positions, all_heads;
    Range heads;
    int64_t width;
  };
  void Read(const Part& part, Vector<T>* to, T scale = 1) const {
    EachRun(part, [&](StoredRows rows, int64_t at) {
      Pack<T>::Transposed(rows, {reinterpret_cast<T*>(to + at), kLanes<T>}, scale);
    });
  }
  void Write(const Part& part, const Vector<T>* from, T scale = 1) const {
    EachRun(part, [&](StoredRows rows, int64_t at) {
      Pack<T>::TransposedBack({reinterpret_cast<const T*>(from + at), kLanes<T>}, rows, update_,
                              scale);
    });
  }

 private:
  template <class Function>
  void EachRun(const Part& part, const Function& function) const {
    if (!*this) return;
    const int64_t width = part.heads.size() * part.width;
    if (part.heads.size() == part.all_heads)
      return function(At(0, 0, 0, part.positions * width), 0);
    for (int64_t position = 0; position < part.positions; ++position) {
      function(At(position, part.heads.begin, 0, width), position * width);
    }
  }

  Slice first_;
  int64_t count_ = 0;
  char* starts_[kLanes<T>];
  Update update_;
};

int64_t HeadsInBlock(const AttentionProblem& p) {
  const int64_t elements = p.queries * p.group * p.width + p.keys * (p.width + p.value_width);
  return Min(KeyHeadsInLane(p), Max(kBlockElements / elements, HeadsInSquare(p)));
}

template <class T>
class ExamplesInLanes {
  using V = Vector<T>;
  using Part = typename Examples<T>::Part;

 public:
  ExamplesInLanes(Arena& arena, const AttentionProblem& p) : p_(p), block_(HeadsInBlock(p)) {
    const int64_t rows = p.queries * p.group * block_, keys = p.keys * block_;
    const int64_t d_rows = p.d_output ? rows : 0, d_keys = p.d_output ? keys : 0;
    queries_ = arena.Take<V>(rows, p.width);
    outputs_ = arena.Take<V>(rows, p.value_width);
    keys_ = arena.Take<V>(keys, p.width);
    values_ = arena.Take<V>(keys, p.value_width);
    d_queries_ = arena.Take<V>(d_rows, p.width);
    d_keys_ = arena.Take<V>(d_keys, p.width);
    d_values_ = arena.Take<V>(d_keys, p.value_width);
    maxima_ = arena.Take<V>(rows);
    sums_ = arena.Take<V>(rows);
    logs_ = arena.Take<V>(rows);
    weights_ = arena.Take<V>(p.keys);
    d_logits_ = arena.Take<V>(p.keys);
    scaled_d_logits_ = arena.Take<V>(p.keys);
    visible_ = arena.Take<Bits<T>>(p.keys);
    bias_.values = arena.Take<V>(p.keys);
    mask_.values = arena.Take<V>(p.keys);
  }

  void Run(Lanes lanes) {
    const auto of = [&](const Tensor& tensor) {
      Examples<T> found;
      found.Assign(p_, tensor, lanes, kHeadAxis);
      return found;
    };
    const Examples<T> query = of(p_.query), key = of(p_.key), value = of(p_.value);
    bias_.Assign(p_, p_.bias, lanes);
    mask_.Assign(p_, p_.mask, lanes);
    d_bias_.Assign(p_, p_.d.bias, lanes, kHeadAxisOfBias);
    if (!has_bounds_) FindBounds(lanes);
    for (int64_t first = 0, end = p_.key_heads / lanes.in_example; first < end; first += block_) {
      key_heads_ = {first, Min(first + block_, end)};
      query.Read(QueryPart(p_.width), queries_, p_.scale);
      key.Read(KeyPart(p_.width), keys_);
      value.Read(KeyPart(p_.value_width), values_);
      if (!p_.d_output) {
        EachRow([&](const Row& row) { Attend(row); });
        of(p_.output).Write(QueryPart(p_.value_width), outputs_);
        of(p_.row_max).Write(QueryPart(1), maxima_);
        of(p_.row_sum).Write(QueryPart(1), sums_);
        of(p_.log_sum_exp).Write(QueryPart(1), logs_);
        continue;
      }
      of(p_.d_output).Read(QueryPart(p_.value_width), outputs_);
      of(p_.d_log_sum_exp).Read(QueryPart(1), logs_);
      Fill(d_keys_, p_.keys * key_heads_.size() * p_.width, V{});
      Fill(d_values_, p_.keys * key_heads_.size() * p_.value_width, V{});
      EachRow([&](const Row& row) { Differentiate(row); });
      of(p_.d.query).Write(QueryPart(p_.width), d_queries_, p_.scale * p_.gain / p_.early_scale);
      of(p_.d.key).Write(KeyPart(p_.width), d_keys_, p_.gain);
      of(p_.d.value).Write(KeyPart(p_.value_width), d_values_);
    }
  }

 private:
  struct Row {
    int64_t position, head;
    int64_t index;                  // In the block.
    Range keys;                     // No lane sees any other.
    int64_t first_key, key_stride;  // The place in the block of the first of those, and the next.
  };

  // A bias or a mask, of which one row is held.
  struct BiasOrMask {
    Examples<T> examples;
    V* values;
    int64_t held, width;

    void Assign(const AttentionProblem& p, const Tensor& tensor, Lanes lanes) {
      examples.Assign(p, tensor, lanes, kHeadAxisOfBias);
      held = -1;
      width = tensor ? tensor.dims[tensor.rank - 1] : 0;
    }
    void LoadRow(const Row& row, T scale) {
      const StoredRows rows = examples.At(row.head, row.position, 0, width);
      if (rows.offset_bytes == held) return;
      Pack<T>::Transposed(rows, {reinterpret_cast<T*>(values), kLanes<T>}, scale);
      held = rows.offset_bytes;
    }
    V operator[](int64_t key) const { return values[width > 1 ? key : 0]; }
  };

  Part QueryPart(int64_t width) const {
    return {p_.queries, p_.heads, {key_heads_.begin * p_.group, key_heads_.end * p_.group}, width};
  }
  Part KeyPart(int64_t width) const { return {p_.keys, p_.key_heads, key_heads_, width}; }

  // All are clamped to sizes that a float holds exactly.
  void FindBounds(Lanes lanes) {
    window_ = {p_.keys, -p_.queries};
    first_ = end_ = window_first_ = window_end_ = query_length_ = V{};
    has_bounds_ = !p_.query_lengths && !p_.query_offsets && !p_.left_windows && !p_.right_windows &&
                  !p_.key_starts && !p_.key_lengths;
    for (int lane = 0; lane < lanes.size(); ++lane) {
      const KeyBounds bounds(p_, (lanes.begin + lane) / lanes.in_example);
      const int64_t first = Clamp(bounds.offset - bounds.left, -p_.queries, p_.keys);
      const int64_t end = Clamp(bounds.offset + bounds.right + 1, -p_.queries, p_.keys);
      window_ = {Min(window_.begin, first), Max(window_.end, end)};
      window_first_[lane] = first;
      window_end_[lane] = end;
      first_[lane] = Min(bounds.valid.begin, p_.keys);
      end_[lane] = Max(bounds.valid.end, 0);
      query_length_[lane] = Clamp(bounds.query_length, 0, p_.queries);
    }
  }

  template <class Function>
  JAX_EXT_INLINE void EachRow(const Function& function) {
    const int64_t block = key_heads_.size();
    for (int64_t own = 0; own < block; ++own) {
      for (int64_t position = 0; position < p_.queries; ++position) {
        const int64_t first = Clamp(position + window_.begin, 0, p_.keys);
        const Range keys{first, Clamp(position + window_.end, first, p_.keys)};
        for (int64_t member = 0; member < p_.group; ++member) {
          function(Row{position, (key_heads_.begin + own) * p_.group + member,
                       (position * block + own) * p_.group + member, keys, first * block + own,
                       block});
        }
      }
    }
  }

  // to[i] is the sum over j of factors[j] * terms[i * outer + j * inner]. With `kGuarded`, j is a
  // key, and a hidden one's terms may hold anything.
  template <bool kGuarded>
  void SumProducts(int64_t count, int64_t depth, const V* factors, const V* terms, int64_t outer,
                   int64_t inner, V* to) const {
    constexpr int kTogether = 4;
    for (int64_t first = 0; first < count; first += kTogether) {
      WithConstant<kTogether>(count - first, [&](auto constant) __attribute__((always_inline)) {
        constexpr int kCount = constant();
        V sums[kCount] = {};
        const V* term = terms + first * outer;
        for (int64_t j = 0; j < depth; ++j, term += inner) {
          JAX_EXT_UNROLL
          for (int i = 0; i < kCount; ++i) {
            const V own = kGuarded ? IfVisible(j, term[i * outer]) : term[i * outer];
            sums[i] = MultiplyAdd(factors[j], own, sums[i]);
          }
        }
        JAX_EXT_UNROLL
        for (int i = 0; i < kCount; ++i) to[first + i] = sums[i];
      });
    }
  }
  void DotWithEachKey(const Row& row, const V* own, const V* of_keys, int64_t width, V* to) const {
    SumProducts<false>(row.keys.size(), width, own + row.index * width,
                       of_keys + row.first_key * width, row.key_stride * width, 1, to);
  }
  void SumOverKeys(const Row& row, const V* factors, const V* of_keys, int64_t width, V* to) const {
    SumProducts<true>(width, row.keys.size(), factors, of_keys + row.first_key * width, 1,
                      row.key_stride * width, to + row.index * width);
  }
  void AddToKeys(const Row& row, const V* factors, const V* own, int64_t width, V* sums) const {
    own += row.index * width;
    sums += row.first_key * width;
    for (int64_t key = 0; key < row.keys.size(); ++key, sums += row.key_stride * width) {
      const V factor = factors[key];
      const Bits<T> visible = visible_[key];
      for (int64_t i = 0; i < width; ++i) {
        sums[i] = MultiplyAdd(factor, BitCast<V>(BitCast<Bits<T>>(own[i]) & visible), sums[i]);
      }
    }
  }

  JAX_EXT_INLINE V IfVisible(int64_t key, V value) const {
    return BitCast<V>(BitCast<Bits<T>>(value) & visible_[key]);
  }

  // Fills `weights_` and `visible_`, from the row's first key on.
  void ComputeWeights(const Row& row) {
    DotWithEachKey(row, queries_, keys_, p_.width, weights_);
    if (bias_.examples) bias_.LoadRow(row, 1 / p_.gain);
    if (mask_.examples) mask_.LoadRow(row, 1);
    const int64_t count = row.keys.size();
    const V position = Splat<T>(row.position), excluded = Splat(-kInfinity<T>);
    const V first = Larger(first_, window_first_ + position);
    const V end = position < query_length_ ? Smaller(end_, window_end_ + position) : V{};
    V max = Splat(-kLargest<T>), sum = {}, index = Splat<T>(row.keys.begin);
    for (int64_t i = 0; i < count; ++i, index += 1) {
      V logit = weights_[i];
      if (bias_.examples) {
        const V bias = bias_[row.keys.begin + i];
        logit = bias == excluded ? excluded : logit + bias;
      }
      if (mask_.examples) logit = mask_[row.keys.begin + i] == 0 ? excluded : logit;
      logit = index >= first ? logit : excluded;
      weights_[i] = logit = index < end ? logit : excluded;
      visible_[i] = logit == excluded ? Bits<T>{} : ~Bits<T>{};
      max = Larger(logit, max);
    }
    const RelativeWeight<T> weight_of(p_);
    for (int64_t i = 0; i < count; ++i) sum += weights_[i] = weight_of(weights_[i], max);
    const V normaliser = 1 / sum;
    for (int64_t i = 0; i < count; ++i) weights_[i] = IfVisible(i, weights_[i] * normaliser);
    maxima_[row.index] = max;
    sums_[row.index] = sum;
  }

  void Attend(const Row& row) {
    ComputeWeights(row);
    SumOverKeys(row, weights_, values_, p_.value_width, outputs_);
    for (int lane = 0; p_.log_sum_exp && lane < kLanes<T>; ++lane) {
      logs_[row.index][lane] = maxima_[row.index][lane] * T(p_.gain) + Log(sums_[row.index][lane]);
    }
  }

  void Differentiate(const Row& row) {
    ComputeWeights(row);
    DotWithEachKey(row, outputs_, values_, p_.value_width, d_logits_);
    V mean;
    SumProducts<true>(1, row.keys.size(), weights_, d_logits_, 0, 1, &mean);
    const V offset = p_.d_log_sum_exp ? logs_[row.index] : V{};
    const T early_scale = p_.early_scale;
    for (int64_t i = 0; i < row.keys.size(); ++i) {
      const V d_logit = IfVisible(i, weights_[i] * (d_logits_[i] - mean + offset));
      d_logits_[i] = d_logit;
      scaled_d_logits_[i] = d_logit * early_scale;
    }
    if (p_.d.query) SumOverKeys(row, scaled_d_logits_, keys_, p_.width, d_queries_);
    if (p_.d.key) AddToKeys(row, d_logits_, queries_, p_.width, d_keys_);
    if (p_.d.value) AddToKeys(row, weights_, outputs_, p_.value_width, d_values_);
    if (p_.d.bias && !row.keys.empty()) AddToBias(row);
  }

  void AddToBias(const Row& row) {
    const int64_t width = bias_.width > 1 ? row.keys.size() : 1;
    for (int64_t i = width; i < row.keys.size(); ++i) d_logits_[0] += d_logits_[i];
    Pack<T>::TransposedBack({reinterpret_cast<T*>(d_logits_), kLanes<T>},
                            d_bias_.At(row.head, row.position, row.keys.begin, width),
                            Update::kAdd);
  }

  const AttentionProblem& p_;
  int64_t block_;
  Range key_heads_;
  V *queries_, *keys_, *values_, *d_queries_, *d_keys_, *d_values_;  // [position][head][column]
  V *outputs_, *logs_;  // In the backward pass, their cotangents.
  V *maxima_, *sums_, *weights_, *d_logits_, *scaled_d_logits_;
  Bits<T>* visible_;
  BiasOrMask bias_, mask_;
  Examples<T> d_bias_;
  // The keys that are valid, and the window of the first query: each lane's, and their span.
  V first_, end_, window_first_, window_end_, query_length_;
  Range window_;
  bool has_bounds_ = false;  // Whether those hold for all examples.
};

template <class T>
void AttendSmallHeads(const AttentionProblem& p, const Team& team) {
  const int64_t in_example = p.key_heads / KeyHeadsInLane(p);
  bool shares_gradient = false;
  const Tensor* const gradients[] = {&p.d.query, &p.d.key, &p.d.value, &p.d.bias};
  for (const Tensor* gradient : gradients) {
    const bool is_bias = gradient == &p.d.bias;
    const bool shared = IsShared(p, *gradient, is_bias ? kHeadAxisOfBias : kHeadAxis, in_example);
    if (*gradient && (shared || is_bias)) std::memset(gradient->data, 0, gradient->Bytes());
    shares_gradient |= shared;
  }
  const int64_t all_lanes = p.batch.size * in_example;
  const double work = (ForwardWork(p) + kWorkToPackAnExample * all_lanes) * (p.d_output ? 2 : 1);
  const int64_t groups = CeilDiv(all_lanes, kLanes<T>);
  // One task adds to a shared gradient in one order.
  const int64_t tasks = shares_gradient ? 1 : Clamp(work / kTaskWork, 1, groups);
  const int workers = team.WorkersFor(work, tasks);
  const Workspaces<ExamplesInLanes<T>, AttentionProblem> workspaces(workers, p);
  team.Run(workers, 1, tasks, [&](int worker, int64_t, int64_t task) {
    ExamplesInLanes<T> lanes = workspaces[worker];
    const int64_t each = CeilDiv(groups, tasks) * kLanes<T>;
    const int64_t end = Min(all_lanes, (task + 1) * each);
    for (int64_t first = task * each; first < end; first += kLanes<T>) {
      lanes.Run({{first, Min(first + kLanes<T>, end)}, in_example});
    }
  });
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(AttendSmallHeads)

}  // namespace jax_ext::JAX_EXT_ISA

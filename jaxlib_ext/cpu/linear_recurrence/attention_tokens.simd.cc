// Linear attention, token by token. No sum of decays is formed, so none can cancel.
//
// The state is [key column][value column]. Its value columns are independent, so a panel of them
// stays in the first-level cache for a whole sequence. Under the delta rule, the state's prediction
// for a key is subtracted from the value, and the update is beta times that error. The backward
// pass runs forward again, keeping a state for each chunk of steps, and then takes the chunks in
// reverse.
#include "jaxlib_ext/cpu/linear_recurrence/attention.h"
#include "jaxlib_ext/cpu/linear_recurrence/attention_steps.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// As many as leave registers for a step's sums.
constexpr int kStateVectors = kRegisters / 8;

template <class T>
class Panel {
 public:
  static constexpr int64_t kColumns = kStateVectors * kLanes<T>;

  Panel(Arena& arena, const LinearAttentionProblem& p) : p_(p), padded_(Padded<T>(p.width)) {
    const auto take = [&](int64_t rows, int64_t stride) {
      return Rows<T>{arena.Take<T>(rows, stride), stride};
    };
    for (Rows<T>* rows : {&steps_.query, &steps_.key, &steps_.decay, &steps_.decayed_key}) {
      *rows = take(kChunk + 1, Skewed<T>(p.width));
    }
    for (Rows<T>* rows : {&steps_.update, &steps_.output, &steps_.d_value, &error_, &beta_}) {
      *rows = take(kChunk, kColumns);
    }
    state_ = arena.Take<T>(p.width, kColumns);
    if (!p.backward) return;
    for (Rows<T>* rows : {&d_query_, &d_key_, &d_decay_}) *rows = take(p.width, kChunk);
    d_state_ = arena.Take<T>(p.width, kColumns);
    checkpoints_ = take(CeilDiv(p.steps, kChunk), p.width * kColumns);
    errors_ = take(p.beta ? CeilDiv(p.steps, kChunk) : 0, kChunk * kColumns);
  }

  void Forward(int64_t example, int64_t head, Range columns) {
    Start(example, head, columns);
    const Columns y(head_.sequence.Of(p_.y), head, columns);
    for (int64_t chunk = 0; chunk * kChunk < head_.sequence.length; ++chunk) {
      const Range times = Chunk(chunk, head_.sequence.length);
      head_.queries.Read(times, steps_.query, T(p_.scale));
      Run<true>(times, y);
      y.Write(times, steps_.output);
    }
    y.Zero(head_.sequence.Padding());
    head_.State(p_.final).Write({0, p_.width}, Rows<T>{state_, stride_});
  }

  // Adds to the gradients that heads and panels share, unless it is the first to have a term.
  void Backward(int64_t example, int64_t task, int64_t head, bool first_head, Range columns) {
    Start(example, head, columns);
    const int64_t chunks = CeilDiv(head_.sequence.length, kChunk);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::memcpy(Row(checkpoints_, chunk), state_, p_.width * stride_ * sizeof(T));
      if (p_.beta) error_.data = Row(errors_, chunk);
      if (p_.beta || chunk + 1 < chunks) Run<false>(Chunk(chunk, head_.sequence.length), {});
    }

    const Range all{0, p_.width};
    const Columns d_y(head_.sequence.Of(p_.d_y), head, columns);
    const Columns d_value(head_.sequence.Of(p_.d_value), head, columns);
    const Columns d_query(head_.sequence.Of(p_.d_query), task, all);
    const Columns d_key(head_.sequence.Of(p_.d_key), task, all);
    const Columns d_decay(head_.sequence.Of(p_.d_log_decay), head, {0, DecayWidth(p_)});
    const Columns d_beta(head_.sequence.Of(p_.d_beta), head, {0, 1});
    const Update of_head = columns.begin == 0 ? Update::kOverwrite : Update::kAdd;
    const Update of_task = first_head ? of_head : Update::kAdd;
    head_.State(p_.d_final).Read(all, Rows<T>{d_state_, stride_});
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const Range times = Chunk(chunk, head_.sequence.length);
      Stage(times);
      head_.queries.Read(times, steps_.query);
      d_y.Read(times, steps_.output, T(p_.scale));
      Prefetcher prefetcher;
      if (chunk > 0) {
        const Range next = Chunk(chunk - 1, head_.sequence.length);
        ListSteps(prefetcher, next, d_y, head_.queries, head_.keys, head_.log_decays,
                  p_.beta ? head_.betas : head_.values);
      }
      if (p_.steps > kChunk) ListSteps(prefetcher, times, d_query, d_key, d_value);
      if (p_.beta) {
        error_.data = Row(errors_, chunk);
        BackwardUpdates(times.size());
        d_beta.Write(times, beta_, of_head);
      } else {
        head_.values.Read(times, steps_.update);
        Fill(steps_.d_value.data, kChunk * kColumns, T{0});
      }
      BackwardRows(Row(checkpoints_, chunk), times.size(), prefetcher);
      WriteTransposed(d_query, times, d_query_, of_task);
      WriteTransposed(d_key, times, d_key_, of_task);
      WriteTransposed(d_decay, times, d_decay_, of_head);
      d_value.Write(times, steps_.d_value);
    }
    head_.State(p_.d_state).Write(all, Rows<T>{d_state_, stride_});
    const Range padding = head_.sequence.Padding();
    d_value.Zero(padding);
    if (of_head == Update::kOverwrite) {
      d_decay.Zero(padding);
      d_beta.Zero(padding);
    }
    if (of_task == Update::kOverwrite) {
      d_query.Zero(padding);
      d_key.Zero(padding);
    }
  }

 private:
  // The step that `choose` gives for the panel's width. Only the steps are compiled for each width.
  template <class Choose>
  JAX_EXT_INLINE auto ForWidth(const Choose& choose) const {
    auto step = choose(std::integral_constant<int, 1>{});
    WithConstant<kStateVectors>(stride_ / kLanes<T>, [&](auto width) { step = choose(width); });
    return step;
  }

  void Start(int64_t example, int64_t head, Range columns) {
    head_ = {p_, example, head, columns};
    stride_ = Padded<T>(columns.size());
    head_.State(p_.state).Read({0, p_.width}, Rows<T>{state_, stride_});
  }

  // Reads a chunk's keys and gates.
  void Stage(Range times) {
    head_.keys.Read(times, steps_.key);
    head_.log_decays.Read(times, steps_.decay);
    if (p_.beta) head_.betas.Read(times, beta_);
    const auto decay_of = [](Vector<T> log) {
      return log == -kInfinity<T> ? Splat(T(-0.0)) : SaturatingExp2<T>(log * T(kLog2E)).Value();
    };
    may_forget_ = 0;
    for (int64_t i = 0; i < times.size(); ++i) {
      T *decay = Row(steps_.decay, i), *decayed_key = Row(steps_.decayed_key, i);
      const T* key = Row(steps_.key, i);
      const bool reset = head_.sequence.IsReset(times.begin + i),
                 shared = reset || DecayWidth(p_) <= 1;
      const Vector<T> common = decay_of(Splat(reset              ? -kInfinity<T>
                                              : head_.log_decays ? *decay
                                                                 : 0));
      Vector<T> zeros = {};
      for (int64_t at = 0, end = padded_; at < end; at += kLanes<T>) {
        const Vector<T> own = shared ? common : decay_of(Load(decay + at));
        Store(decay + at, own);
        Store(decayed_key + at, own * Load(key + at));
        zeros = own == 0 ? Splat<T>(1) : zeros;
      }
      may_forget_ |= (shared ? common[0] == 0 : SumLanes<T>(zeros) > 0) << i;
    }
  }

  template <bool kOutputs>
  void Run(Range times, const Columns& y) {
    Stage(times);
    head_.values.Read(times, p_.beta ? error_ : steps_.update);
    Prefetcher prefetcher;
    const Range next{times.end, Min(times.end + kChunk, head_.sequence.length)};
    if (kOutputs) ListSteps(prefetcher, next, y, head_.queries);
    ListSteps(prefetcher, next, head_.keys, head_.values, head_.betas, head_.log_decays);
    WithConstant<kStateVectors>(stride_ / kLanes<T>, [&](auto width) {
      alignas(64) T prediction[kColumns];
      for (int64_t i = 0; i < times.size(); ++i) {
        const bool may_forget = may_forget_ >> i & 1;
        for (int64_t row = 0; may_forget && row < p_.width; ++row) {
          if (Forgets(Row(steps_.decay, i)[row])) Fill(state_ + row * stride_, stride_, T{0});
        }
        if (p_.beta && (i == 0 || may_forget)) {
          Multiply<T>(1, {Row(steps_.decayed_key, i), 0},
                      PaddedRows(state_, stride_, p_.width, width()), {{prediction, 0}});
        }
        for (int64_t at = 0; p_.beta && at < stride_; at += kLanes<T>) {
          const Vector<T> error = Load(Row(error_, i) + at) - Load(prediction + at);
          Store(Row(error_, i) + at, error);
          Store(Row(steps_.update, i) + at, error * *Row(beta_, i));
        }
        const auto step_forward = p_.beta && i + 1 < times.size()
                                      ? StepForward<width(), kOutputs, true, T>
                                      : StepForward<width(), kOutputs, false, T>;
        step_forward(p_.width, state_, steps_, i, prediction, prefetcher);
      }
    });
  }

  // Finds the updates and the values' gradients, and leaves those of the betas in their place.
  void BackwardUpdates(int64_t count) const {
    alignas(64) T d_update[kColumns];
    for (int64_t i = count - 1; i >= 0; --i) {
      const bool last = i + 1 == count;
      const auto backward = ForWidth([&](auto width) {
        return last                         ? BackwardUpdate<width(), false, false, T>
               : may_forget_ >> (i + 1) & 1 ? BackwardUpdate<width(), true, true, T>
                                            : BackwardUpdate<width(), true, false, T>;
      });
      backward(p_.width, last ? d_state_ : state_, state_, steps_, i, d_update);
      const T beta = *Row(beta_, i);
      Vector<T> d_beta = {};
      for (int64_t at = 0; at < stride_; at += kLanes<T>) {
        const Vector<T> d = Load(d_update + at), error = Load(Row(error_, i) + at);
        d_beta = MultiplyAdd(d, error, d_beta);
        Store(Row(steps_.update, i) + at, error * beta);
        Store(Row(steps_.d_value, i) + at, d * beta);
      }
      Store(Row(beta_, i), Splat(SumLanes<T>(d_beta)));
    }
  }

  void BackwardRows(const T* state, int64_t count, Prefetcher& prefetcher) const {
    const auto backward = ForWidth([&](auto width) {
      if (p_.beta)
        return may_forget_ ? BackwardRow<width(), true, true, T>
                           : BackwardRow<width(), true, false, T>;
      return may_forget_ ? BackwardRow<width(), false, true, T>
                         : BackwardRow<width(), false, false, T>;
    });
    Terms<T> terms = {};
    Vector<T> shared[kChunk] = {};  // The terms of a decay that all rows share.
    // Up to 48 lines for each step, spread over the rows.
    const int64_t bytes_for_a_row = CeilDiv(48 * kChunk, Max(p_.width, 1)) * kCacheLine;
    for (int64_t row = 0; row < p_.width; ++row) {
      prefetcher.Fetch(bytes_for_a_row);
      backward(row, state + row * stride_, d_state_ + row * stride_, steps_, count, terms);
      for (int64_t at = 0; at < count; at += kLanes<T>) {
        Store(Row(d_query_, row) + at, RowSums(terms.query + at * kLanes<T>));
        Store(Row(d_key_, row) + at, RowSums(terms.key + at * kLanes<T>));
        if (DecayWidth(p_) > 1)
          Store(Row(d_decay_, row) + at, RowSums(terms.decay + at * kLanes<T>));
      }
      if (DecayWidth(p_) == 1)
        Unrolled<kChunk>([&](int i) { shared[i] += Load(terms.decay + i * kLanes<T>); });
    }
    for (int64_t at = 0; DecayWidth(p_) == 1 && at < count; at += kLanes<T>) {
      Store(d_decay_.data + at, SumEach<T>(shared + at));
    }
  }

  const LinearAttentionProblem& p_;
  const int64_t padded_;
  Steps<T> steps_;
  Rows<T> error_, beta_;  // The error is the value less the state's prediction for the key.
  T *state_, *d_state_;
  Rows<T> checkpoints_, errors_;       // A row for each chunk.
  Rows<T> d_query_, d_key_, d_decay_;  // [row of the state][step]
  uint32_t may_forget_;                // A bit for each step.

  Head head_;
  int64_t stride_;
};

}  // namespace

template <class T>
void AttendByToken(const LinearAttentionProblem& p, const Team& team, const bool* wanted) {
  const int64_t panels = CeilDiv(p.value_width, Panel<T>::kColumns);
  const auto columns = [&](int64_t panel) {
    return Share(p.value_width, panels, panel, kLanes<T>);
  };
  const int64_t each = p.backward ? p.tasks_per_example : p.heads * panels;
  // Reading and writing the state costs about as much as these many steps.
  constexpr double kStateSteps = 8;
  const double work = (p.backward ? 16.0 : 4.0) * p.batch.size * p.heads * (p.steps + kStateSteps) *
                      (p.width + 16) * Padded<T>(p.value_width);
  const int workers = team.WorkersFor(work, p.batch.size * each);
  const Workspaces<Panel<T>, LinearAttentionProblem> workspaces(workers, p);
  team.Run(workers, 1, p.batch.size * each, [&](int worker, int64_t, int64_t index) {
    const int64_t example = index / each, task = index % each;
    if (wanted && !wanted[p.backward ? index : index / panels]) return;
    Panel<T> panel = workspaces[worker];
    if (!p.backward) return panel.Forward(example, task / panels, columns(task % panels));
    const Range heads = Share(p.heads, each, task);
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for (int64_t i = 0; i < panels; ++i) {
        panel.Backward(example, task, head, head == heads.begin, columns(i));
      }
    }
  });
}

template decltype(AttendByToken<float>) AttendByToken<float>;
template decltype(AttendByToken<double>) AttendByToken<double>;

}  // namespace jax_ext::JAX_EXT_ISA

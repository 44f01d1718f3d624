// The selective scan of Mamba, with a channel in each lane.
//
// A strip of channels keeps its state, as [index][channel], in the first-level cache for a whole
// sequence. The backward pass runs forward again, keeping a state for each chunk of steps. It then
// takes the chunks in reverse, and recomputes the states within each.
#include "jaxlib_ext/cpu/linear_recurrence/sequence.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// The states of a backward pass. Each has up to `size` elements.
template <class T>
class History {
 public:
  History(Arena& arena, const Recurrence& p, int64_t size)
      : checkpoints_(arena.Take<T>(p.backward ? CeilDiv(p.steps, kChunk) : 0, size)),
        states_(arena.Take<T>(p.backward ? Min(p.steps, kChunk) + 1 : 1, size)) {}

  T* first() const { return states_; }

  // Starts from the state in `first()`. forward(steps, stride) takes the state at first() + i
  // stride to the next such place, and backward(steps) follows it for each chunk, last to first.
  template <class Forward, class Backward>
  void RunBackward(int64_t length, int64_t size, const Forward& forward,
                   const Backward& backward) const {
    const int64_t chunks = CeilDiv(length, kChunk);
    for (int64_t chunk = 0; chunk + 1 < chunks; ++chunk) {
      std::memcpy(checkpoints_ + chunk * size, states_, size * sizeof(T));
      forward(Chunk(chunk, length), 0);
    }
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      if (chunk + 1 < chunks) std::memcpy(states_, checkpoints_ + chunk * size, size * sizeof(T));
      forward(Chunk(chunk, length), size);
      backward(Chunk(chunk, length));
    }
  }

 private:
  T *checkpoints_, *states_;
};

template <class T>
class Strip {
 public:
  static constexpr int64_t kChannels = kSelectiveStrip;

  Strip(Arena& arena, const SelectiveScanProblem& p)
      : p_(p), padded_(Padded<T>(p.width)), size_(p.width * kChannels), history_(arena, p, size_) {
    for (Rows<T>* rows : {&x_, &delta_, &y_}) *rows = {arena.Take<T>(kChunk, kChannels), kChannels};
    for (Rows<T>* rows : {&b_, &c_}) *rows = {arena.Take<T>(kChunk, padded_), padded_};
    rates_ = arena.Take<T>(size_);
    for (T** each : {&d_state_, &d_a_}) *each = arena.Take<T>(p.backward ? size_ : 0);
    for (T** each : {&b_terms_, &c_terms_})
      *each = arena.Take<T>(p.backward ? padded_ : 0, kLanes<T>);
  }

  void Forward(int64_t example, Range channels) {
    Start(example, channels);
    const Columns y(sequence_.Of(p_.y), 0, channels);
    for (int64_t chunk = 0; chunk * kChunk < sequence_.length; ++chunk) {
      const Range steps = Chunk(chunk, sequence_.length);
      cs_.Read(steps, c_);
      Run<true>(steps, 0);
      y.Write(steps, y_);
    }
    y.Zero(sequence_.Padding());
    Write(history_.first(), p_.final);
  }

  void Backward(int64_t example, int64_t task, Update of_task, Range channels) {
    Start(example, channels);
    const Columns d_y(sequence_.Of(p_.d_y), 0, channels), d_x(sequence_.Of(p_.d_x), 0, channels);
    const Columns d_delta(sequence_.Of(p_.d_delta), 0, channels);
    const Columns d_b(sequence_.Of(p_.d_b), task, {0, p_.width});
    const Columns d_c(sequence_.Of(p_.d_c), task, {0, p_.width});
    Read(p_.d_final, d_state_);
    Fill(d_a_, size_, T{0});
    history_.RunBackward(
        sequence_.length, size_, [&](Range steps, int64_t stride) { Run<false>(steps, stride); },
        [&](Range steps) {
          cs_.Read(steps, c_);
          d_y.Read(steps, y_);
          for (int64_t i = steps.size() - 1; i >= 0; --i) {
            d_y.PrefetchNow(steps.begin + i - kChunk);
            d_x.PrefetchNow(steps.begin + i);
            d_delta.PrefetchNow(steps.begin + i);
            StepBackward(i);
            if (sequence_.IsReset(steps.begin + i)) Fill(d_state_, size_, T{0});
          }
          d_x.Write(steps, x_);
          d_delta.Write(steps, delta_);
          d_b.Write(steps, b_, of_task);
          d_c.Write(steps, c_, of_task);
        });
    Write(d_state_, p_.d_state);
    Write(d_a_, p_.d_a);
    d_x.Zero(sequence_.Padding());
    d_delta.Zero(sequence_.Padding());
    if (of_task == Update::kOverwrite) {
      d_b.Zero(sequence_.Padding());
      d_c.Zero(sequence_.Padding());
    }
  }

 private:
  // These move the strip's part of a (channels, width) tensor.
  void Read(const Tensor& tensor, T* to, T scale = 1) const {
    const Columns all(sequence_.Of(tensor), 0, {0, p_.width});
    if (!all) return Fill(to, size_, T{0});
    Pack<T>::Transposed(all.At(channels_), {to, kChannels}, scale);
  }
  void Write(const T* from, const Tensor& tensor) const {
    const Columns all(sequence_.Of(tensor), 0, {0, p_.width});
    if (all) Pack<T>::TransposedBack({from, kChannels}, all.At(channels_), Update::kOverwrite);
  }

  void Start(int64_t example, Range channels) {
    sequence_ = {p_, example};
    channels_ = channels;
    xs_ = {sequence_.Of(p_.x), 0, channels};
    deltas_ = {sequence_.Of(p_.delta), 0, channels};
    bs_ = {sequence_.Of(p_.b), 0, {0, p_.width}};
    cs_ = {sequence_.Of(p_.c), 0, {0, p_.width}};
    Read(p_.a, rates_, T(kLog2E));
    Read(p_.state, history_.first());
  }

  template <bool kOutputs>
  [[gnu::noinline]] void Run(Range steps, int64_t state_stride) const {
    xs_.Read(steps, x_);
    deltas_.Read(steps, delta_);
    bs_.Read(steps, b_);
    T* state = history_.first();
    const int64_t size = size_, channels = channels_.size();
    for (int64_t i = 0; i < steps.size(); ++i, state += state_stride) {
      const int64_t ahead = steps.begin + i + (state_stride ? -kChunk : kChunk);
      xs_.PrefetchNow(ahead);
      deltas_.PrefetchNow(ahead);
      if (sequence_.IsReset(steps.begin + i)) Fill(state, size, T{0});
      for (int64_t lane = 0; lane < channels; lane += kLanes<T>) {
        const Vector<T> delta = Load(Row(delta_, i) + lane),
                        input = delta * Load(Row(x_, i) + lane);
        const T *b = Row(b_, i), *c = Row(c_, i), *rates = rates_;
        Vector<T> y = {};
        for (int64_t at = lane; at < size; at += kChannels) {
          const Vector<T> decay = SaturatingExp2<T>(delta * Load(rates + at)).Value();
          const Vector<T> next = MultiplyAdd(decay, Load(state + at), input * *b++);
          Store(state + state_stride + at, next);
          if constexpr (kOutputs) y = MultiplyAdd(Splat(*c++), next, y);
        }
        if constexpr (kOutputs) Store(Row(y_, i) + lane, y);
      }
    }
  }

  // Replaces the step's staged inputs with their gradients. `y_` holds the output's.
  [[gnu::noinline]] void StepBackward(int64_t i) const {
    const T *state = history_.first() + i * size_, *rates = rates_;
    T *b = Row(b_, i), *c = Row(c_, i), *d_state = d_state_, *d_a = d_a_;
    T *b_terms = b_terms_, *c_terms = c_terms_;
    Fill(b_terms, padded_ * kLanes<T>, T{0});
    Fill(c_terms, padded_ * kLanes<T>, T{0});
    const auto add = [](T* to, Vector<T> a, Vector<T> b) {
      Store(to, MultiplyAdd(a, b, Load(to)));
    };
    const int64_t width = p_.width;
    for (int64_t lane = 0; lane < channels_.size(); lane += kLanes<T>) {
      const Vector<T> delta = Load(Row(delta_, i) + lane), x = Load(Row(x_, i) + lane);
      const Vector<T> input = delta * x, d_y = Load(Row(y_, i) + lane);
      Vector<T> d_input = {}, d_delta = {};
      for (int64_t n = 0, at = lane; n < width; ++n, at += kChannels) {
        const Vector<T> rate = Load(rates + at), decay = SaturatingExp2<T>(delta * rate).Value();
        const Vector<T> kept = decay * Load(state + at), own_b = Splat(b[n]);
        const Vector<T> d = MultiplyAdd(Splat(c[n]), d_y, Load(d_state + at)), d_log = d * kept;
        add(c_terms + n * kLanes<T>, d_y, MultiplyAdd(input, own_b, kept));
        add(b_terms + n * kLanes<T>, d, input);
        add(d_a + at, d_log, delta);
        Store(d_state + at, d * decay);
        d_input = MultiplyAdd(d, own_b, d_input);
        d_delta = MultiplyAdd(d_log, rate, d_delta);
      }
      Store(Row(x_, i) + lane, d_input * delta);
      Store(Row(delta_, i) + lane, MultiplyAdd(d_input, x, d_delta * T(1 / kLog2E)));
    }
    for (int64_t at = 0; at < padded_; at += kLanes<T>) {
      Store(b + at, RowSums(b_terms + at * kLanes<T>));
      Store(c + at, RowSums(c_terms + at * kLanes<T>));
    }
  }

  const SelectiveScanProblem& p_;
  const int64_t padded_, size_;
  const History<T> history_;
  Rows<T> x_, delta_, y_, b_, c_;
  T* rates_;  // `a`, for powers of two.
  T *d_state_, *d_a_;
  T *b_terms_, *c_terms_;  // A vector for each index, whose lanes sum to its gradient.

  Sequence sequence_;
  Range channels_;
  Columns xs_, deltas_, bs_, cs_;
};

template <class T>
void SelectiveScan(const SelectiveScanProblem& p, const Team& team) {
  // Tasks may end in half a strip, so that their shares are more even.
  constexpr int64_t kChannels = Strip<T>::kChannels, kGrain = kChannels / 2;
  const int64_t examples = p.batch.size, grains = CeilDiv(p.channels, kGrain);
  const double work = (p.backward ? 60.0 : 16.0) * examples * (p.steps + 2.0) * (p.width + 2) *
                      Padded<T>(p.channels);
  const int workers = team.WorkersFor(work, examples * (p.backward ? p.tasks_per_example : grains));
  const int64_t whole_rounds = RoundUp(examples * CeilDiv(p.channels, kChannels), workers);
  const int64_t each =
      p.backward ? p.tasks_per_example : Min(grains, whole_rounds / Max(examples, 1));
  const Workspaces<Strip<T>, SelectiveScanProblem> workspaces(workers, p);
  team.Run(workers, 1, examples * each, [&](int worker, int64_t, int64_t index) {
    const int64_t example = index / each, task = index % each;
    Strip<T> strip = workspaces[worker];
    const Range own = Share(p.channels, each, task, kGrain);
    for (int64_t first = own.begin; first < own.end; first += kChannels) {
      const Range channels{first, Min(own.end, first + kChannels)};
      if (p.backward) {
        strip.Backward(example, task, first == own.begin ? Update::kOverwrite : Update::kAdd,
                       channels);
      } else {
        strip.Forward(example, channels);
      }
    }
  });
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(SelectiveScan)

}  // namespace jax_ext::JAX_EXT_ISA

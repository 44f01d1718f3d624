// Linear attention in chunks: the loops over them, and their division between threads.
//
// A state's columns are independent, so the forward pass can cut a head into parts. The backward
// pass first runs forward again, and keeps each chunk's state and errors. If there are too few
// heads for the threads, it also runs the state's gradient back alone, and all the segments of a
// sequence can then find their gradients at once. None of this changes a bit.
#include "jaxlib_ext/cpu/linear_recurrence/chunk_gradients.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kSegmentChunks = 8;
// Each part of a head forms the weights again, so a narrower one would gain little.
constexpr int64_t kPartColumns = 32;

// Several tasks may report on one piece.
void Report(bool* failed) { __atomic_store_n(failed, true, __ATOMIC_RELAXED); }

int64_t ChunksIn(int64_t steps) { return CeilDiv(steps, kChunkSteps); }

// In multiply-adds, for the forward pass.
template <class T>
double Work(const LinearAttentionProblem& p) {
  const double for_a_step =
      (p.beta ? 3.0 : 2.0) * (p.width + kChunkSteps) * Padded<T>(p.value_width);
  return for_a_step * (p.steps + 8) * p.batch.size * p.heads;
}

// The fewest parts for each of so many heads that keep the workers evenly busy.
int64_t PartsFor(const LinearAttentionProblem& p, int64_t heads, int workers) {
  const int64_t most = CeilDiv(p.value_width, kPartColumns);
  const auto time = [&](int64_t parts) {
    const int64_t columns = Share(p.value_width, parts, 0, kPartColumns).size();
    return CeilDiv(heads * parts, workers) * (columns + kChunkSteps);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= Min(most, workers); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

template <class T>
class Forward {
 public:
  Forward(Arena& arena, const LinearAttentionProblem& p)
      : p_(p),
        chunk_(arena, p),
        state_(TakeRows<T>(arena, p.width, Skewed<T>(p.value_width))),
        errors_(TakeRows<T>(arena, kChunkSteps, state_.stride)) {}

  // Returns whether the outputs are finite. Anything else that is not shows in them.
  bool Run(const Head& head) {
    const int64_t length = head.sequence.length;
    const Columns y = head.Like(p_.y);
    head.State(p_.state).Read({0, p_.width}, state_);
    for (int64_t index = 0; index < ChunksIn(length); ++index) {
      const Range steps = StepsOfChunk(index, length);
      chunk_.prefetcher().Clear();
      ListSteps(chunk_.prefetcher(), StepsOfChunk(index + 1, length), head.values, head.keys,
                head.queries, head.betas, head.log_decays);
      ListSteps(chunk_.prefetcher(), steps, y);
      chunk_.Stage(head, steps, /*with_queries=*/true);
      chunk_.Advance(head, steps, state_, state_, errors_);
      if (!AreFinite(chunk_.outputs(), steps.size(), head.columns.size())) return false;
      y.Write(steps, chunk_.outputs());
    }
    y.Zero(head.sequence.Padding());
    head.State(p_.final).Write({0, p_.width}, state_);
    return true;
  }

 private:
  const LinearAttentionProblem& p_;
  ChunkProducts<T> chunk_;
  const Rows<T> state_, errors_;
};

// What the backward pass keeps of one head's sequence.
template <class T>
class History {
 public:
  History(Arena& arena, const LinearAttentionProblem& p)
      : rows_(p.width),
        stride_(Skewed<T>(p.value_width)),
        states_(arena.Take<T>((ChunksIn(p.steps) + 1) * rows_, stride_)),
        d_states_(arena.Take<T>((CeilDiv(ChunksIn(p.steps), kSegmentChunks) + 1) * rows_, stride_)),
        errors_(arena.Take<T>(p.beta ? ChunksIn(p.steps) * kChunkSteps : 0, stride_)) {}

  // Each starts at a head's first column. The gradient is that of the state before a segment.
  Rows<T> State(const Head& head, int64_t chunk) const { return At(states_, chunk * rows_, head); }
  Rows<T> Gradient(const Head& head, int64_t segment) const {
    return At(d_states_, segment * rows_, head);
  }
  Rows<T> Errors(const Head& head, int64_t chunk) const {
    return At(errors_, chunk * kChunkSteps, head);
  }

 private:
  Rows<T> At(T* data, int64_t row, const Head& head) const {
    return {data + row * stride_ + head.columns.begin, stride_};
  }

  const int64_t rows_, stride_;
  T *const states_, *const d_states_, *const errors_;
};

template <class T>
class Backward {
 public:
  Backward(Arena& arena, const LinearAttentionProblem& p)
      : p_(p), chunk_(arena, p), d_state_(TakeRows<T>(arena, p.width, Skewed<T>(p.value_width))) {}

  void KeepStates(const Head& head, const History<T>& history) {
    const int64_t length = head.sequence.length;
    head.State(p_.state).Read({0, p_.width}, history.State(head, 0));
    for (int64_t index = 0; index < ChunksIn(length); ++index) {
      const Range steps = StepsOfChunk(index, length);
      chunk_.prefetcher().Clear();
      ListSteps(chunk_.prefetcher(), StepsOfChunk(index + 1, length), head.values, head.keys,
                head.betas, head.log_decays);
      chunk_.Stage(head, steps, /*with_queries=*/false);
      chunk_.Advance(head, steps, history.State(head, index), history.State(head, index + 1),
                     history.Errors(head, index));
    }
  }

  // For each segment but the first.
  void KeepGradients(const Head& head, const History<T>& history) {
    const int64_t length = head.sequence.length;
    head.State(p_.d_final).Read({0, p_.width}, d_state_);
    Rows<T> d_next = d_state_;
    for (int64_t index = ChunksIn(length) - 1; index >= kSegmentChunks; --index) {
      const Range steps = StepsOfChunk(index, length);
      chunk_.prefetcher().Clear();
      ListSteps(chunk_.prefetcher(), StepsOfChunk(index - 1, length), head.Like(p_.d_y), head.keys,
                head.queries, head.betas, head.log_decays);
      chunk_.Stage(head, steps, /*with_queries=*/true);
      chunk_.FindValueGradients(head.Like(p_.d_y), steps, d_next);
      const Rows<T> d_state =
          index % kSegmentChunks ? d_state_ : history.Gradient(head, index / kSegmentChunks);
      chunk_.Retreat(d_next, d_state);
      d_next = d_state;
    }
  }

  // Writes the gradients of some chunks, and adds to those of the task unless `is_first`. Returns
  // whether they are finite.
  bool Run(const Head& head, const History<T>& history, Range chunks, int64_t task, bool is_first) {
    const Sequence& sequence = head.sequence;
    const Columns d_y = head.Like(p_.d_y), d_value = head.Like(p_.d_value);
    const Columns d_query(sequence.Of(p_.d_query), task, {0, p_.width});
    const Columns d_key(sequence.Of(p_.d_key), task, {0, p_.width});
    const Columns d_decay(sequence.Of(p_.d_log_decay), head.index, {0, 1});
    const Columns d_beta(sequence.Of(p_.d_beta), head.index, {0, 1});
    const Update of_task = is_first ? Update::kOverwrite : Update::kAdd;

    Rows<T> d_next = d_state_;
    const int64_t count = ChunksIn(sequence.length);
    if (chunks.end < count) {
      d_next = history.Gradient(head, chunks.end / kSegmentChunks);
    } else {
      head.State(p_.d_final).Read({0, p_.width}, d_state_);
    }
    for (int64_t index = Min(chunks.end, count) - 1; index >= chunks.begin; --index) {
      const Range steps = StepsOfChunk(index, sequence.length);
      const Rows<T> state = history.State(head, index), errors = history.Errors(head, index);
      Prefetcher& prefetcher = chunk_.prefetcher();
      prefetcher.Clear();
      if (index > 0) {
        ListSteps(prefetcher, StepsOfChunk(index - 1, sequence.length), d_y, head.keys,
                  head.queries, p_.beta ? head.betas : head.values, head.log_decays);
      }
      ListSteps(prefetcher, steps, d_query, d_key, d_value);
      prefetcher.Add(state.data, p_.width * state.stride * sizeof(T));
      if (p_.beta) prefetcher.Add(errors.data, kChunkSteps * errors.stride * sizeof(T));

      chunk_.Stage(head, steps, /*with_queries=*/true);
      chunk_.FindValueGradients(d_y, steps, d_next);
      if (!chunk_.FindOtherGradients(head, steps, state, d_next, errors)) return false;
      d_value.Write(steps, chunk_.d_values());
      WriteTransposed(d_query, steps, chunk_.d_queries(), of_task, T(p_.scale));
      WriteTransposed(d_key, steps, chunk_.d_keys(), of_task);
      WriteTransposed(d_decay, steps, chunk_.d_log_decays(), Update::kOverwrite);
      WriteTransposed(d_beta, steps, chunk_.d_betas(), Update::kOverwrite);
      chunk_.Retreat(d_next, d_state_);
      d_next = d_state_;
    }
    if (chunks.begin > 0) return true;
    head.State(p_.d_state).Write({0, p_.width}, d_state_);
    for (const Columns& each : {d_value, d_decay, d_beta}) each.Zero(sequence.Padding());
    if (is_first) d_query.Zero(sequence.Padding());
    if (is_first) d_key.Zero(sequence.Padding());
    return true;
  }

 private:
  const LinearAttentionProblem& p_;
  ChunkGradients<T> chunk_;
  const Rows<T> d_state_;
};

// The head with a number among all the examples', or one of its parts.
Head PartOfHead(const LinearAttentionProblem& p, int64_t number, int64_t parts, int64_t part) {
  return {p, number / p.heads, number % p.heads, Share(p.value_width, parts, part, kPartColumns)};
}

template <class T>
void RunForward(const LinearAttentionProblem& p, const Team& team, bool* failed) {
  const int64_t heads = p.batch.size * p.heads;
  const int workers = team.WorkersFor(Work<T>(p), heads * CeilDiv(p.value_width, kPartColumns));
  const int64_t parts = PartsFor(p, heads, workers);
  const Workspaces<Forward<T>, LinearAttentionProblem> workspaces(workers, p);
  team.Run(workers, 1, heads * parts, [&](int worker, int64_t, int64_t task) {
    const Head head = PartOfHead(p, task / parts, parts, task % parts);
    if (!workspaces[worker].Run(head)) Report(failed + task / parts);
  });
}

template <class T>
void RunBackward(const LinearAttentionProblem& p, const Team& team, bool* failed) {
  const int64_t heads = p.batch.size * p.heads, pieces = p.batch.size * p.tasks_per_example;
  const int64_t chunks = ChunksIn(p.steps), segments = CeilDiv(chunks, kSegmentChunks);
  const int workers = team.WorkersFor(4 * Work<T>(p), pieces * segments);
  const Workspaces<Backward<T>, LinearAttentionProblem> workspaces(workers, p);
  // Running the gradient back twice adds about a quarter to the work.
  const bool in_segments = 4 * RoundUp(pieces, workers) > 6 * pieces;
  const Workspaces<History<T>, LinearAttentionProblem> histories(in_segments ? heads : workers, p);

  if (in_segments) {
    const int64_t parts = PartsFor(p, 2 * heads, workers);
    team.Run(workers, 1, 2 * heads * parts, [&](int worker, int64_t, int64_t task) {
      const int64_t number = task / parts % heads;
      const Head head = PartOfHead(p, number, parts, task % parts);
      if (task < heads * parts) return workspaces[worker].KeepGradients(head, histories[number]);
      workspaces[worker].KeepStates(head, histories[number]);
    });
  }
  const int64_t cuts = in_segments ? segments : 1, group = heads / pieces;
  team.Run(workers, 1, pieces * cuts, [&](int worker, int64_t, int64_t task) {
    const int64_t piece = task / cuts, first = task % cuts * kSegmentChunks;
    const Range own{first, in_segments ? first + kSegmentChunks : chunks};
    Backward<T> backward = workspaces[worker];
    for (int64_t number = piece * group; number < (piece + 1) * group; ++number) {
      const Head head = PartOfHead(p, number, 1, 0);
      const History<T> history = histories[in_segments ? number : worker];
      if (!in_segments) backward.KeepStates(head, history);
      if (!backward.Run(head, history, own, piece % p.tasks_per_example, number % group == 0)) {
        return Report(failed + piece);
      }
    }
  });
}

}  // namespace

template <class T>
void AttendInChunks(const LinearAttentionProblem& p, const Team& team, bool* failed) {
  (p.backward ? RunBackward<T> : RunForward<T>)(p, team, failed);
}

template decltype(AttendInChunks<float>) AttendInChunks<float>;
template decltype(AttendInChunks<double>) AttendInChunks<double>;

}  // namespace jax_ext::JAX_EXT_ISA

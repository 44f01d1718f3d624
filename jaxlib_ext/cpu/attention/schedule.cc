#include "jaxlib_ext/cpu/attention/schedule.h"

#include <cstring>

#include "jaxlib_ext/cpu/attention/key_bounds.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"

namespace jax_ext {
namespace {

// A chunk's keys, values and their gradients stay in or near the second-level cache. The size sets
// the order of the sums, so it is the same on every machine.
constexpr int64_t kChunkBytes = 512 << 10;
constexpr int64_t kMaxChunk = 512;
constexpr int64_t kEnoughTasks = 16;
constexpr double kLargeWork = 4e8;  // In multiply-adds: enough to keep that many threads busy.
constexpr int64_t kMaxCopyBytes = 16 << 20;
constexpr size_t kMostMeetings = 1 << 16;  // That are listed at a time, to keep the memory linear.

// A task: a chunk of queries against a chunk of keys, in the heads that take turns as `head`.
struct Meeting {
  int64_t head, query, key;
};

constexpr Tensor AttentionGradients::* kGradients[] = {
    &AttentionGradients::query,      &AttentionGradients::key,
    &AttentionGradients::value,      &AttentionGradients::bias,
    &AttentionGradients::row_slopes, &AttentionGradients::relative_bias};

int64_t EvenChunk(int64_t length, int64_t limit) {
  length = Max(length, 1);
  return RoundUp(CeilDiv(length, CeilDiv(length, limit)), kChunkMultiple);
}

template <class T>
void AddTo(char* total, const char* part, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    reinterpret_cast<T*>(total)[i] += reinterpret_cast<const T*>(part)[i];
  }
}

}  // namespace

// The axes are those of the batch and then the key heads.
int64_t BackwardSchedule::AxisSize(int axis) const {
  return axis < p_.batch.rank ? p_.batch.dims[axis] : p_.key_heads;
}

bool BackwardSchedule::Broadcasts(const Tensor& gradient, int axis) const {
  if (!gradient || AxisSize(axis) == 1) return false;
  // Only the bias has heads that broadcast. A copy of its tensor points to the same name.
  const bool has_axis = axis < p_.batch.rank || gradient.name == p_.d.bias.name;
  return has_axis && gradient.dims[axis] == 1;
}

bool BackwardSchedule::IsShared(int axis) const {
  for (auto member : kGradients) {
    if (Broadcasts(p_.d.*member, axis)) return true;
  }
  return false;
}

bool BackwardSchedule::IsShared(const Tensor& gradient) const {
  for (int axis = 0; axis <= p_.batch.rank; ++axis) {
    if (Broadcasts(gradient, axis)) return true;
  }
  return false;
}

void BackwardSchedule::Locate(int64_t separate_index, int64_t sharing_index,
                              ChunkPair& pair) const {
  int64_t head = 0, stride = 1;
  for (int axis = p_.batch.rank; axis >= 0; --axis) {
    int64_t& index = IsShared(axis) ? sharing_index : separate_index;
    head += index % AxisSize(axis) * stride;
    index /= AxisSize(axis);
    stride *= AxisSize(axis);
  }
  pair.example = head / p_.key_heads;
  pair.key_head = head % p_.key_heads;
}

BackwardSchedule::BackwardSchedule(const AttentionProblem& p, const Team& team)
    : p_(p), team_(team) {
  for (int axis = 0; axis <= p.batch.rank; ++axis) {
    (IsShared(axis) ? sharing_heads_ : separate_heads_) *= AxisSize(axis);
  }
  const int64_t key_bytes = 2 * (p.width + p.value_width) * SizeOf(p.compute);
  int64_t limit = Clamp(kChunkBytes / Max(key_bytes, 1), kChunkMultiple, kMaxChunk);
  // Smaller chunks are packed more often, but give few heads more tasks.
  const auto tasks = [&] { return separate_heads_ * CeilDiv(Min(p.queries, p.keys), limit); };
  if (tasks() < kEnoughTasks) limit = Min(limit, kMaxChunk / 2);
  if (tasks() < 2) limit = Min(limit, kMaxChunk / 4);
  // Under a causal mask, only half of a round's tasks have work.
  while (ForwardWork(p) > kLargeWork && tasks() < 2 * kEnoughTasks && limit >= kMaxChunk / 2) {
    limit /= 2;
  }
  key_chunk_ = EvenChunk(p.keys, limit);
  // All of a head's pairs add to one number when the bias has one: leave one pair in each round.
  const bool one_bias =
      p.d.bias && p.d.bias.dims[p.d.bias.rank - 1] == 1 && p.d.bias.dims[p.d.bias.rank - 2] == 1;
  query_chunk_ = one_bias ? Max(p.queries, 1) : EvenChunk(p.queries, limit);
  query_chunks_ = CeilDiv(p.queries, query_chunk_);
  key_chunks_ = CeilDiv(p.keys, key_chunk_);

  for (auto member : kGradients) {
    if (IsShared(p.d.*member)) copy_bytes_ += (p.d.*member).Bytes();
  }
  tasks_ = separate_heads_ * Min(query_chunks_, key_chunks_);
  if (p.group == 0 || sharing_heads_ == 0) tasks_ = 0;
  if (tasks_ > 0 && copy_bytes_ > 0) {
    copies_ =
        Min(Min(sharing_heads_, CeilDiv(kEnoughTasks, tasks_)), 1 + kMaxCopyBytes / copy_bytes_);
  }
  tasks_ *= copies_;
  owns_queries_ = tasks_ > 0 && key_chunks_ == 1 && !IsShared(p.d.query);
  owns_keys_ = tasks_ > 0 && query_chunks_ == 1 && !IsShared(p.d.key) && !IsShared(p.d.value);
  workers_ = team.WorkersFor(2.5 * ForwardWork(p), tasks_);
}

// For each example and chunk of queries, the chunks of keys that it may see. There are none if a
// pair owns gradients, since it must then run to write them.
std::vector<Range> BackwardSchedule::VisibleKeyChunks() const {
  std::vector<Range> visible_chunks;
  if (tasks_ == 0 || owns_queries_ || owns_keys_) return visible_chunks;
  visible_chunks.reserve(p_.batch.size * query_chunks_);
  for (int64_t example = 0; example < p_.batch.size; ++example) {
    const KeyBounds bounds(p_, example);
    for (int64_t first = 0; first < p_.queries; first += query_chunk_) {
      Range keys{0, 0};
      for (int64_t query = first; query < Min(p_.queries, first + query_chunk_); ++query) {
        keys = keys.Spanning(bounds.KeysOf(query));
      }
      visible_chunks.push_back(keys.empty()
                                   ? Range{0, 0}
                                   : Range{keys.begin / key_chunk_, CeilDiv(keys.end, key_chunk_)});
    }
  }
  return visible_chunks;
}

std::vector<int64_t> BackwardSchedule::RoundsWithWork(
    const std::vector<Range>& visible_chunks) const {
  const int64_t rounds = tasks_ > 0 ? Max(query_chunks_, key_chunks_) : 0;
  std::vector<bool> has_work(rounds, visible_chunks.empty());
  for (size_t index = 0; index < visible_chunks.size(); ++index) {
    for (int64_t key = visible_chunks[index].begin; key < visible_chunks[index].end; ++key) {
      const int64_t ahead = key - static_cast<int64_t>(index) % query_chunks_;
      has_work[(rounds + (query_chunks_ <= key_chunks_ ? ahead : -ahead)) % rounds] = true;
    }
  }
  std::vector<int64_t> kept;
  for (int64_t round = 0; round < rounds; ++round) {
    if (has_work[round]) kept.push_back(round);
  }
  return kept;
}

void BackwardSchedule::Run(Callback<int, const ChunkPair&> add) const {
  const Scratch copy_memory(copies_ - 1, copy_bytes_);
  const auto gradients_of_copy = [&](int64_t copy) {
    AttentionGradients gradients = p_.d;
    char* next = copy > 0 ? copy_memory.Share(copy - 1) : nullptr;
    for (auto member : kGradients) {
      if (copy == 0 || !IsShared(gradients.*member)) continue;
      (gradients.*member).data = next;
      next += (gradients.*member).Bytes();
    }
    return gradients;
  };

  // Calls function(total, part, begin, end) on one task's share of every copy of every gradient.
  const int64_t tasks = Max(tasks_, 1);
  const auto each_share = [&](int64_t task, const auto& function) {
    AttentionGradients totals = p_.d;
    if (owns_queries_) totals.query = {};
    if (owns_keys_) totals.key = totals.value = {};
    for (int64_t copy = 0; copy < copies_; ++copy) {
      const AttentionGradients parts = gradients_of_copy(copy);
      for (auto member : kGradients) {
        char *total = (totals.*member).data, *part = (parts.*member).data;
        const int64_t size = (totals.*member).Elements(), share = CeilDiv(size, tasks);
        if (task * share >= size || (copy > 0 && part == total)) continue;
        function(total, part, task * share, Min(size, (task + 1) * share));
      }
    }
  };
  const int64_t element = SizeOf(p_.compute);
  const auto zero = [&](char*, char* part, int64_t begin, int64_t end) {
    std::memset(part + begin * element, 0, (end - begin) * element);
  };
  const auto gather = [&](char* total, char* part, int64_t begin, int64_t end) {
    const auto add_to = p_.compute == Type::kFloat32 ? AddTo<float> : AddTo<double>;
    if (part != total) add_to(total, part, begin, end);
  };

  const std::vector<Range> visible_chunks = VisibleKeyChunks();
  const int64_t heads = separate_heads_ * copies_;
  // Calls use(pair) for each of a meeting's heads in which a key may be seen.
  const auto each_pair = [&](const Meeting& meeting, const auto& use) {
    ChunkPair pair;
    pair.first_query = meeting.query * query_chunk_;
    pair.first_key = meeting.key * key_chunk_;
    pair.end_query = Min(p_.queries, pair.first_query + query_chunk_);
    pair.end_key = Min(p_.keys, pair.first_key + key_chunk_);
    pair.owns_queries = owns_queries_;
    pair.owns_keys = owns_keys_;
    const int64_t copy = meeting.head % copies_;
    pair.gradients = gradients_of_copy(copy);
    for (int64_t sharing = copy; sharing < sharing_heads_; sharing += copies_) {
      Locate(meeting.head / copies_, sharing, pair);
      const Range own{meeting.key, meeting.key + 1};
      if (visible_chunks.empty() ||
          !own.Within(visible_chunks[pair.example * query_chunks_ + meeting.query]).empty()) {
        use(pair);
      }
    }
  };

  const auto each_task = [&](const auto& function) {
    team_.Run(workers_, 1, tasks, [&](int, int64_t, int64_t task) { each_share(task, function); });
  };
  const bool adds =
      !owns_queries_ || !owns_keys_ || p_.d.bias || p_.d.row_slopes || p_.d.relative_bias;
  if (adds) each_task(zero);

  std::vector<Meeting> meetings;
  std::vector<Prerequisites> prerequisites;
  // For each head's chunks, the last meeting that adds to their gradients.
  std::vector<int64_t> last_of_queries, last_of_keys;
  const auto start_afresh = [&] {
    meetings.clear();
    prerequisites.clear();
    last_of_queries.assign(tasks_ ? heads * query_chunks_ : 0, -1);
    last_of_keys.assign(tasks_ ? heads * key_chunks_ : 0, -1);
  };
  const auto run_meetings = [&] {
    team_.RunInOrder(
        workers_, meetings.size(), prerequisites.data(), [&](int worker, int64_t index) {
          each_pair(meetings[index], [&](const ChunkPair& pair) { add(worker, pair); });
        });
  };
  start_afresh();
  for (const int64_t round : RoundsWithWork(visible_chunks)) {
    for (int64_t task = 0; task < tasks_; ++task) {
      const int64_t chunk = task / heads,
                    partner = (chunk + round) % Max(query_chunks_, key_chunks_);
      const Meeting meeting = query_chunks_ <= key_chunks_ ? Meeting{task % heads, chunk, partner}
                                                           : Meeting{task % heads, partner, chunk};
      bool has_work = false;
      each_pair(meeting, [&](const ChunkPair&) { has_work = true; });
      if (!has_work) continue;
      int64_t& of_queries = last_of_queries[meeting.head * query_chunks_ + meeting.query];
      int64_t& of_keys = last_of_keys[meeting.head * key_chunks_ + meeting.key];
      prerequisites.push_back({{of_queries, of_keys}});
      of_queries = of_keys = meetings.size();
      meetings.push_back(meeting);
    }
    if (meetings.size() < kMostMeetings) continue;
    run_meetings();
    start_afresh();
  }
  run_meetings();
  if (copies_ > 1) each_task(gather);
}

}  // namespace jax_ext

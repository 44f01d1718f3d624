// Attention's forward pass, by the online softmax of FlashAttention.
//
// A task takes a block of one key head's query rows through all the keys that they see, a tile of
// keys at a time. Each tile is packed once, and then for each panel of the block's rows:
// logits = keys queries, the running maximum and sum are updated, and sums += values^T weights.
// Queries, logits and sums are stored with a query row in each lane, as [column or key][lane].
#include "jaxlib_ext/cpu/attention/alibi.h"
#include "jaxlib_ext/cpu/attention/decode.h"
#include "jaxlib_ext/cpu/attention/dropout.h"
#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/attention/logits.h"
#include "jaxlib_ext/cpu/attention/scorer.h"
#include "jaxlib_ext/cpu/attention/softmax.h"
#include "jaxlib_ext/cpu/attention/staging.h"
#include "jaxlib_ext/cpu/runtime/cache.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// A block's queries and sums stay in the core's cache. One of this size already repays its keys.
constexpr int64_t kMaxBlockBytes = 256 << 10;
constexpr int64_t kTasksPerWorker = 6;
constexpr int64_t kKeysAhead = 4 * kKeyTile;

struct BlockShape {
  const AttentionProblem& problem;
  int64_t panels;
};

// Some of one key head's query rows.
struct Task {
  int64_t example, key_head;
  Range rows;
};

template <class T>
class Block {
 public:
  Block(Arena& arena, const BlockShape& shape)
      : p_(shape.problem),
        scorer_(p_),
        kernel_(PaddedKernel<T>()),
        states_(arena.Take<State>(shape.panels)),
        queries_(arena.Take<T>(shape.panels * kWidth, scorer_.depth())),
        sums_(arena.Take<T>(shape.panels * kWidth, p_.value_width)),
        second_sums_(arena.Take<T>(kWidth, p_.value_width)),
        logits_(arena.Take<T>(kKeyTile, kWidth)),
        spare_(arena.Take<T>(kKeyTile, kWidth)),
        keys_(arena.Take<T>(kKeyTile, scorer_.key_stride())),
        values_(arena, kKeyTile, p_.value_width) {}

  // `next` is the task that this worker will probably get next.
  void Run(const Task& task, const Task& next) {
    const int64_t example = task.example, key_head = task.key_head;
    const int64_t first_row = key_head * p_.queries * p_.group + task.rows.begin;
    int64_t panels = 0;
    Range seen{0, 0};
    // The rows that share a panel decide where its tiles start, and tasks depend on the threads.
    EachPanel<T>(task.rows.size(), kernel_.sums_step_by_step, [&](int64_t first, int64_t count) {
      State& state = states_[panels];
      state.queries = queries_ + panels * kWidth * scorer_.depth();
      state.sums = sums_ + panels * kWidth * p_.value_width;
      state.panel.Assign(p_, example, first_row + first, count);
      Start(state);
      seen = seen.Spanning(state.panel.visible_to_any);
      ++panels;
    });
    const Slice key = p_.key.Select(p_.batch, example), value = p_.value.Select(p_.batch, example);
    bool prefetched = false;
    EachTile(seen, kKeyTile, [&](Range range) {
      bool staged = false;
      for (State* state = states_; state < states_ + panels; ++state) {
        const Tile<T> tile(p_, state->panel, range);
        if (tile.keys().empty()) continue;
        if (!staged) {
          Stage(state->panel, key, value, key_head, range);
          staged = true;
          // Late enough for the cache to keep them, and early enough for them to arrive.
          if (!prefetched && seen.end - range.end < kKeysAhead) {
            PrefetchEnd(task, next);
            prefetched = true;
          }
          ListKeysAndValues(prefetcher_, p_, example,
                            seen.Within({range.end, range.end + kKeyTile}),
                            {key_head, key_head + 1});
        }
        Attend(*state, tile, keys_ + (tile.keys().begin - range.begin) * scorer_.key_stride(),
               Pass::kRunning, state->sums);
      }
    });
    for (State* state = states_; state < states_ + panels; ++state) Finish(*state);
  }

 private:
  static constexpr int kWidth = kPanelRows<T>;

  struct State {
    Softmax<T> softmax;
    Panel<T> panel;
    Dropout<T> dropout;
    T* queries;
    T* sums;  // [column][lane]
    bool started;
  };

  void PrefetchEnd(const Task& task, const Task& next) {
    const auto rows = [&](const Tensor& tensor, const Task& of) {
      ListRows(prefetcher_, p_, tensor, of.example,
               {of.rows.begin / p_.group, CeilDiv(of.rows.end, p_.group)},
               {of.key_head * p_.group, (of.key_head + 1) * p_.group});
    };
    rows(p_.output, task);
    if (next.rows.empty()) return;
    rows(p_.query, next);
    const int64_t first = Max(0, next.rows.begin / p_.group - p_.left_window);
    ListKeysAndValues(prefetcher_, p_, next.example, {first, Min(p_.keys, first + kKeyTile)},
                      {next.key_head, next.key_head + 1});
  }

  void Stage(const Panel<T>& panel, const Slice& key, const Slice& value, int64_t key_head,
             Range range) {
    char* starts[kKeyTile];
    scorer_.PackKeys(panel.KeyRows(p_, key, key_head, range, p_.width, starts), keys_);
    values_.Read(panel.KeyRows(p_, value, key_head, range, p_.value_width, starts), range.begin);
  }

  void Start(State& state) const {
    if (p_.slopes) OriginSearch<T>(p_, state.panel, kKeyTile, logits_, spare_).Run();
    state.softmax.Reset();
    state.dropout.Assign(p_, state.panel);
    state.started = false;
    if (state.panel.visible_to_any.empty()) return;
    char* starts[kWidth];
    scorer_.PackQueries(state.panel.QueryRows(p_, p_.query, p_.width, starts), state.queries);
  }

  void Attend(State& state, const Tile<T>& tile, const T* keys, Pass pass, T* sums) {
    const int64_t count = tile.keys().size(), vectors = state.panel.vectors;
    scorer_.Score(count, keys, vectors, state.queries, logits_, prefetcher_);
    tile.ApplyOptions(logits_, spare_);
    if (!values_.finite()) std::memcpy(spare_, logits_, count * kWidth * sizeof(T));
    if (pass == Pass::kRunning) {
      state.softmax.Update(p_, vectors, count, logits_);
    } else {
      state.softmax.Normalise(p_, state.panel, count, logits_);
    }
    state.dropout.Apply(state.panel, tile.keys(), logits_, 1);
    Destination<T> to{{sums, kWidth}};
    if (state.started) {
      to.update = Update::kAdd;
      to.rescale = pass == Pass::kRunning ? state.softmax.rescale : nullptr;
    }
    RightOperand<T> weights = PaddedRows(kernel_, logits_, kWidth, count, vectors);
    weights.bits = {BitsOf(p_.value.type), BitsFor(p_.output.type)};
    Multiply<T>(p_.value_width, {values_.Finite(tile.keys().begin), 1, values_.stride()}, weights,
                to, Prefetch::InBackground(prefetcher_));
    if (!values_.finite()) {
      values_.AddNonFinite(tile.keys(), state.panel.rows, spare_, sums, 1, kWidth);
    }
    state.started = true;
  }

  [[gnu::noinline]] void RunSecondPass(State& state) {
    const Panel<T>& panel = state.panel;
    const Slice key = p_.key.Select(p_.batch, panel.example);
    const Slice value = p_.value.Select(p_.batch, panel.example);
    state.started = false;
    EachTile(panel.visible_to_any, kKeyTile, [&](Range range) {
      const Tile<T> tile(p_, panel, range);
      if (tile.keys().empty()) return;
      Stage(panel, key, value, panel.head[0] / p_.group, tile.keys());
      Attend(state, tile, keys_, Pass::kNormalised, second_sums_);
    });
    panel.EachVector([&](int64_t lane) {
      for (int64_t at = lane; at < p_.value_width * kWidth; at += kWidth) {
        ReplaceUnlessFinite(state.sums + at, second_sums_ + at);
      }
    });
  }

  void Finish(State& state) {
    state.softmax.Finish(p_, state.panel);
    const int64_t columns = p_.value_width;
    if (!state.started) Fill(state.sums, columns * kWidth, T{0});
    FiniteCheck<T> check;
    state.panel.EachVector([&](int64_t lane) {
      const Vector<T> factor = Load(state.softmax.rescale + lane);
      T* sum = state.sums + lane;
      for (int64_t column = 0; column < columns; ++column, sum += kWidth) {
        const Vector<T> output = Load(sum) * factor;
        Store(sum, output);
        check.Add(output);
      }
    });
    if (state.started && !check.passed()) RunSecondPass(state);
    char* starts[kWidth];
    Pack<T>::TransposedBack({state.sums, kWidth},
                            state.panel.QueryRows(p_, p_.output, columns, starts),
                            Update::kOverwrite);
  }

  const AttentionProblem& p_;
  Scorer<T> scorer_;
  const Microkernel<T>& kernel_;  // For the weighted sums.
  State* states_;
  T *queries_, *sums_, *second_sums_, *logits_, *spare_, *keys_;
  StagedRows<T> values_;
  Prefetcher prefetcher_;
};

template <class T>
void AttendForward(const AttentionProblem& p, const Team& team) {
  if (HasFewRows<T>(p)) return AttendFewRows<T>(p, team);
  const int64_t rows = p.queries * p.group, heads = p.batch.size * p.key_heads;
  const int64_t panels = CeilDiv(rows, kPanelRows<T>);
  const int workers = team.WorkersFor(ForwardWork(p), heads * panels);
  const int64_t panel_bytes = (p.width + p.value_width + 1) * kPanelRows<T> * sizeof(T);
  const int64_t block_bytes = Min(kMaxBlockBytes, CoreCacheBytes() / 2);
  const int64_t blocks_to_fit = CeilDiv(panels, Max(1, block_bytes / panel_bytes));
  const int64_t blocks_to_share = workers > 1 ? CeilDiv(kTasksPerWorker * workers, heads) : 1;
  const BlockShape shape{p, CeilDiv(panels, Min(panels, Max(blocks_to_fit, blocks_to_share)))};
  const int64_t block_rows = shape.panels * kPanelRows<T>, blocks = CeilDiv(rows, block_rows);

  const auto task_at = [&](int64_t index) {
    if (index >= heads * blocks) return Task{};
    // Later rows see more keys under a causal mask, and long tasks should start first.
    const int64_t first = (blocks - 1 - index % blocks) * block_rows, head = index / blocks;
    return Task{head / p.key_heads, head % p.key_heads, {first, Min(first + block_rows, rows)}};
  };
  const Workspaces<Block<T>, BlockShape> workspaces(workers, shape);
  team.Run(workers, 1, heads * blocks, [&](int worker, int64_t, int64_t index) {
    workspaces[worker].Run(task_at(index), task_at(index + workers));
  });
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(AttendForward)

}  // namespace jax_ext::JAX_EXT_ISA

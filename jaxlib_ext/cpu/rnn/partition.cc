#include "jaxlib_ext/cpu/rnn/partition.h"

#include "jaxlib_ext/cpu/runtime/cache.h"

namespace jax_ext {
namespace {

// A product with fewer rows than these waits for its weights: from the core's own cache, and from
// the shared one.
constexpr int64_t kRowsIfCached = 4, kRowsIfStreamed = 24;
constexpr int64_t kMaxSliceRows = 192;
// A part's multiply-adds in one step must outweigh the wait for the other parts.
constexpr double kMinStepWork = 1e5;

}  // namespace

Partition::Partition(const RnnProblem& p, const Sequences& sequences, int lanes, const Team& team)
    : team_(team) {
  const int64_t count = sequences.count, vectors = Max(1, CeilDiv(p.units, lanes));
  const double gate_rows = static_cast<double>(p.traits.gates) * p.units;
  const double weights = p.WeightCount();
  // A few steps on weights that overflow one core's cache spend their time in reading them once.
  const int64_t first_reading = p.WeightBytes() > 0.75 * CoreCacheBytes() ? kRowsIfStreamed / 2 : 0;
  const double work =
      weights * Max(Max(sequences.tokens, first_reading), sequences.longest * kRowsIfCached);
  const int threads = team.WorkersFor(work, p.directions * Max(count, 1) * vectors);
  const int64_t row_bytes =
      p.prepared ? p.format.ColumnBytes(p.outputs) : p.outputs * SizeOf(p.compute);
  const double caches = gate_rows * row_bytes / CoreCacheBytes();
  const bool cached = caches <= 0.5;
  // The directions take turns if the cores' caches can hold one's weights, but not both's.
  const bool one_fits = caches <= 1.25 * threads && caches * p.directions > 0.75 * threads;
  rounds_ = p.prepared && one_fits && count <= kRowsIfStreamed / 2 ? p.directions : 1;
  const int64_t wanted = CeilDiv(threads * rounds_, p.directions);

  slices = Clamp(count / (cached ? kRowsIfCached : kRowsIfStreamed), 1, wanted);
  const double step_work = gate_rows * p.outputs * Max(count / slices, kRowsIfCached);
  const int64_t worthwhile = team.WorkersFor(step_work, vectors, kMinStepWork);
  parts = Min(wanted / slices, worthwhile);
  if (parts == 1) slices = Max(Min(wanted, count), RoundUp(CeilDiv(count, kMaxSliceRows), wanted));
  slices = Clamp(slices, 1, Max(count, 1));
  tasks = p.directions * slices * parts;
  if (parts == 1) rounds_ = 1;
  workers = Min(threads, tasks / rounds_);

  most_rows = 0;
  most_units = RoundUp(Share(p.units, parts, 0, lanes).size(), lanes);
  most_outputs = RoundUp(Share(p.outputs, parts, 0, lanes).size(), lanes);
  tasks_.reserve(tasks);
  // Slices have equal shares of the tokens. Each row counts for one more, so that none is left out.
  Range ranks{0, 0};
  for (int64_t slice = 0, taken = 0; slice < slices; ++slice) {
    const int64_t goal = Share(sequences.tokens + count, slices, slice).end;
    for (ranks.begin = ranks.end; taken < goal;) taken += sequences.length[ranks.end++] + 1;
    most_rows = Max(most_rows, ranks.size());
    for (int64_t index = 0; index < p.directions * parts; ++index) {
      const int64_t part = index % parts;
      tasks_.push_back({static_cast<int64_t>(tasks_.size()), index / parts, slice, part, ranks,
                        Share(p.units, parts, part, lanes), Share(p.outputs, parts, part, lanes)});
    }
  }
}

Partition::~Partition() = default;

void Partition::Run(int64_t layers, int64_t turns,
                    Callback<int, int64_t, const Task&, int64_t> work) const {
  const int64_t groups = tasks / rounds_ / parts;
  const auto run = [&](int worker, int64_t pass, int64_t index, Range own_turns) {
    const int64_t layer = pass / rounds_, round = pass % rounds_;
    const Task& task = tasks_[(index / parts * rounds_ + round) * parts + index % parts];
    for (int64_t turn = own_turns.begin; turn < own_turns.end; ++turn)
      work(worker, layer, task, turn);
  };
  if (parts == 1 || groups == 1) {
    const int64_t phases = parts > 1 ? turns : 2;
    return team_.Run(workers, layers * rounds_ * phases, groups * parts,
                     [&](int worker, int64_t phase, int64_t index) {
                       const int64_t first = phase % phases;
                       run(worker, phase / phases, index,
                           {first, first + 1 == phases ? turns : first + 1});
                     });
  }
  // At one step, the directions and slices may have very different numbers of rows still running.
  for (int64_t pass = 0; pass < layers * rounds_; ++pass) {
    team_.Run(workers, 1, groups * parts,
              [&](int worker, int64_t, int64_t index) { run(worker, pass, index, {0, 1}); });
    team_.RunInGroups(workers, groups, turns - 1, parts,
                      [&](int worker, int64_t phase, int64_t index) {
                        run(worker, pass, index, {phase + 1, phase + 2});
                      });
  }
}

}  // namespace jax_ext

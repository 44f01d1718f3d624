// The forward time loop of the recurrent layers.
//
// The input product is formed for a chunk of steps at a time: enough rows for it to run at full
// speed, and few enough for them to stay in cache. Each step then multiplies the running sequences'
// states by W_hh, and applies the cell to one sequence at a time. A product's row holds each gate's
// units in turn, and one gate's part of it is called a plane. partition.h shares out the work.
#include "jaxlib_ext/cpu/rnn/gate_weights.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/prepared_gates.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kChunkRows = 192;
// With so few tokens, transposing the weights would cost more than it saves.
constexpr int64_t kMaxTokensInPlace = 12;

// One sequence's step, as a cell sees it. Pointers start at the part's first unit.
template <class T>
struct Step : Lanes<T> {
  using Lanes<T>::column;

  T* inputs;  // These four have a plane every `stride` elements.
  const T *hidden, *input_bias, *hidden_bias;
  int64_t stride;
  const T* previous;
  T *memory, *output;
  T* saved;  // Null unless training.
  int64_t units;

  template <class Cell>
  JAX_EXT_INLINE void Run(Cell cell, int64_t stage) const {
    if constexpr (Cell::kTraits.stages() == 2) {
      if (stage == 1) return cell.SecondForward(*this);
    }
    cell.Forward(*this);
  }

  JAX_EXT_INLINE Vector<T> At(const T* planes, int plane) const {
    return Load(planes + plane * stride + column);
  }
  JAX_EXT_INLINE Vector<T> Input(int gate) const { return At(inputs, gate) + At(input_bias, gate); }
  JAX_EXT_INLINE Vector<T> Hidden(int gate) const {
    return At(hidden, gate) + At(hidden_bias, gate);
  }
  JAX_EXT_INLINE Vector<T> Previous() const { return Load(previous + column); }
  JAX_EXT_INLINE Vector<T> Memory() const { return Load(memory + column); }
  JAX_EXT_INLINE void SetMemory(Vector<T> value) const { Store(memory + column, value); }
  // The output, or what the first of two stages passes on.
  JAX_EXT_INLINE void SetOutput(Vector<T> value) const { this->Put(output, value); }
  // Holds a value for the second stage in place of a gate's input.
  JAX_EXT_INLINE void Stash(int gate, Vector<T> value) const {
    this->Put(inputs + gate * stride, value);
  }
  JAX_EXT_INLINE Vector<T> Stashed(int gate) const { return At(inputs, gate); }
  template <class... Planes>
  JAX_EXT_INLINE void Save(Planes... planes) const {
    if (!saved) return;
    int plane = 0;
    (this->Put(saved + plane++ * units, planes), ...);
  }
};

struct Buffers {
  Series x, y, h_0, c_0, h_n, c_n, saved;
  Series between[2];  // The outputs of inner layers, when they are not saved.
};

template <class T>
class Forward : Plan {
 public:
  Forward(Arena& arena, const Plan& plan)
      : Plan(plan),
        in_place_(p_.prepared || sequences_.tokens <= kMaxTokensInPlace),
        two_stages_(p_.traits.stages() == 2),
        widest_(Padded<T>(Max(p_.inputs, p_.InputWidth(p_.layers - 1)))),
        columns_(Max(p_.traits.gates * partition_.most_units, partition_.most_outputs)),
        chunk_rows_(Max(partition_.most_rows, Min(kChunkRows, sequences_.tokens))),
        given_format_(FormatFor<T>(plan, chunk_rows_,
                                   p_.x.type == Type::kBfloat16 ? p_.x.type : p_.precision)),
        input_format_(FormatFor<T>(plan, chunk_rows_, p_.precision)),
        state_format_(FormatFor<T>(plan, partition_.most_rows, p_.precision)),
        input_panels_(arena, plan, in_place_ ? 0 : widest_, columns_),
        hidden_panels_(arena, plan, in_place_ ? 0 : p_.outputs, columns_),
        second_panels_(arena, plan, in_place_ || !two_stages_ ? 0 : p_.units,
                       partition_.most_outputs),
        outputs_{{arena, plan, p_.outputs}, {arena, plan, p_.outputs}},
        memory_(arena, plan, p_.traits.has_memory ? p_.units : 0),
        passed_(arena, plan, two_stages_ ? p_.units : 0),
        cursors_(arena.Take<Cursor>(partition_.tasks)),
        biases_(arena.Take<T>(partition_.tasks * 2, columns_)),
        chunks_(arena.Take<T>(ChunkOwners() * chunk_rows_, columns_)),
        gathered_(arena.Take<T>(partition_.workers * chunk_rows_, widest_)),
        products_(arena.Take<T>(partition_.workers * partition_.most_rows, columns_)),
        zeros_(arena.Take<T>(columns_)),
        scratch_size_(p_.prepared ? PreparedGates::Scratch(p_, chunk_rows_) : PackedSize()),
        scratch_(arena.Take<T>(partition_.workers, scratch_size_)),
        between_width_(p_.saved ? 0 : p_.OutputWidth()),
        between_{arena.Take<T>(p_.layers > 1 ? sequences_.tokens : 0, between_width_),
                 arena.Take<T>(p_.layers > 2 ? sequences_.tokens : 0, between_width_)} {}

  void Run() {
    Fill(zeros_, columns_, T{0});
    io_ = {sequences_.Steps(p_.x),    sequences_.Steps(p_.y),    sequences_.States(p_.h_0),
           sequences_.States(p_.c_0), sequences_.States(p_.h_n), sequences_.States(p_.c_n),
           sequences_.Steps(p_.saved)};
    for (int i = 0; i < Min(2, p_.layers - 1); ++i)
      io_.between[i] = sequences_.Over(between_[i], between_width_);
    const int64_t stages = p_.traits.stages(), turns = 2 + stages * sequences_.longest;
    partition_.Run(p_.layers, turns,
                   [&](int worker, int64_t layer, const Task& task, int64_t turn) {
                     if (turn == 0) return Start(layer, task);
                     if (turn + 1 == turns) return Finish(layer, task);
                     StepForward(worker, layer, task, (turn - 1) / stages, (turn - 1) % stages);
                   });
  }

 private:
  // The rows of a task's chunk that have yet to be used.
  struct Cursor {
    Range rows;
    char apart[128];  // Each is written by a different thread.
  };

  // Without parts, a worker takes a task from start to finish.
  int64_t ChunkOwners() const {
    return partition_.parts > 1 ? partition_.tasks : partition_.workers;
  }

  // The first layer's inputs are packed whenever any rows are.
  int64_t PackedSize() const {
    const int64_t depth = Max(widest_, Max(p_.units, p_.outputs));
    return given_format_.PacksA() && !in_place_ ? chunk_rows_ * Skewed<T>(depth) : 0;
  }

  Series Output(int64_t layer) const {
    if (layer + 1 == p_.layers) return io_.y;
    return io_.saved ? io_.saved.From(p_.OutputOffset(layer)) : io_.between[layer % 2];
  }
  int64_t Time(const Task& task, int64_t step) const {
    return p_.RunsBackward(task.direction) ? sequences_.longest - 1 - step : step;
  }

  GateWeights<T> InputWeights(int64_t layer, const Task& task) const {
    const StoredRows matrix = WeightRows(sequences_.Weights(layer, task.direction)[kInput],
                                         p_.traits.gates * p_.units, p_.InputWidth(layer));
    const PanelFormat<T>& format = layer == 0 ? given_format_ : input_format_;
    return {matrix, p_.traits.gates, task.units, input_panels_, format, task, in_place_};
  }
  GateWeights<T> StageWeights(int64_t layer, const Task& task, int64_t stage) const {
    const Slice* weights = sequences_.Weights(layer, task.direction);
    if (stage == 1) {
      const StoredRows matrix = SecondMatrix(p_, weights);
      return {matrix, 1, task.outputs, second_panels_, state_format_, task, in_place_};
    }
    const StoredRows matrix = FirstMatrix(p_, weights);
    return {
        matrix,   p_.traits.first_stage_gates(), task.units, hidden_panels_, state_format_, task,
        in_place_};
  }
  void Apply(int worker, int64_t layer, const Task& task, int64_t step, int64_t stage, int64_t rows,
             Rows<const T> a, T* products) const {
    if constexpr (std::is_same_v<T, float>) {
      if (p_.prepared) {
        return PreparedGates(*this, layer, task, stage)
            .Apply(step, rows, a, products, scratch_ + worker * scratch_size_);
      }
    }
    (stage == kInputStage ? InputWeights(layer, task) : StageWeights(layer, task, stage))
        .Apply(rows, a, products, scratch_ + worker * scratch_size_);
  }
  T* Bias(const Task& task, int which) const {
    return biases_ + (task.index * 2 + which) * columns_;
  }

  void Start(int64_t layer, const Task& task) const {
    InputWeights(layer, task).Prepare(partition_.slices, task.slice);
    for (int stage = 0; stage < p_.traits.stages(); ++stage) {
      StageWeights(layer, task, stage).Prepare(partition_.slices, task.slice);
    }
    const Slice* weights = sequences_.Weights(layer, task.direction);
    Fill(Bias(task, 0), 2 * columns_, T{0});
    for (int which = 0; which < 2 && p_.has_biases; ++which) {
      const StoredRows bias =
          WeightRows(weights[which ? kHiddenBias : kInputBias], p_.traits.gates, p_.units);
      Pack<T>::Copy(bias.Block({0, bias.count}, task.units),
                    {Bias(task, which), task.units.size()});
    }
    const int64_t state = layer * p_.directions + task.direction;
    for (const States<T>& outputs : outputs_) outputs.Read(task, task.outputs, io_.h_0, state);
    if (p_.traits.has_memory) memory_.Read(task, task.units, io_.c_0, state);
    if (two_stages_) passed_.Read(task, task.units, {}, 0);
    cursors_[task.index].rows = {0, 0};
    if (layer > 0) return;
    sequences_.ZeroPadding(io_.y, task.index, partition_.tasks, p_.OutputWidth());
    sequences_.ZeroPadding(io_.saved, task.index, partition_.tasks, p_.SavedWidth());
  }

  void Finish(int64_t layer, const Task& task) const {
    const int64_t state = layer * p_.directions + task.direction;
    for (int64_t rank = task.ranks.begin; rank < task.ranks.end; ++rank) {
      const int64_t steps =
          p_.RunsBackward(task.direction) ? sequences_.longest : sequences_.length[rank];
      outputs_[steps % 2].Write(task, {rank, rank + 1}, task.outputs, io_.h_n, state);
    }
    memory_.Write(task, task.ranks, task.units, io_.c_n, state);
  }

  // Forms the input product for as many steps as fit, and returns how many rows that is.
  int64_t FillChunk(int worker, int64_t layer, const Task& task, int64_t step, T* chunk) const {
    const Series input = layer == 0 ? io_.x : Output(layer - 1);
    const int64_t width = p_.InputWidth(layer), stride = Padded<T>(width);
    T* gathered = gathered_ + worker * chunk_rows_ * widest_;
    int64_t rows = 0;
    for (; step < sequences_.longest; ++step) {
      const Range ranks = sequences_.Running(task.ranks, Time(task, step));
      if (rows + ranks.size() > chunk_rows_) break;
      Pack<T>::Copy(States<T>::Stored(ranks, {0, width}, input, Time(task, step)),
                    {gathered + rows * stride, stride});
      rows += ranks.size();
    }
    Apply(worker, layer, task, 0, kInputStage, rows, {gathered, stride}, chunk);
    return rows;
  }

  void StepForward(int worker, int64_t layer, const Task& task, int64_t step, int64_t stage) const {
    const int64_t time = Time(task, step);
    const Range ranks = sequences_.Running(task.ranks, time);
    if (ranks.empty()) return;
    T* chunk = chunks_ + (partition_.parts > 1 ? task.index : worker) * chunk_rows_ * columns_;
    Range& unused = cursors_[task.index].rows;
    if (unused.empty()) unused = {0, FillChunk(worker, layer, task, step, chunk)};

    const bool last = stage + 1 == p_.traits.stages();
    const States<T>&before = outputs_[step % 2], &source = stage == 0 ? before : passed_;
    const States<T>& target = last ? outputs_[1 - step % 2] : passed_;
    const Range columns = stage == 0 ? task.units : task.outputs;
    T* products = products_ + worker * partition_.most_rows * columns_;
    Apply(worker, layer, task, step, stage, ranks.size(),
          {source.Row(task, ranks.begin), source.stride()}, products);

    const Series record = io_.saved.From(p_.RecordOffset(layer, task.direction));
    Step<T> row;
    row.stride = columns.size();
    row.units = p_.units;
    row.input_bias = Bias(task, 0);
    row.hidden_bias = Bias(task, 1);
    if (stage == 1) {
      const bool has_bias = p_.traits.second_stage == SecondStage::kLastGate;
      row.hidden_bias = has_bias ? row.hidden_bias + (p_.traits.gates - 1) * row.stride : zeros_;
    }
    const int64_t input_width = Padded<T>(p_.traits.gates * task.units.size());
    const int64_t product_width =
        Padded<T>((stage == 0 ? p_.traits.first_stage_gates() : 1) * row.stride);
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank, products += product_width) {
      row.inputs = chunk + (unused.begin + rank - ranks.begin) * input_width;
      row.hidden = products;
      row.previous = before.Row(task, rank) + task.outputs.begin;
      row.memory = memory_.Row(task, rank) + task.units.begin;
      row.output = target.Row(task, rank) + columns.begin;
      if (sequences_.IsReset(rank, time, p_.RunsBackward(task.direction))) {
        row.previous = zeros_;
        if (stage == 0) row.hidden = zeros_;
        if (stage == 0 && p_.traits.has_memory) memory_.Zero(task, rank, task.units);
      }
      T* saved = record ? reinterpret_cast<T*>(record.At(rank, time)) : nullptr;
      row.saved = saved ? saved + columns.begin : nullptr;
      RunCell(p_.cell, row, columns.size(), stage);
      if (saved && last)
        CopyRow(row.previous, saved + p_.PreviousOffset() + task.outputs.begin,
                task.outputs.size());
    }
    if (!last) return passed_.Write(task, ranks, columns, record.From(p_.PassedOffset()), time);
    target.Write(task, ranks, columns, Output(layer).From(task.direction * p_.outputs), time);
    unused.begin += ranks.size();
  }

  static JAX_EXT_INLINE void CopyRow(const T* from, T* to, int64_t width) {
    EachVector<T>(width, [=](int64_t column, int64_t end) {
      Write(Native<T>{}, to, column, end, Load(from + column));
    });
  }

  const bool in_place_, two_stages_;
  const int64_t widest_, columns_, chunk_rows_;
  const PanelFormat<T> given_format_, input_format_, state_format_;
  const PanelStore<T> input_panels_, hidden_panels_, second_panels_;
  // Steps alternate between two sets of outputs, since other parts may still be reading the last.
  const States<T> outputs_[2], memory_, passed_;
  Cursor* const cursors_;
  T *const biases_, *const chunks_, *const gathered_, *const products_, *const zeros_;
  const int64_t scratch_size_;
  T* const scratch_;  // For packed rows, and all that products with prepared weights need.
  const int64_t between_width_;
  T* const between_[2];
  Buffers io_;
};

template <class T>
void RecurForward(const RnnProblem& p, Sequences& sequences, const Team& team) {
  const Partition partition(p, sequences, kLanes<T>, team);
  const Plan plan{p, sequences, partition};
  Workspaces<Forward<T>, Plan>(1, plan)[0].Run();
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(RecurForward)

}  // namespace jax_ext::JAX_EXT_ISA

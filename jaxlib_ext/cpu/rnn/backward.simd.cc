// The backward time loop of the recurrent layers.
//
// It runs a layer's steps in reverse. The cell turns the gradients of a step's output and state
// into those of its gates, and a product with W_hh carries them to the step before. The gates'
// gradients are kept for every token, as [direction][token][plane][unit], so that those of the
// weights and inputs are large products after the loop.
#include "jaxlib_ext/cpu/rnn/gate_gradients.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// One sequence's step, as a cell sees it. Pointers start at the part's first unit.
template <class T>
struct Step : Lanes<T> {
  using Lanes<T>::column;

  const T *saved, *previous;
  const T* incoming;  // From the layer above, or from the second stage.
  bool emits;         // Whether this stage gives the output, and so takes the carried gradient.
  T *carried, *memory;
  T *planes, *plane_sums;
  int64_t units;

  template <class Cell>
  JAX_EXT_INLINE void Run(Cell cell, int64_t stage) const {
    if constexpr (Cell::kTraits.stages() == 2) {
      if (stage == 1) return cell.SecondBackward(*this);
    }
    cell.Backward(*this);
  }

  JAX_EXT_INLINE Vector<T> Saved(int plane) const { return this->Get(saved + plane * units); }
  JAX_EXT_INLINE Vector<T> Previous() const { return this->Get(previous); }
  // The gradient of what the stage emitted. Call it once, before AddToPreviousGradient.
  JAX_EXT_INLINE Vector<T> TakeOutputGradient() const {
    if (!emits) return Load(incoming + column);
    const Vector<T> total = Load(incoming + column) + Load(carried + column);
    Store(carried + column, Vector<T>{});
    return total;
  }
  // Adds to the previous output's gradient, besides what flows through the recurrent product.
  JAX_EXT_INLINE void AddToPreviousGradient(Vector<T> value) const {
    Store(carried + column, Load(carried + column) + value);
  }
  JAX_EXT_INLINE Vector<T> MemoryGradient() const { return Load(memory + column); }
  JAX_EXT_INLINE void SetMemoryGradient(Vector<T> value) const { Store(memory + column, value); }
  JAX_EXT_INLINE void SetGateGradient(int plane, Vector<T> value) const {
    this->Put(planes + plane * units, value);
    this->Put(plane_sums + plane * units, this->Get(plane_sums + plane * units) + value);
  }
};

struct Buffers {
  Series x, saved, d_y, d_h_n, d_c_n, d_x, d_h_0, d_c_0;
  Series between;  // The gradient of an inner layer's output.
};

template <class T>
class Backward : Plan {
 public:
  Backward(Arena& arena, const Plan& plan)
      : Plan(plan),
        columns_(Max(partition_.most_units, partition_.most_outputs)),
        gates_(arena, plan),
        format_(FormatFor<T>(plan, partition_.most_rows, p_.precision)),
        hidden_panels_(arena, plan, p_.traits.first_stage_gates() * p_.units,
                       partition_.most_outputs),
        second_panels_(arena, plan, p_.traits.stages() == 2 ? p_.outputs : 0,
                       partition_.most_units),
        carried_(arena, plan, p_.outputs),
        memory_(arena, plan, p_.traits.has_memory ? p_.units : 0),
        incoming_(arena.Take<T>(partition_.workers * partition_.most_rows, columns_)),
        packed_size_(format_.PacksA() ? partition_.most_rows * Skewed<T>(gates_.width()) : 0),
        packed_(arena.Take<T>(partition_.workers, packed_size_)),
        between_(arena.Take<T>(p_.layers > 1 ? sequences_.tokens : 0, p_.OutputWidth())) {}

  void Run(const Team& team) {
    io_ = {sequences_.Steps(p_.x),      sequences_.Steps(p_.saved),  sequences_.Steps(p_.d_y),
           sequences_.States(p_.d_h_n), sequences_.States(p_.d_c_n), sequences_.Steps(p_.d_x),
           sequences_.States(p_.d_h_0), sequences_.States(p_.d_c_0)};
    if (p_.layers > 1) io_.between = sequences_.Over(between_, p_.OutputWidth());
    const int64_t stages = p_.traits.stages(), turns = 2 + stages * sequences_.longest;
    for (layer_ = p_.layers - 1; layer_ >= 0; --layer_) {
      partition_.Run(1, turns, [&](int worker, int64_t, const Task& task, int64_t turn) {
        if (turn == 0) return Start(task);
        const int64_t step = (turn - 1) / stages, stage = stages - 1 - (turn - 1) % stages;
        if (step > 0 && stage + 1 == stages) CarryFrom(worker, task, Time(task, step - 1));
        if (turn + 1 == turns) return Finish(task);
        StepBackward(worker, task, Time(task, step), stage);
      });
      const Series input = layer_ == 0 ? io_.x : io_.saved.From(p_.OutputOffset(layer_ - 1));
      gates_.FormInputAndWeightGradients(layer_, input, io_.saved,
                                         layer_ == 0 ? io_.d_x : io_.between, team);
    }
  }

 private:
  int64_t Time(const Task& task, int64_t step) const {
    return p_.RunsBackward(task.direction) ? step : sequences_.longest - 1 - step;
  }
  int64_t StateIndex(const Task& task) const { return layer_ * p_.directions + task.direction; }
  Panels<T> HiddenPanels(const Task& task) const {
    return hidden_panels_.For(task, format_, p_.traits.first_stage_gates() * p_.units,
                              task.outputs.size());
  }
  Panels<T> SecondPanels(const Task& task) const {
    return second_panels_.For(task, format_, p_.outputs, task.units.size());
  }

  void Start(const Task& task) const {
    const auto fill = [&](const Panels<T>& panels, StoredRows matrix, Range columns) {
      panels.Fill(matrix.Block({0, panels.depth()}, columns),
                  Share(panels.count(), partition_.slices, task.slice));
    };
    const Slice* weights = sequences_.Weights(layer_, task.direction);
    fill(HiddenPanels(task), FirstMatrix(p_, weights), task.outputs);
    if (p_.traits.stages() == 2) {
      fill(SecondPanels(task), SecondMatrix(p_, weights), task.units);
    }
    carried_.Read(task, task.outputs, io_.d_h_n, StateIndex(task));
    if (p_.traits.has_memory) memory_.Read(task, task.units, io_.d_c_n, StateIndex(task));
    if (task.part == 0) gates_.sums().Read(task, {0, gates_.width()}, {}, 0);
    if (layer_ == 0) sequences_.ZeroPadding(io_.d_x, task.index, partition_.tasks, p_.inputs);
  }

  void Finish(const Task& task) const {
    carried_.Write(task, task.ranks, task.outputs, io_.d_h_0, StateIndex(task));
    memory_.Write(task, task.ranks, task.units, io_.d_c_0, StateIndex(task));
  }

  // Multiplies the gradients of a stage's gates by its matrix.
  void MultiplyGates(int worker, const Task& task, Range ranks, int64_t time, int stage,
                     const Destination<T>& to) const {
    const Panels<T> panels = stage == 0 ? HiddenPanels(task) : SecondPanels(task);
    const Rows<const T> planes{gates_.Planes(task, ranks.begin, time) + gates_.StageOffset(stage),
                               gates_.stride()};
    panels.MultiplyInto(ranks.size(),
                        panels.Left(ranks.size(), planes, packed_ + worker * packed_size_), to);
  }

  // Completes the gradient of the state that entered the step at `time`.
  void CarryFrom(int worker, const Task& task, int64_t time) const {
    const Range ranks = sequences_.Running(task.ranks, time);
    if (ranks.empty()) return;
    MultiplyGates(
        worker, task, ranks, time, 0,
        {{carried_.Row(task, ranks.begin) + task.outputs.begin, carried_.stride()}, Update::kAdd});
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      if (!sequences_.IsReset(rank, time, p_.RunsBackward(task.direction))) continue;
      carried_.Zero(task, rank, task.outputs);
      if (p_.traits.has_memory) memory_.Zero(task, rank, task.units);
    }
  }

  void StepBackward(int worker, const Task& task, int64_t time, int64_t stage) const {
    const Range ranks = sequences_.Running(task.ranks, time);
    if (ranks.empty()) return;
    Step<T> row;
    row.emits = stage + 1 == p_.traits.stages();
    row.units = p_.units;
    const Range columns = row.emits ? task.outputs : task.units;
    const Rows<T> incoming{incoming_ + worker * partition_.most_rows * columns_, columns_};
    const Series above = layer_ + 1 == p_.layers ? io_.d_y : io_.between;
    if (!row.emits) {
      MultiplyGates(worker, task, ranks, time, 1, {{incoming.data, incoming.stride}});
    } else if (above) {
      Pack<T>::Copy(
          States<T>::Stored(ranks, columns, above.From(task.direction * p_.outputs), time),
          incoming);
    } else {
      Fill(incoming.data, ranks.size() * incoming.stride, T{0});
    }
    const Series record = io_.saved.From(p_.RecordOffset(layer_, task.direction) + columns.begin);
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      row.saved = reinterpret_cast<const T*>(record.At(rank, time));
      row.previous = row.saved + p_.PreviousOffset();
      row.incoming = incoming.data + (rank - ranks.begin) * incoming.stride;
      row.carried = carried_.Row(task, rank) + task.outputs.begin;
      row.memory = memory_.Row(task, rank) + task.units.begin;
      row.planes = gates_.Planes(task, rank, time) + columns.begin;
      row.plane_sums = gates_.sums().Row(task, rank) + columns.begin;
      RunCell(p_.cell, row, columns.size(), stage);
    }
  }

  const int64_t columns_;
  const GateGradients<T> gates_;
  const PanelFormat<T> format_;
  const PanelStore<T> hidden_panels_, second_panels_;
  const States<T> carried_, memory_;
  T* const incoming_;
  const int64_t packed_size_;
  T *const packed_, *const between_;
  Buffers io_;
  int64_t layer_ = 0;
};

template <class T>
void RecurBackward(const RnnProblem& p, Sequences& sequences, const Team& team) {
  const Partition partition(p, sequences, kLanes<T>, team);
  const Plan plan{p, sequences, partition};
  Workspaces<Backward<T>, Plan>(1, plan)[0].Run(team);
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(RecurBackward)

}  // namespace jax_ext::JAX_EXT_ISA

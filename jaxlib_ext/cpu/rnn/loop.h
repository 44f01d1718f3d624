// What the forward and backward time loops share.
#pragma once

#include "jaxlib_ext/cpu/matmul/panels.h"
#include "jaxlib_ext/cpu/rnn/partition.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"
#include "jaxlib_ext/cpu/simd/math.h"
#include "jaxlib_ext/cpu/simd/storage.h"
#include "jaxlib_ext/rnn/cells/all.h"

namespace jax_ext::JAX_EXT_ISA {

using Task = Partition::Task;

// The base of the classes that make up a time loop.
struct Plan {
  const RnnProblem& p_;
  Sequences& sequences_;
  const Partition& partition_;
};

// One vector of units, from `column` up to `end`, for a cell to work on.
template <class T>
struct Lanes {
  int64_t column, end;

  static JAX_EXT_INLINE Vector<T> Sigmoid(Vector<T> x) { return JAX_EXT_ISA::Sigmoid<T>(x); }
  static JAX_EXT_INLINE Vector<T> Tanh(Vector<T> x) { return JAX_EXT_ISA::Tanh<T>(x); }
  // For rows that are not padded.
  JAX_EXT_INLINE Vector<T> Get(const T* row) const { return Read(Native<T>{}, row, column, end); }
  JAX_EXT_INLINE void Put(T* row, Vector<T> value) const {
    Write(Native<T>{}, row, column, end, value);
  }
};

// Runs one stage of a cell over `width` units of one sequence.
template <template <class> class Step, class T>
[[gnu::noinline]] void RunCell(int cell_index, const Step<T>& row, int64_t width, int64_t stage) {
  WithCell(cell_index, [&](auto cell) {
    Step<T> step = row;  // A copy that no store can change, and so stays in registers.
    EachVector<T>(width, [&](int64_t column, int64_t end) __attribute__((always_inline)) {
      step.column = column;
      step.end = end;
      step.Run(cell, stage);
    });
  });
}

// A parameter or its gradient, as a matrix.
inline StoredRows WeightRows(const Slice& part, int64_t rows, int64_t width) {
  return {part.type, rows, width, part.data, width * SizeOf(part.type)};
}

// The matrix of a cell's first stage: its gates' rows of W_hh.
inline StoredRows FirstMatrix(const RnnProblem& p, const Slice* parts) {
  return WeightRows(parts[kHidden], p.traits.first_stage_gates() * p.units, p.outputs);
}

inline Part SecondPart(const RnnProblem& p) {
  return p.traits.second_stage == SecondStage::kProjection ? kProjection : kHidden;
}

// The matrix of a cell's second stage: P x H.
inline StoredRows SecondMatrix(const RnnProblem& p, const Slice* parts) {
  const int64_t first = SecondPart(p) == kHidden ? (p.traits.gates - 1) * p.units : 0;
  return WeightRows(parts[SecondPart(p)], first + p.outputs, p.units)
      .Block({first, first + p.outputs}, {0, p.units});
}

// A padded row for each direction and sequence. Cache lines are not shared between rows.
template <class T>
class States {
 public:
  States(Arena& arena, const Plan& plan, int64_t width)
      : count_(plan.sequences_.count),
        stride_(RoundUp(width, 64 / sizeof(T))),
        data_(arena.Take<T>(plan.p_.directions * count_, stride_)) {}

  int64_t stride() const { return stride_; }
  T* Row(const Task& task, int64_t rank) const {
    return data_ + (task.direction * count_ + rank) * stride_;
  }

  // Copies a task's part from or to one index of a series. An absent series reads as zeros.
  void Read(const Task& task, Range columns, const Series& series, int64_t index) const {
    if (series) {
      Pack<T>::Copy(Stored(task.ranks, columns, series, index),
                    {Row(task, task.ranks.begin) + columns.begin, stride_});
      return;
    }
    for (int64_t rank = task.ranks.begin; rank < task.ranks.end; ++rank) Zero(task, rank, columns);
  }
  void Write(const Task& task, Range ranks, Range columns, const Series& series,
             int64_t index) const {
    if (!series) return;
    Pack<T>::CopyBack({Row(task, ranks.begin) + columns.begin, stride_},
                      Stored(ranks, columns, series, index), Update::kOverwrite);
  }
  void Zero(const Task& task, int64_t rank, Range columns) const {
    Fill(Row(task, rank) + columns.begin, Padded<T>(columns.size()), T{0});
  }

  static StoredRows Stored(Range ranks, Range columns, const Series& series, int64_t index) {
    StoredRows all = ListedRows(series.type, ranks.end, columns.end, series.starts);
    all.offset_bytes = index * series.stride_bytes + series.offset_bytes;
    return all.Block(ranks, columns);
  }

 private:
  int64_t count_, stride_;
  T* data_;
};

// The format for a layer's matrices, which multiply up to `rows` rows of `precision` at a time.
template <class T>
PanelFormat<T> FormatFor(const Plan& plan, int64_t rows, Type precision) {
  constexpr int64_t kTooFewToSplit = 4;  // AMX takes as long for one row as for 16.
  const RnnProblem& p = plan.p_;
  bool is_narrow = true;
  for (int64_t i = 0; i < p.layers * p.directions * kParts; ++i) {
    const Tensor& part = p.parts[i].tensor;
    if (i % kParts < kInputBias && part && part.type != Type::kBfloat16) is_narrow = false;
  }
  const bool gains = precision == Type::kBfloat16 || plan.sequences_.count > kTooFewToSplit;
  return PanelFormat<T>(rows, precision, is_narrow && gains ? Type::kBfloat16 : p.precision);
}

// Packed weights for each direction and part.
template <class T>
class PanelStore {
 public:
  PanelStore(Arena& arena, const Plan& plan, int64_t depth, int64_t columns)
      : parts_(plan.partition_.parts),
        size_(depth * columns),
        data_(arena.Take<T>(plan.p_.directions * parts_, size_)) {}

  Panels<T> For(const Task& task, const PanelFormat<T>& format, int64_t depth,
                int64_t width) const {
    return {format, data_ + (task.direction * parts_ + task.part) * size_, depth, width};
  }

 private:
  int64_t parts_, size_;
  T* data_;
};

}  // namespace jax_ext::JAX_EXT_ISA

// The gradients of one layer's gates at every token, and their products with what fed the gates.
#pragma once

#include "jaxlib_ext/cpu/matmul/large.h"
#include "jaxlib_ext/cpu/rnn/loop.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
class GateGradients : Plan {
 public:
  GateGradients(Arena& arena, const Plan& plan)
      : Plan(plan),
        gate_rows_(p_.traits.gates * p_.units),
        width_(StageOffset(0) + gate_rows_ +
               (p_.traits.second_stage == SecondStage::kProjection ? p_.outputs : 0)),
        sums_(arena, plan, width_),
        planes_(arena.Take<T>(p_.directions * sequences_.tokens, stride())),
        total_(arena.Take<T>(stride())),
        token_tables_(arena.Take<char*>(2 + 2 * p_.directions, sequences_.tokens)),
        weight_tables_(arena.Take<char*>(2 * p_.directions, gate_rows_)) {}

  int64_t width() const { return width_; }
  int64_t stride() const { return sums_.stride(); }
  T* Planes(const Task& task, int64_t rank, int64_t time) const {
    return planes_ +
           (task.direction * sequences_.tokens + sequences_.first_token[time] + rank) * stride();
  }
  // Where the gradient of a stage's product starts among the planes.
  int64_t StageOffset(int stage) const {
    if (stage == 1) return p_.traits.first_stage_gates() * p_.units;
    return p_.traits.splits_last_gate ? p_.units : 0;
  }
  // Each sequence's planes summed over time, for the biases.
  const States<T>& sums() const { return sums_; }

  // Forms the gradients of the layer's input and weights, where they are wanted.
  void FormInputAndWeightGradients(int64_t layer, const Series& input, const Series& saved,
                                   const Series& d_input, const Team& team) const {
    const int64_t tokens = sequences_.tokens, width = p_.InputWidth(layer);
    char **token_table = token_tables_, **weight_table = weight_tables_;
    const auto token_rows = [&](const Series& series, int64_t columns) {
      sequences_.ListTokens(series, token_table);
      token_table += tokens;
      return ListedRows(series.type, tokens, columns, token_table - tokens);
    };
    // W_ih's rows in the order of the planes.
    const auto input_rows = [&](const Slice& part) {
      const StoredRows matrix = WeightRows(part, gate_rows_, width);
      for (int64_t row = 0; row < gate_rows_; ++row)
        weight_table[(row + StageOffset(0)) % gate_rows_] = matrix[row];
      weight_table += gate_rows_;
      return ListedRows(part.type, gate_rows_, width, weight_table - gate_rows_);
    };
    const StoredRows inputs = token_rows(input, width);
    const StoredRows d_inputs = d_input ? token_rows(d_input, width) : StoredRows{};
    const Update update = sequences_.first_use ? Update::kOverwrite : Update::kAdd;

    // One direction at a time, because both add to the input's gradient.
    for (int64_t direction = 0; direction < p_.directions; ++direction) {
      const auto planes = [&](int64_t first, int64_t columns) {
        return AsStored<T>({planes_ + direction * tokens * stride() + first, stride()}, tokens,
                           columns);
      };
      const Slice* gradients = sequences_.Gradients(layer, direction);
      const Series record = saved.From(p_.RecordOffset(layer, direction));
      LargeProduct products[4];
      int count = 0;
      if (gradients[kInput].data) {
        products[count++] = {planes(0, gate_rows_), true, inputs, input_rows(gradients[kInput]),
                             update};
      }
      if (gradients[kHidden].data) {
        const int64_t first_rows = p_.traits.first_stage_gates() * p_.units;
        products[count++] = {planes(StageOffset(0), first_rows), true,
                             token_rows(record.From(p_.PreviousOffset()), p_.outputs),
                             FirstMatrix(p_, gradients), update};
      }
      if (p_.traits.stages() == 2 && gradients[SecondPart(p_)].data) {
        products[count++] = {planes(StageOffset(1), p_.outputs), true,
                             token_rows(record.From(p_.PassedOffset()), p_.units),
                             SecondMatrix(p_, gradients), update};
      }
      // As a task, so that denormals are treated as everywhere else.
      if (gradients[kInputBias].data || gradients[kHiddenBias].data) {
        team.Run(1, 1, 1, [&](int, int64_t, int64_t) { SumBiases(direction, gradients, update); });
      }
      if (d_input) {
        products[count++] = {planes(0, gate_rows_), false,
                             input_rows(sequences_.Weights(layer, direction)[kInput]), d_inputs,
                             direction == 0 ? Update::kOverwrite : Update::kAdd};
      }
      MultiplyLarge<T>(products, count, team, p_.precision);
    }
  }

 private:
  void SumBiases(int64_t direction, const Slice* gradients, Update update) const {
    Fill(total_, stride(), T{0});
    for (int64_t rank = 0; rank < sequences_.count; ++rank) {
      const T* sums = sums_.Row({0, direction}, rank);
      for (int64_t i = 0; i < width_; ++i) total_[i] += sums[i];
    }
    const auto write = [&](Part part, int64_t row, int64_t plane) {
      if (!gradients[part].data) return;
      T& bias = reinterpret_cast<T*>(gradients[part].data)[row];
      bias = update == Update::kAdd ? bias + total_[plane] : total_[plane];
    };
    for (int64_t row = 0; row < gate_rows_; ++row) {
      const int64_t plane = row + StageOffset(0);
      write(kInputBias, row, plane < gate_rows_ ? plane : plane - gate_rows_);
      write(kHiddenBias, row, plane);
    }
  }

  const int64_t gate_rows_, width_;
  const States<T> sums_;
  T *const planes_, *const total_;
  char **const token_tables_, **const weight_tables_;
};

}  // namespace jax_ext::JAX_EXT_ISA

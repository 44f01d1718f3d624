#include "jaxlib_ext/cpu/rnn/operations.h"

#include <cstring>

#include "jaxlib_ext/cpu/instruction_set.h"
#include "jaxlib_ext/cpu/rnn/cells/all.h"

namespace jax_ext {
namespace {

// These keep the weights' count, and every product of sizes, far from overflow.
constexpr int64_t kMaxWidth = 1 << 22, kMaxLayers = 1 << 12;

void ReadCell(const Call& call, RnnProblem& p) {
  const auto wanted = call.Attribute<std::string_view>("cell");
  int index = 0;
  EachCell([&](const char* name, auto cell) {
    if (wanted == name) p.cell = index, p.traits = cell.kTraits;
    ++index;
  });
  Check(p.traits.gates > 0, "cell: expected the name of a cell that this jaxlib_ext has");
}

void CheckStates(const RnnProblem& p, const Tensor& h, const Tensor& c, Broadcast broadcast) {
  CheckShape(h, p.batch, {p.layers * p.directions, p.rows, p.outputs}, broadcast);
  CheckShape(c, p.batch, {p.layers * p.directions, p.rows, p.units}, broadcast);
  CheckFloating(h, p.compute);
  CheckFloating(c, p.compute);
  Check(p.traits.has_memory || !c, "the cell has no second state");
}

void CheckSteps(const RnnProblem& p, const Tensor& tensor, int64_t width, Broadcast broadcast) {
  CheckShape(tensor, p.batch, {p.rows, p.steps, width}, broadcast);
  CheckFloating(tensor, p.compute);
}

RnnProblem ReadProblem(Call& call) {
  RnnProblem p{};
  ReadCell(call, p);
  p.x = call.Operand("x");
  p.weights = call.Operand("weights");
  p.h_0 = call.OptionalOperand("h_0");
  p.c_0 = call.OptionalOperand("c_0");
  p.lengths = call.OptionalOperand("lengths");
  p.resets = call.OptionalOperand("resets");
  p.batch = call.LeadingAxes(p.x.rank - 3);
  const int64_t* dims = p.x.dims + p.batch.rank;
  p.rows = dims[0], p.steps = dims[1], p.inputs = dims[2];
  p.compute = p.x.type == Type::kFloat64 ? Type::kFloat64 : Type::kFloat32;

  // These describe the model, and so the weights' layout. The data's sizes come from its buffers.
  p.layers = call.Attribute<int64_t>("layers");
  p.directions = call.Attribute<bool>("bidirectional") ? 2 : 1;
  p.reverse = call.Attribute<bool>("reverse");
  p.has_biases = call.Attribute<bool>("biases");
  p.units = p.outputs = call.Attribute<int64_t>("units");
  if (p.traits.second_stage == SecondStage::kProjection) {
    p.outputs = call.Attribute<int64_t>("projection");
  }
  Check(p.layers >= 1 && p.layers <= kMaxLayers, "layers: expected 1 to 4,096");
  Check(Min(p.units, p.outputs) >= 1 && Max(p.inputs, Max(p.units, p.outputs)) <= kMaxWidth,
        "units, projection, x: expected at least one unit, and widths of at most 4,194,304");

  CheckSteps(p, p.x, p.inputs, Broadcast::kBatchAxes);
  CheckShape(p.weights, p.batch, {p.WeightCount()}, Broadcast::kBatchAxes);
  CheckFloating(p.weights, p.compute);
  CheckStates(p, p.h_0, p.c_0, Broadcast::kBatchAxes);
  CheckShape(p.lengths, p.batch, {p.rows}, Broadcast::kBatchAxes);
  CheckType(p.lengths, {Type::kInt32});
  CheckShape(p.resets, p.batch, {p.rows, p.steps}, Broadcast::kBatchAxes);
  CheckType(p.resets, {Type::kBool});
  return p;
}

// Runs each stretch of batch elements that share their weights, and those weights' gradient.
void EachGroup(const RnnProblem& p, decltype(Kernels::rnn_forward) kernel, const Team& team) {
  if (p.batch.size == 0 || p.rows == 0) {
    if (p.d_weights.Bytes() > 0) std::memset(p.d_weights.data, 0, p.d_weights.Bytes());
    return;
  }
  int64_t size = 1;
  for (int axis = p.batch.rank - 1; axis >= 0; --axis) {
    if (p.weights.dims[axis] != 1 || (p.d_weights && p.d_weights.dims[axis] != 1)) break;
    size *= p.batch.dims[axis];
  }
  const char* last_gradient = nullptr;
  for (int64_t first = 0; first < p.batch.size; first += size) {
    const char* gradient = p.d_weights.Select(p.batch, first).data;
    const bool first_use = first == 0 || gradient > last_gradient;
    if (first_use) last_gradient = gradient;
    Sequences sequences(p, {first, first + size}, first_use);
    kernel(p, sequences, team);
  }
}

}  // namespace

void RnnForward(Call& call, const Team& team) {
  RnnProblem p = ReadProblem(call);
  p.y = call.Result("y");
  p.h_n = call.OptionalResult("h_n");
  p.c_n = call.OptionalResult("c_n");
  p.saved = call.OptionalResult("saved");
  call.CheckAllTaken();
  CheckSteps(p, p.y, p.directions * p.outputs, Broadcast::kNone);
  CheckStates(p, p.h_n, p.c_n, Broadcast::kNone);
  CheckSteps(p, p.saved, p.SavedWidth(), Broadcast::kNone);
  CheckType(p.saved, {p.compute});
  EachGroup(p, SelectedKernels(p.compute).rnn_forward, team);
}

void RnnBackward(Call& call, const Team& team) {
  RnnProblem p = ReadProblem(call);
  p.saved = call.Operand("saved");
  p.d_y = call.OptionalOperand("d_y");
  p.d_h_n = call.OptionalOperand("d_h_n");
  p.d_c_n = call.OptionalOperand("d_c_n");
  p.d_x = call.OptionalResult("d_x");
  p.d_h_0 = call.OptionalResult("d_h_0");
  p.d_c_0 = call.OptionalResult("d_c_0");
  p.d_weights = call.OptionalResult("d_weights");
  call.CheckAllTaken();
  CheckSteps(p, p.saved, p.SavedWidth(), Broadcast::kBatchAxes);
  CheckSteps(p, p.d_y, p.directions * p.outputs, Broadcast::kBatchAxes);
  CheckStates(p, p.d_h_n, p.d_c_n, Broadcast::kBatchAxes);
  CheckSteps(p, p.d_x, p.inputs, Broadcast::kNone);
  CheckStates(p, p.d_h_0, p.d_c_0, Broadcast::kNone);
  CheckShape(p.d_weights, p.batch, {p.WeightCount()}, Broadcast::kBatchAxes);
  for (const Tensor& sums : {p.saved, p.d_x, p.d_weights}) CheckType(sums, {p.compute});
  EachGroup(p, SelectedKernels(p.compute).rnn_backward, team);
}

}  // namespace jax_ext

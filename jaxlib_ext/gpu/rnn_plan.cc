#include "jaxlib_ext/gpu/rnn_plan.h"

#include <limits>

namespace jax_ext::gpu {
namespace {

Type TypeOf(Element element) {
  constexpr Type kTypes[] = {Type::kFloat32, Type::kFloat64, Type::kFloat16, Type::kBfloat16};
  return kTypes[static_cast<int>(element)];
}

Tensor Checked(const RnnPlan& plan, Tensor tensor, std::initializer_list<int64_t> shape) {
  CheckShape(tensor, Batch{}, shape, Broadcast::kNone);
  CheckType(tensor, {TypeOf(plan.model.element)});
  return tensor;
}

Tensor Steps(const RnnPlan& plan, Tensor tensor, int64_t width) {
  return Checked(plan, tensor, {plan.rows, plan.steps, width});
}

Tensor Hidden(const RnnPlan& plan, Tensor tensor) {
  return Checked(plan, tensor, {plan.States(), plan.rows, plan.model.outputs()});
}

Tensor Memory(const RnnPlan& plan, Tensor tensor) {
  Check(!tensor || plan.model.cell == Cell::kLstm, "the cell has no second state");
  return Checked(plan, tensor, {plan.States(), plan.rows, plan.model.units});
}

RnnPlan ReadOperands(Call& call) {
  const auto bytes = call.Attribute<xla::ffi::Span<const uint8_t>>("descriptor");
  RnnPlan plan{Unpack({reinterpret_cast<const char*>(bytes.begin()), bytes.size()})};
  const Tensor x = call.Operand("x");
  CheckRank(x, 3);
  plan.rows = x.dims[0], plan.steps = x.dims[1];
  // The vendors describe states with 32-bit sizes and strides.
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  Check(plan.steps >= 1 && plan.steps <= kMost, "x: expected 1 to 2^31 - 1 steps");
  Check(plan.rows >= 1 && plan.rows <= kMost / (plan.States() * plan.model.units),
        "x: expected at least one sequence, and states of under 2^31 elements");
  plan.x = Steps(plan, x, plan.model.inputs);
  plan.weights = Checked(plan, call.Operand("weights"), {WeightCount(plan.model)});
  plan.h_0 = Hidden(plan, call.OptionalOperand("h_0"));
  plan.c_0 = Memory(plan, call.OptionalOperand("c_0"));
  plan.lengths = call.OptionalOperand("lengths");
  CheckShape(plan.lengths, Batch{}, {plan.rows}, Broadcast::kNone);
  CheckType(plan.lengths, {Type::kInt32});
  return plan;
}

}  // namespace

RnnPlan PlanForward(Call& call) {
  RnnPlan plan = ReadOperands(call);
  plan.y = Steps(plan, call.Result("y"), plan.OutputWidth());
  plan.h_n = Hidden(plan, call.OptionalResult("h_n"));
  plan.c_n = Memory(plan, call.OptionalResult("c_n"));
  call.CheckAllTaken();
  return plan;
}

RnnPlan PlanBackward(Call& call) {
  RnnPlan plan = ReadOperands(call);
  plan.d_y = Steps(plan, call.Operand("d_y"), plan.OutputWidth());
  plan.d_h_n = Hidden(plan, call.OptionalOperand("d_h_n"));
  plan.d_c_n = Memory(plan, call.OptionalOperand("d_c_n"));
  plan.d_x = Steps(plan, call.Result("d_x"), plan.model.inputs);
  plan.d_h_0 = Hidden(plan, call.OptionalResult("d_h_0"));
  plan.d_c_0 = Memory(plan, call.OptionalResult("d_c_0"));
  plan.d_weights = Checked(plan, call.OptionalResult("d_weights"), {WeightCount(plan.model)});
  call.CheckAllTaken();
  return plan;
}

int64_t WeightCount(const RnnDescriptor& model) {
  int64_t count = 0;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const int64_t columns = model.InputsOf(layer) + model.outputs() + (model.biases ? 2 : 0);
    count += model.units * (model.gates() * columns + model.projection);
  }
  return model.directions() * count;
}

}  // namespace jax_ext::gpu

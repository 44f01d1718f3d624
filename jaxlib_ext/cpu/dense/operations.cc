// The dense layer's target: it checks a call's buffers and runs the selected kernel.
#include "jaxlib_ext/cpu/dense/kernels.h"
#include "jaxlib_ext/cpu/runtime/targets.h"
#include "jaxlib_ext/ffi/prepared_buffers.h"

namespace jax_ext {
namespace {

void Dense(Call& call, const Team& team) {
  DenseProblem p{};
  const Tensor x = Required(call.Peek("x")), y = Required(call.Peek("y"));
  p.batch = call.LeadingAxes(x.rank - 2);
  CheckRank(y, x.rank);
  p.rows = x.dims[x.rank - 2];
  p.inputs = x.dims[x.rank - 1];
  p.outputs = y.dims[y.rank - 1];
  // An empty buffer can have any length along its other axes.
  Check(Max(p.inputs, p.outputs) <= int64_t{1} << 40, "x, y: expected widths of at most 2^40");

  p.format = ReadPreparedFormat(call);
  const int64_t panels = PreparedPanels(p.outputs);
  const Shape in_groups = {panels, p.format.Groups(p.inputs), kPreparedWidth};
  const Shape in_columns = {panels, kPreparedWidth};
  const PreparedBuffers weights =
      TakePrepared(call, p.format, {panels, p.format.Lines(p.inputs), p.format.LineElements()},
                   p.format.is_quantized() ? in_groups : in_columns);
  p.panels = weights.panels;
  p.scales = weights.scales;
  p.zero_points = weights.zero_points;
  p.x = Required(call.Operand("x", FloatingTypes(Type::kFloat32), {p.rows, p.inputs}));
  p.bias = call.Operand("bias", {Type::kFloat32}, {p.outputs});
  p.y = Required(call.Result("y", FloatingTypes(Type::kFloat32), {p.rows, p.outputs}));
  call.CheckAllTaken();
  if (p.batch.size > 0 && p.rows > 0 && p.outputs > 0) DenseForward(Type::kFloat32)(p, team);
}

const Registration<Dense> forward_target("jax_ext_dense_forward_v1");

}  // namespace
}  // namespace jax_ext

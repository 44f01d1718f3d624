#include "jaxlib_ext/rnn/buffers.h"

#include "jaxlib_ext/ffi/call.h"

namespace jax_ext {

void RnnBuffers::Take(Call& call, bool backward, Types types, bool time_major) {
  const int64_t major = time_major ? steps : rows, minor = time_major ? rows : steps;
  const Shape x_shape = {major, minor, inputs}, y_shape = {major, minor, OutputWidth()};
  const Shape h_shape = {StateCount(), rows, outputs}, c_shape = {StateCount(), rows, units};
  x = Required(call.Operand("x", types, x_shape));
  if (!in_parts) weights = Required(call.Operand("weights", types, {WeightCount()}));
  h_0 = call.Operand("h_0", types, h_shape);
  c_0 = call.Operand("c_0", types, c_shape);
  lengths = call.Operand("lengths", {Type::kInt32}, {rows});
  if (backward) {
    d_y = call.Operand("d_y", types, y_shape);
    d_h_n = call.Operand("d_h_n", types, h_shape);
    d_c_n = call.Operand("d_c_n", types, c_shape);
    d_x = call.Result("d_x", types, x_shape);
    d_h_0 = call.Result("d_h_0", types, h_shape);
    d_c_0 = call.Result("d_c_0", types, c_shape);
    if (!in_parts)
      d_weights = call.Result("d_weights", types, {WeightCount()}, Broadcast::kBatchAxes);
  } else {
    y = Required(call.Result("y", types, y_shape));
    h_n = call.Result("h_n", types, h_shape);
    c_n = call.Result("c_n", types, c_shape);
  }
  Check(traits.has_memory || !(c_0 || c_n || d_c_n || d_c_0), "the cell has no second state");
}

}  // namespace jax_ext

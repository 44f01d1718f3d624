// One recurrent call on a GPU, checked: the model, the sizes and the buffers. No vendor appears
// here.
#pragma once

#include <cstdint>

#include "jaxlib_ext/common/call.h"
#include "jaxlib_ext/gpu/rnn_descriptor.h"

namespace jax_ext::gpu {

// Tensors are named as in jax_ext/_src/recurrent/problem.py. Their data is on the device.
struct RnnPlan {
  RnnDescriptor model;
  int64_t rows, steps;
  Tensor x, weights, h_0, c_0, lengths;
  Tensor y, h_n, c_n;
  Tensor d_y, d_h_n, d_c_n, d_x, d_weights, d_h_0, d_c_0;

  int64_t OutputWidth() const { return model.directions() * model.outputs(); }
  int64_t States() const { return model.layers * model.directions(); }
};

// These throw std::invalid_argument.
RnnPlan PlanForward(Call& call);
RnnPlan PlanBackward(Call& call);

int64_t WeightCount(const RnnDescriptor& model);

}  // namespace jax_ext::gpu

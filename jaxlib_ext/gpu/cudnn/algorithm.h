// When cuDNN's persistent algorithms pay. The conditions are PyTorch's, from get_algo in
// aten/src/ATen/native/cudnn/RNN.cpp. They also need biases, which PyTorch always passes.
#pragma once

#include "jaxlib_ext/gpu/rnn/vendor.h"

namespace jax_ext::gpu {

struct Processor {
  int major, minor, multiprocessors;
};

Algorithm FastestAlgorithm(const RnnPlan& plan, bool training, const Processor& processor);

}  // namespace jax_ext::gpu

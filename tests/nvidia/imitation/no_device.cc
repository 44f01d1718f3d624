// Lets the real cuDNN check our calls with no GPU. The linker's --wrap sends these functions here.
//
// A made-up handle is unsupported, which is why pyproject.toml pins cuDNN for these tests. It is
// enough for every check of arguments, and a call that gets beyond those fails when it first needs
// CUDA.
#include <cudnn.h>

#include "tests/nvidia/imitation/state.h"

namespace {

cudnnStatus_t Accepted(const std::string& what, cudnnStatus_t status) {
  if (status != CUDNN_STATUS_EXECUTION_FAILED_CUDART) return status;
  imitation::State::Get().Add(what, 1);
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t* handle) {
  int32_t* words = new int32_t[1 << 18]();
  words[7] = 132;   // It divides its work by this, before it finds that there is no device.
  words[27] = 900;  // The compute capability, which the persistent algorithms and bfloat16 ask for.
  *handle = reinterpret_cast<cudnnHandle_t>(words);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

decltype(cudnnGetRNNTempSpaceSizes) __real_cudnnGetRNNTempSpaceSizes;
decltype(cudnnRNNForward) __real_cudnnRNNForward;

cudnnStatus_t __wrap_cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                               cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                               size_t* work, size_t* reserve) {
  const auto status = __real_cudnnGetRNNTempSpaceSizes(handle, rnn, mode, x, work, reserve);
  imitation::State::Get().Add("reserve bytes", *reserve);
  return Accepted("sizes", status);
}

cudnnStatus_t __wrap_cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                     cudnnForwardMode_t mode, const int32_t* lengths,
                                     cudnnRNNDataDescriptor_t x_shape, const void* x,
                                     cudnnRNNDataDescriptor_t y_shape, void* y,
                                     cudnnTensorDescriptor_t h_shape, const void* h_0, void* h_n,
                                     cudnnTensorDescriptor_t c_shape, const void* c_0, void* c_n,
                                     size_t weight_bytes, const void* weights, size_t work_bytes,
                                     void* work, size_t reserve_bytes, void* reserve) {
  cudnnRNNAlgo_t algorithm{};
  cudnnGetRNNDescriptor_v8(rnn, &algorithm, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {});
  return Accepted(imitation::PassName(algorithm, mode == CUDNN_FWD_MODE_TRAINING),
                  __real_cudnnRNNForward(handle, rnn, mode, lengths, x_shape, x, y_shape, y,
                                         h_shape, h_0, h_n, c_shape, c_0, c_n, weight_bytes,
                                         weights, work_bytes, work, reserve_bytes, reserve));
}

}  // extern "C"

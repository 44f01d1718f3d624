// The recurrent layers on cuDNN 9. Its weights' layout is the flat format's.
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <stdexcept>

#include "jaxlib_ext/gpu/resources.h"
#include "jaxlib_ext/gpu/vendor.h"

#define JAX_EXT_CALL(function, ...) CheckStatus(function(__VA_ARGS__), #function)

namespace jax_ext::gpu {
namespace {

void CheckStatus(cudaError_t status, const char* function) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(function) + " failed: " + cudaGetErrorString(status));
}

void CheckStatus(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = "";
  cudnnGetLastErrorString(detail, sizeof(detail));
  throw std::runtime_error(std::string(function) + " failed with " + cudnnGetErrorString(status) +
                           (*detail ? ": " : "") + detail);
}

using RnnDescription = Owned<cudnnRNNDescriptor_t, cudnnDestroyRNNDescriptor>;
using StepsDescription = Owned<cudnnRNNDataDescriptor_t, cudnnDestroyRNNDataDescriptor>;
using TensorDescription = Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;

int CurrentDevice() {
  int device = 0;
  JAX_EXT_CALL(cudaGetDevice, &device);
  return device;
}

cudnnHandle_t CreateHandle(Stream stream) {
  cudnnHandle_t handle = nullptr;
  JAX_EXT_CALL(cudnnCreate, &handle);
  Owned<cudnnHandle_t, cudnnDestroy> owned(handle);
  JAX_EXT_CALL(cudnnSetStream, handle, static_cast<cudaStream_t>(stream));
  return owned.release();
}

cudnnDataType_t DataType(const RnnDescriptor& model) {
  constexpr cudnnDataType_t kTypes[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF,
                                        CUDNN_DATA_BFLOAT16};
  return kTypes[static_cast<int>(model.element)];
}

cudnnMathType_t MathType(const RnnDescriptor& model) {
  if (model.element == Element::kFloat16 || model.element == Element::kBfloat16) {
    return CUDNN_TENSOR_OP_MATH;
  }
  return model.element == Element::kFloat32 && !model.allow_tf32 ? CUDNN_FMA_MATH
                                                                 : CUDNN_DEFAULT_MATH;
}

RnnDescription DescribeRnn(const RnnDescriptor& model) {
  constexpr cudnnRNNMode_t kCells[] = {CUDNN_RNN_RELU, CUDNN_RNN_TANH, CUDNN_LSTM, CUDNN_GRU};
  cudnnRNNDescriptor_t created = nullptr;
  JAX_EXT_CALL(cudnnCreateRNNDescriptor, &created);
  RnnDescription description(created);
  // With no projection, cuDNN wants the hidden size in its place. Dropout is done in JAX.
  JAX_EXT_CALL(cudnnSetRNNDescriptor_v8, created, CUDNN_RNN_ALGO_STANDARD,
               kCells[static_cast<int>(model.cell)],
               model.biases ? CUDNN_RNN_DOUBLE_BIAS : CUDNN_RNN_NO_BIAS,
               model.bidirectional ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT,
               DataType(model),
               model.element == Element::kFloat64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT,
               MathType(model), model.inputs, model.units, model.outputs(), model.layers,
               /*dropoutDesc=*/nullptr, CUDNN_RNN_PADDED_IO_ENABLED);
  return description;
}

StepsDescription DescribeSteps(const RnnPlan& plan, const Lengths& lengths, int64_t width) {
  static double zero = 0;  // Its bits are a zero of every type.
  cudnnRNNDataDescriptor_t created = nullptr;
  JAX_EXT_CALL(cudnnCreateRNNDataDescriptor, &created);
  StepsDescription description(created);
  JAX_EXT_CALL(cudnnSetRNNDataDescriptor, created, DataType(plan.model),
               CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED, plan.steps, plan.rows, width,
               lengths.on_host.data(), &zero);
  return description;
}

TensorDescription EmptyTensorDescription() {
  cudnnTensorDescriptor_t created = nullptr;
  JAX_EXT_CALL(cudnnCreateTensorDescriptor, &created);
  return TensorDescription(created);
}

TensorDescription DescribeState(const RnnPlan& plan, int width) {
  const int sizes[] = {static_cast<int>(plan.States()), static_cast<int>(plan.rows), width};
  const int strides[] = {sizes[1] * width, width, 1};
  TensorDescription description = EmptyTensorDescription();
  JAX_EXT_CALL(cudnnSetTensorNdDescriptor, description.get(), DataType(plan.model), 3, sizes,
               strides);
  return description;
}

cudnnForwardMode_t Mode(bool training) {
  return training ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE;
}

class Cudnn : public VendorRnn {
 public:
  Cudnn(const RnnPlan& plan, const Lengths& lengths, Stream stream)
      : plan_(plan),
        lengths_(lengths.on_device),
        handle_(CurrentDevice(), stream, CreateHandle),
        rnn_(DescribeRnn(plan.model)),
        x_(DescribeSteps(plan, lengths, plan.model.inputs)),
        y_(DescribeSteps(plan, lengths, plan.OutputWidth())),
        h_(DescribeState(plan, plan.model.outputs())),
        c_(DescribeState(plan, plan.model.units)) {}

  uint64_t WeightBytes() override {
    size_t bytes = 0;
    JAX_EXT_CALL(cudnnGetRNNWeightSpaceSize, handle_.get(), rnn_.get(), &bytes);
    return bytes;
  }

  void CheckWeightOffsets() override {
    const RnnDescriptor& model = plan_.model;
    const TensorDescription matrix_shape = EmptyTensorDescription();
    const TensorDescription bias_shape = EmptyTensorDescription();
    const int64_t gates = model.gates(), element = SizeOf(plan_.weights.type);
    const int64_t bias_count = model.biases ? plan_.States() * 2 * gates * model.units : 0;
    const char* next_matrix = plan_.weights.data;
    const char* next_bias = next_matrix + plan_.weights.Bytes() - bias_count * element;
    for (int64_t index = 0; index < plan_.States(); ++index) {
      // The input's gates, the recurrent ones, and then the projection.
      for (int64_t part = 0; part < 2 * gates + (model.projection > 0); ++part) {
        void *matrix = nullptr, *bias = nullptr;
        JAX_EXT_CALL(cudnnGetRNNWeightParams, handle_.get(), rnn_.get(), index,
                     plan_.weights.Bytes(), plan_.weights.data, part, matrix_shape.get(), &matrix,
                     bias_shape.get(), &bias);
        const bool has_bias = model.biases && part < 2 * gates;
        CheckOffset(matrix == next_matrix && (!has_bias || bias == next_bias), index, part);
        const int64_t columns =
            part < gates ? model.InputsOf(index / model.directions()) : model.outputs();
        next_matrix += model.units * columns * element;
        next_bias += has_bias ? model.units * element : 0;
      }
    }
  }

  Spaces SpaceSizes(bool training) override {
    size_t work = 0, reserve = 0;
    JAX_EXT_CALL(cudnnGetRNNTempSpaceSizes, handle_.get(), rnn_.get(), Mode(training), x_.get(),
                 &work, &reserve);
    return {{nullptr, work}, {nullptr, reserve}};
  }

  void Forward(bool training, void* y, const Spaces& spaces) override {
    const RnnPlan& p = plan_;
    JAX_EXT_CALL(cudnnRNNForward, handle_.get(), rnn_.get(), Mode(training), lengths_, x_.get(),
                 p.x.data, y_.get(), y, h_.get(), p.h_0.data, p.h_n.data, c_.get(), p.c_0.data,
                 p.c_n.data, p.weights.Bytes(), p.weights.data, spaces.work.bytes, spaces.work.data,
                 spaces.reserve.bytes, spaces.reserve.data);
  }

  void BackwardData(const void* y, const Spaces& spaces) override {
    const RnnPlan& p = plan_;
    JAX_EXT_CALL(cudnnRNNBackwardData_v8, handle_.get(), rnn_.get(), lengths_, y_.get(), y,
                 p.d_y.data, x_.get(), p.d_x.data, h_.get(), p.h_0.data, p.d_h_n.data, p.d_h_0.data,
                 c_.get(), p.c_0.data, p.d_c_n.data, p.d_c_0.data, p.weights.Bytes(),
                 p.weights.data, spaces.work.bytes, spaces.work.data, spaces.reserve.bytes,
                 spaces.reserve.data);
  }

  void BackwardWeights(const void* y, const Spaces& spaces) override {
    const RnnPlan& p = plan_;
    JAX_EXT_CALL(cudnnRNNBackwardWeights_v8, handle_.get(), rnn_.get(), CUDNN_WGRAD_MODE_ADD,
                 lengths_, x_.get(), p.x.data, h_.get(), p.h_0.data, y_.get(), y,
                 p.d_weights.Bytes(), p.d_weights.data, spaces.work.bytes, spaces.work.data,
                 spaces.reserve.bytes, spaces.reserve.data);
  }

 private:
  const RnnPlan& plan_;
  const int32_t* lengths_;
  Borrowed<cudnnHandle_t> handle_;
  RnnDescription rnn_;
  StepsDescription x_, y_;
  TensorDescription h_, c_;
};

}  // namespace

std::unique_ptr<VendorRnn> OpenRnn(const RnnPlan& plan, const Lengths& lengths, Stream stream) {
  if (plan.model.element == Element::kBfloat16 && cudnnGetVersion() < 91300) {
    throw std::runtime_error("bfloat16 needs cuDNN 9.13 or later, and this is " + VendorVersion());
  }
  return std::make_unique<Cudnn>(plan, lengths, stream);
}

std::string VendorName() { return "cudnn"; }

std::string VendorVersion() {
  const size_t version = cudnnGetVersion();
  return DottedVersion(version / 10000, version / 100 % 100, version % 100);
}

void CopyToHost(void* host, const void* device, uint64_t bytes, Stream stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  JAX_EXT_CALL(cudaMemcpyAsync, host, device, bytes, cudaMemcpyDeviceToHost, queue);
  JAX_EXT_CALL(cudaStreamSynchronize, queue);
}

// CUDA stages pageable memory before it returns, so this need not wait for the stream.
void CopyToDevice(void* device, const void* host, uint64_t bytes, Stream stream) {
  JAX_EXT_CALL(cudaMemcpyAsync, device, host, bytes, cudaMemcpyHostToDevice,
               static_cast<cudaStream_t>(stream));
}

void FillWithZeros(void* device, uint64_t bytes, Stream stream) {
  JAX_EXT_CALL(cudaMemsetAsync, device, 0, bytes, static_cast<cudaStream_t>(stream));
}

}  // namespace jax_ext::gpu

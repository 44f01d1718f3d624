// The cuDNN calls that the handler makes, on the CPU. It holds the caller to the documented
// contract, and leaves NaN wherever that promises nothing.
#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>

#include "tests/nvidia/imitation/network.h"
#include "tests/nvidia/imitation/state.h"

using imitation::Model;
using imitation::State;
using imitation::Tape;

struct cudnnContext {
  cudaStream_t stream = nullptr;
  // The last training pass, how many of its three calls are done, and the reserve that they share.
  std::unique_ptr<imitation::Network> pass;
  int calls_done = 0;
  const void* reserve = nullptr;
};
struct cudnnRNNStruct {
  Model model{};
  cudnnDataType_t type{};
};
struct cudnnRNNDataStruct {
  cudnnDataType_t type{};
  int steps = 0, width = 0;
  std::vector<int> lengths;
};
struct cudnnTensorStruct {
  cudnnDataType_t type{};
  std::vector<int> sizes, strides;
};

namespace {

thread_local const char* last_error = "";

cudnnStatus_t Fail(cudnnStatus_t status, const char* why) {
  last_error = why;
  return status;
}

#define MAY_FAIL()                         \
  if (State::Get().Fails(__func__))        \
  return Fail(CUDNN_STATUS_INTERNAL_ERROR, \
              "an injected "               \
              "failure")
#define REQUIRE(condition) \
  if (!(condition)) return Fail(CUDNN_STATUS_BAD_PARAM, #condition)

template <class T>
cudnnStatus_t Create(const char* kind, T** object) {
  *object = new T;
  State::Get().Add(kind, 1);
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t Destroy(const char* kind, T* object) {
  delete object;
  State::Get().Add(kind, -1);
  return CUDNN_STATUS_SUCCESS;
}

int64_t SizeOf(cudnnDataType_t type) {
  return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
}

double Load(cudnnDataType_t type, const void* array, int64_t i) {
  if (!array) return 0;
  if (type == CUDNN_DATA_DOUBLE) return static_cast<const double*>(array)[i];
  if (type == CUDNN_DATA_FLOAT) return static_cast<const float*>(array)[i];
  if (type == CUDNN_DATA_HALF) return static_cast<const _Float16*>(array)[i];
  const uint32_t bits = uint32_t{static_cast<const uint16_t*>(array)[i]} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

void Store(cudnnDataType_t type, void* array, int64_t i, double value) {
  if (!array) return;
  if (type == CUDNN_DATA_DOUBLE) static_cast<double*>(array)[i] = value;
  if (type == CUDNN_DATA_FLOAT) static_cast<float*>(array)[i] = value;
  if (type == CUDNN_DATA_HALF) static_cast<_Float16*>(array)[i] = value;
  if (type != CUDNN_DATA_BFLOAT16) return;
  const float narrow = value;
  uint32_t bits;
  std::memcpy(&bits, &narrow, sizeof(bits));
  static_cast<uint16_t*>(array)[i] = std::isnan(value) ? 0x7FC0 : (bits + 0x8000) >> 16;
}

// An index one past the last gives the end of the matrices, and that of the biases.
imitation::Place PlaceOf(const Model& model, int64_t index, int64_t part) {
  int64_t matrix = 0, matrices = 0;
  for (int64_t i = 0; i < model.layers * model.directions; ++i) {
    for (int64_t p = 0; p < model.parts(); ++p) {
      matrices += model.Rows(p) * model.Columns(i, p);
      if (i < index || (i == index && p < part)) matrix = matrices;
    }
  }
  const bool has_bias = model.biases && part < 2 * model.gates();
  return {matrix, has_bias ? matrices + (index * 2 * model.gates() + part) * model.units : -1};
}

size_t WeightBytes(const cudnnRNNStruct& rnn) {
  const auto end = PlaceOf(rnn.model, rnn.model.layers * rnn.model.directions, 0);
  return std::max(end.matrix, end.bias) * SizeOf(rnn.type);
}

// As in cuDNN, the sizes depend on the lengths and are not round.
size_t SpaceBytes(const cudnnRNNStruct& rnn, const cudnnRNNDataStruct& x, int planes) {
  size_t tokens = 0;
  for (int length : x.lengths) tokens += length;
  const size_t beyond_32_bits = State::Get().fault == "huge spaces" ? size_t{5} << 32 : 0;
  return tokens * rnn.model.units * planes * SizeOf(rnn.type) + 259 + beyond_32_bits;
}
constexpr int kInferenceWork = 2, kTrainingWork = 3, kReserve = 5;

// The arguments that all three passes take.
struct Pass {
  cudnnHandle_t handle;
  const cudnnRNNStruct& rnn;
  const int32_t* lengths;
  const cudnnRNNDataStruct &x, &y;
  const cudnnTensorStruct& h;
  size_t weight_bytes, work_bytes;
  void* work;
  size_t reserve_bytes;
  void* reserve;

  int64_t rows() const { return x.lengths.size(); }
  int64_t states() const { return rnn.model.layers * rnn.model.directions * rows(); }
  bool IsPadding(int64_t token) const { return token % x.steps >= x.lengths[token / x.steps]; }

  bool Describes(const cudnnTensorStruct& state, int width) const {
    const int batch = rows(), count = states() / batch;
    return state.type == rnn.type && state.sizes == std::vector<int>{count, batch, width} &&
           state.strides == std::vector<int>{batch * width, width, 1};
  }

  // `calls_done` is how many training calls must have come before, or -1 in inference.
  cudnnStatus_t Begin(int calls_done) const {
    REQUIRE(handle->stream != nullptr);
    REQUIRE(x.type == rnn.type && y.type == rnn.type && x.width == rnn.model.inputs);
    REQUIRE(y.width == rnn.model.directions * rnn.model.outputs);
    REQUIRE(x.steps == y.steps && x.lengths == y.lengths);
    REQUIRE(lengths && std::equal(x.lengths.begin(), x.lengths.end(), lengths));
    REQUIRE(std::count(x.lengths.begin(), x.lengths.end(), 0) == 0);
    REQUIRE(Describes(h, rnn.model.outputs));
    REQUIRE(weight_bytes == WeightBytes(rnn));
    REQUIRE(work_bytes >= SpaceBytes(rnn, x, calls_done < 0 ? kInferenceWork : kTrainingWork));
    REQUIRE(imitation::IsAllocated(work, work_bytes));
    std::memset(work, 0xFF, work_bytes);
    if (calls_done < 0) return CUDNN_STATUS_SUCCESS;

    REQUIRE(reserve_bytes >= SpaceBytes(rnn, x, kReserve));
    REQUIRE(imitation::IsAllocated(reserve, reserve_bytes));
    if (calls_done > 0) {
      REQUIRE(handle->calls_done == calls_done && handle->reserve == reserve);
      const char* bytes = static_cast<const char*>(reserve);
      REQUIRE(size_t(std::count(bytes, bytes + reserve_bytes, calls_done)) == reserve_bytes);
    }
    handle->calls_done = calls_done + 1, handle->reserve = reserve;
    std::memset(reserve, handle->calls_done, reserve_bytes);
    return CUDNN_STATUS_SUCCESS;
  }

  // Whether an array still holds what the forward pass read or wrote, to within a rounding.
  bool Holds(const void* array, const Tape::Values& values, int64_t width = 0) const {
    for (size_t i = 0; i < values.size(); ++i) {
      if (width && IsPadding(i / width)) continue;
      const double wanted = handle->pass->tape.value(values[i]);
      if (std::abs(Load(rnn.type, array, i) - wanted) > 1e-6 + std::abs(wanted) / 128) return false;
    }
    return true;
  }
};

constexpr double kUndefined = std::numeric_limits<double>::quiet_NaN();

}  // namespace

size_t cudnnGetVersion() { return State::Get().fault == "old version" ? 91200 : CUDNN_VERSION; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM"
                                          : "CUDNN_STATUS_INTERNAL_ERROR";
}

void cudnnGetLastErrorString(char* message, size_t size) {
  std::snprintf(message, size, "%s", last_error);
}

#define CREATE_AND_DESTROY(Suffix, Type, kind)      \
  cudnnStatus_t cudnnCreate##Suffix(Type* object) { \
    MAY_FAIL();                                     \
    return Create(kind, object);                    \
  }                                                 \
  cudnnStatus_t cudnnDestroy##Suffix(Type object) { return Destroy(kind, object); }

CREATE_AND_DESTROY(, cudnnHandle_t, "handles")
CREATE_AND_DESTROY(RNNDescriptor, cudnnRNNDescriptor_t, "descriptors")
CREATE_AND_DESTROY(RNNDataDescriptor, cudnnRNNDataDescriptor_t, "descriptors")
CREATE_AND_DESTROY(TensorDescriptor, cudnnTensorDescriptor_t, "descriptors")

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  MAY_FAIL();
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t biases,
                                       cudnnDirectionMode_t directions, cudnnRNNInputMode_t input,
                                       cudnnDataType_t type, cudnnDataType_t sums,
                                       cudnnMathType_t math, int32_t inputs, int32_t units,
                                       int32_t outputs, int32_t layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  MAY_FAIL();
  REQUIRE(algorithm == CUDNN_RNN_ALGO_STANDARD && input == CUDNN_LINEAR_INPUT && !dropout);
  REQUIRE(biases == CUDNN_RNN_NO_BIAS || biases == CUDNN_RNN_DOUBLE_BIAS);
  REQUIRE(sums == (type == CUDNN_DATA_DOUBLE ? type : CUDNN_DATA_FLOAT));
  REQUIRE(inputs > 0 && outputs > 0 && outputs <= units &&
          (cell == CUDNN_LSTM || outputs == units));
  REQUIRE(flags == CUDNN_RNN_PADDED_IO_ENABLED);
  State::Get().Add(math == CUDNN_FMA_MATH ? "without tensor cores" : "with tensor cores", 1);
  const Model model{Model::Cell(cell), inputs, units, outputs, layers, directions + 1, biases != 0};
  *rnn = {model, type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int steps, int rows, int width,
                                        const int lengths[], void*) {
  MAY_FAIL();
  REQUIRE(layout == CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED);
  REQUIRE(steps > 0 && steps <= 65535 && rows > 0 && width > 0);
  for (int row = 0; row < rows; ++row) REQUIRE(lengths[row] >= 0 && lengths[row] <= steps);
  *data = {type, steps, width, {lengths, lengths + rows}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int sizes[], const int strides[]) {
  MAY_FAIL();
  *tensor = {type, {sizes, sizes + rank}, {strides, strides + rank}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* bytes) {
  MAY_FAIL();
  *bytes = WeightBytes(*rnn) + (State::Get().fault == "padded weights" ? 16 : 0);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t index,
                                      size_t bytes, const void* weights, int32_t part,
                                      cudnnTensorDescriptor_t, void** matrix,
                                      cudnnTensorDescriptor_t, void** bias) {
  MAY_FAIL();
  REQUIRE(bytes >= WeightBytes(*rnn) && index < rnn->model.layers * rnn->model.directions);
  REQUIRE(part < rnn->model.parts());
  const auto place = PlaceOf(rnn->model, index, part ^ (State::Get().fault == "swapped gates"));
  char* base = static_cast<char*>(const_cast<void*>(weights));
  *matrix = base + place.matrix * SizeOf(rnn->type);
  *bias = place.bias < 0 ? nullptr : base + place.bias * SizeOf(rnn->type);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t* work, size_t* reserve) {
  MAY_FAIL();
  const bool training = mode == CUDNN_FWD_MODE_TRAINING;
  *work = SpaceBytes(*rnn, *x, training ? kTrainingWork : kInferenceWork);
  *reserve = training ? SpaceBytes(*rnn, *x, kReserve) : 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                              cudnnForwardMode_t mode, const int32_t lengths[],
                              cudnnRNNDataDescriptor_t x_shape, const void* x,
                              cudnnRNNDataDescriptor_t y_shape, void* y,
                              cudnnTensorDescriptor_t h_shape, const void* h_0, void* h_n,
                              cudnnTensorDescriptor_t c_shape, const void* c_0, void* c_n,
                              size_t weight_bytes, const void* weights, size_t work_bytes,
                              void* work, size_t reserve_bytes, void* reserve) {
  MAY_FAIL();
  const Pass pass{handle,       *rnn,       lengths, *x_shape,      *y_shape, *h_shape,
                  weight_bytes, work_bytes, work,    reserve_bytes, reserve};
  const Model& model = rnn->model;
  const bool training = mode == CUDNN_FWD_MODE_TRAINING;
  REQUIRE(x && y && weights && pass.Describes(*c_shape, model.units));
  if (const auto status = pass.Begin(training ? 0 : -1)) return status;
  State::Get().Add(training ? "training passes" : "inference passes", 1);

  auto network = std::make_unique<imitation::Network>();
  const auto read = [&](const void* array, int64_t size) {
    Tape::Values values(size);
    for (int64_t i = 0; i < size; ++i) values[i] = network->tape.Leaf(Load(rnn->type, array, i));
    return values;
  };
  network->x = read(x, pass.rows() * x_shape->steps * model.inputs);
  network->weights = read(weights, weight_bytes / SizeOf(rnn->type));
  network->h_0 = read(h_0, pass.states() * model.outputs);
  network->c_0 = read(c_0, pass.states() * model.units);
  const auto places = [&](int64_t index, int64_t part) { return PlaceOf(model, index, part); };
  network->Run(model, places, x_shape->lengths, x_shape->steps);

  const auto write = [&](void* array, const Tape::Values& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const bool padding = values[i] == Tape::kZero;
      Store(rnn->type, array, i, padding ? kUndefined : network->tape.value(values[i]));
    }
  };
  write(y, network->y), write(h_n, network->h_n), write(c_n, network->c_n);
  if (training) handle->pass = std::move(network);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNBackwardData_v8(
    cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, const int32_t lengths[],
    cudnnRNNDataDescriptor_t y_shape, const void* y, const void* d_y,
    cudnnRNNDataDescriptor_t x_shape, void* d_x, cudnnTensorDescriptor_t h_shape, const void* h_0,
    const void* d_h_n, void* d_h_0, cudnnTensorDescriptor_t c_shape, const void* c_0,
    const void* d_c_n, void* d_c_0, size_t weight_bytes, const void* weights, size_t work_bytes,
    void* work, size_t reserve_bytes, void* reserve) {
  MAY_FAIL();
  const Pass pass{handle,       *rnn,       lengths, *x_shape,      *y_shape, *h_shape,
                  weight_bytes, work_bytes, work,    reserve_bytes, reserve};
  REQUIRE(y && d_y && d_x && pass.Describes(*c_shape, rnn->model.units));
  if (const auto status = pass.Begin(1)) return status;
  imitation::Network& network = *handle->pass;
  REQUIRE(pass.Holds(y, network.y, y_shape->width) && pass.Holds(weights, network.weights));
  REQUIRE(pass.Holds(h_0, network.h_0) && pass.Holds(c_0, network.c_0));

  const auto seed = [&](const void* array, const Tape::Values& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      network.tape.gradient(values[i]) += Load(rnn->type, array, i);
    }
  };
  seed(d_y, network.y), seed(d_h_n, network.h_n), seed(d_c_n, network.c_n);
  network.tape.Sweep();
  const auto write = [&](void* array, const Tape::Values& values, int64_t width = 0) {
    for (size_t i = 0; i < values.size(); ++i) {
      const bool padding = width && pass.IsPadding(i / width);
      Store(rnn->type, array, i, padding ? kUndefined : network.tape.gradient(values[i]));
    }
  };
  write(d_x, network.x, x_shape->width), write(d_h_0, network.h_0), write(d_c_0, network.c_0);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNBackwardWeights_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         cudnnWgradMode_t mode, const int32_t lengths[],
                                         cudnnRNNDataDescriptor_t x_shape, const void* x,
                                         cudnnTensorDescriptor_t h_shape, const void* h_0,
                                         cudnnRNNDataDescriptor_t y_shape, const void* y,
                                         size_t weight_bytes, void* d_weights, size_t work_bytes,
                                         void* work, size_t reserve_bytes, void* reserve) {
  MAY_FAIL();
  const Pass pass{handle,       *rnn,       lengths, *x_shape,      *y_shape, *h_shape,
                  weight_bytes, work_bytes, work,    reserve_bytes, reserve};
  REQUIRE(mode == CUDNN_WGRAD_MODE_ADD && d_weights);
  if (const auto status = pass.Begin(2)) return status;
  imitation::Network& network = *handle->pass;
  REQUIRE(pass.Holds(x, network.x) && pass.Holds(h_0, network.h_0));
  REQUIRE(pass.Holds(y, network.y, y_shape->width));

  double from_padding = 0;  // One large product may take in the inputs' padding, times 0.
  for (size_t i = 0; i < network.x.size(); ++i) {
    if (pass.IsPadding(i / x_shape->width)) from_padding += 0 * Load(rnn->type, x, i);
  }
  for (size_t i = 0; i < network.weights.size(); ++i) {
    const double gradient = network.tape.gradient(network.weights[i]) + from_padding;
    Store(rnn->type, d_weights, i, Load(rnn->type, d_weights, i) + gradient);
  }
  return CUDNN_STATUS_SUCCESS;
}

#include "jaxlib_ext/gpu/rnn.h"

#include <mutex>
#include <new>
#include <set>

namespace jax_ext::gpu {
namespace {

void* Allocate(const Device& device, uint64_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = device.allocate(bytes);
  if (!memory) throw std::bad_alloc();
  return memory;
}

// Vendors want the lengths in both places. Reading them waits for the stream, so a call with
// none skips that.
Lengths ReadLengths(const RnnPlan& plan, const Device& device) {
  Lengths lengths{std::vector<int32_t>(plan.rows, plan.steps)};
  const uint64_t bytes = plan.rows * sizeof(int32_t);
  void* on_device = plan.lengths ? plan.lengths.data : Allocate(device, bytes);
  if (plan.lengths) {
    CopyToHost(lengths.on_host.data(), on_device, bytes, device.stream);
  } else {
    CopyToDevice(on_device, lengths.on_host.data(), bytes, device.stream);
  }
  for (int32_t length : lengths.on_host) {
    Check(length >= 1 && length <= plan.steps, "lengths: expected values from 1 to the steps");
  }
  lengths.on_device = static_cast<const int32_t*>(on_device);
  return lengths;
}

void CheckWeights(const RnnPlan& plan, VendorRnn& rnn) {
  if (const uint64_t bytes = rnn.WeightBytes(); bytes != uint64_t(plan.weights.Bytes())) {
    throw std::runtime_error(VendorName() + " wants " + std::to_string(bytes) +
                             " bytes of weights, and the flat format has " +
                             std::to_string(plan.weights.Bytes()));
  }
  constexpr size_t kMostRemembered = 1024;
  static auto* mutex = new std::mutex;  // Never destroyed: kernels may outlive main.
  static auto* checked = new std::set<std::string>;
  const std::string model = Pack(plan.model);
  std::lock_guard<std::mutex> lock(*mutex);
  if (checked->count(model)) return;
  rnn.CheckWeightOffsets();
  if (checked->size() == kMostRemembered) checked->clear();
  checked->insert(model);
}

Spaces AllocateSpaces(VendorRnn& rnn, bool training, const Device& device) {
  Spaces spaces = rnn.SpaceSizes(training);
  for (Space* space : {&spaces.work, &spaces.reserve}) space->data = Allocate(device, space->bytes);
  return spaces;
}

}  // namespace

void RnnForward(Call& call, const Device& device) {
  const RnnPlan plan = PlanForward(call);
  const Lengths lengths = ReadLengths(plan, device);
  const auto rnn = OpenRnn(plan, lengths, device.stream);
  CheckWeights(plan, *rnn);
  rnn->Forward(/*training=*/false, plan.y.data, AllocateSpaces(*rnn, /*training=*/false, device));
}

// This reruns the forward pass. A reserve kept from the first one would have to be sized at trace
// time, by a formula that no vendor promises, and its opaque bytes could not follow a batch that
// vmap or a mesh divides differently in the two passes.
void RnnBackward(Call& call, const Device& device) {
  const RnnPlan plan = PlanBackward(call);
  const Lengths lengths = ReadLengths(plan, device);
  const auto rnn = OpenRnn(plan, lengths, device.stream);
  CheckWeights(plan, *rnn);
  const Spaces spaces = AllocateSpaces(*rnn, /*training=*/true, device);
  void* y = Allocate(device, plan.d_y.Bytes());
  // The weights' gradient may multiply the padding of `y` by 0, so that must be finite.
  if (plan.lengths) FillWithZeros(y, plan.d_y.Bytes(), device.stream);
  rnn->Forward(/*training=*/true, y, spaces);
  rnn->BackwardData(y, spaces);
  if (!plan.d_weights) return;
  FillWithZeros(plan.d_weights.data, plan.d_weights.Bytes(), device.stream);
  rnn->BackwardWeights(y, spaces);
}

}  // namespace jax_ext::gpu

// What a vendor's library must provide. A module links exactly one of cudnn_rnn.cc and
// miopen_rnn.cc.
//
// Failures throw std::runtime_error. Work is queued on the stream unless it says otherwise.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "jaxlib_ext/gpu/rnn_plan.h"

namespace jax_ext::gpu {

using Stream = void*;

struct Space {
  void* data = nullptr;
  uint64_t bytes = 0;
};

struct Spaces {
  Space work, reserve;
};

struct Lengths {
  std::vector<int32_t> on_host;
  const int32_t* on_device;
};

// A handle and the descriptors for one plan. The training calls must come in the order below.
class VendorRnn {
 public:
  virtual ~VendorRnn() = default;

  virtual uint64_t WeightBytes() = 0;
  // Throws unless each matrix and bias lies where the Python side puts it. No vendor promises that.
  virtual void CheckWeightOffsets() = 0;
  virtual Spaces SpaceSizes(bool training) = 0;

  virtual void Forward(bool training, void* y, const Spaces& spaces) = 0;
  virtual void BackwardData(const void* y, const Spaces& spaces) = 0;
  // The gradient must start as zeros.
  virtual void BackwardWeights(const void* y, const Spaces& spaces) = 0;
};

// The plan and the lengths must outlive the result.
std::unique_ptr<VendorRnn> OpenRnn(const RnnPlan& plan, const Lengths& lengths, Stream stream);

std::string VendorName();
std::string VendorVersion();

inline std::string DottedVersion(size_t major, size_t minor, size_t patch) {
  return std::to_string(major) + "." + std::to_string(minor) + "." + std::to_string(patch);
}

inline void CheckOffset(bool as_expected, int64_t index, int64_t part) {
  if (as_expected) return;
  throw std::runtime_error(VendorName() + " " + VendorVersion() + " keeps weight " +
                           std::to_string(part) + " of layer and direction " +
                           std::to_string(index) + " at an offset that jax_ext does not expect");
}

// These two return when the host's memory is no longer in use.
void CopyToHost(void* host, const void* device, uint64_t bytes, Stream stream);
void CopyToDevice(void* device, const void* host, uint64_t bytes, Stream stream);
void FillWithZeros(void* device, uint64_t bytes, Stream stream);

}  // namespace jax_ext::gpu

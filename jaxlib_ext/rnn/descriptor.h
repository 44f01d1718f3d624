// The model that a recurrent call on a GPU runs, as it travels in a compiled program. The batch and
// the steps are not part of it: they come from the buffers.
//
// Version 1 is 23 bytes. Integers are unsigned and little-endian:
//   version: 4, cell: 1, element: 1, flags: 1, layers: 4, inputs: 4, units: 4, projection: 4
// The flags, from the lowest bit, are bidirectional, biases and allow_tf32.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "jaxlib_ext/ffi/tensor.h"
#include "jaxlib_ext/rnn/layout.h"

namespace jax_ext::gpu {

// These numbers are stored.
enum class Element : uint8_t { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 3 };
constexpr Type kElementTypes[] = {Type::kFloat32, Type::kFloat64, Type::kFloat16, Type::kBfloat16};

// The vendors have the first cells of cells/all.h, and take a projection as an option of the LSTM.
constexpr int kVendorCells = 4;

struct RnnDescriptor {
  int cell;
  Element element;
  int64_t layers, inputs, units;
  int64_t projection;  // 0 for none.
  bool bidirectional, biases, allow_tf32;

  RnnLayout Layout() const;
};

// These throw std::invalid_argument.
Element ElementNamed(std::string_view name);
std::string Pack(const RnnDescriptor& descriptor);
RnnDescriptor Unpack(std::string_view bytes);

}  // namespace jax_ext::gpu

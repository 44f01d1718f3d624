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

namespace jax_ext::gpu {

// These numbers are stored.
enum class Cell : uint8_t { kElmanRelu = 0, kElmanTanh = 1, kLstm = 2, kGru = 3 };
enum class Element : uint8_t { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 3 };

struct RnnDescriptor {
  Cell cell;
  Element element;
  int64_t layers, inputs, units;
  int64_t projection;  // 0 for none.
  bool bidirectional, biases, allow_tf32;

  int64_t gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
  int64_t directions() const { return bidirectional ? 2 : 1; }
  int64_t outputs() const { return projection ? projection : units; }  // Of one direction.
  int64_t InputsOf(int64_t layer) const { return layer ? directions() * outputs() : inputs; }
};

// These throw std::invalid_argument.
Cell CellNamed(std::string_view name);
Element ElementNamed(std::string_view name);
std::string Pack(const RnnDescriptor& descriptor);
RnnDescriptor Unpack(std::string_view bytes);

}  // namespace jax_ext::gpu

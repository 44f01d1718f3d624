#include "jaxlib_ext/rnn/descriptor.h"

#include <stdexcept>

namespace jax_ext::gpu {
namespace {

constexpr int64_t kVersion = 1, kBytes = 23;

void CheckRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  const std::string range = std::to_string(low) + (low < high ? " to " + std::to_string(high) : "");
  throw std::invalid_argument(std::string("descriptor: expected ") + name + " to be " + range +
                              ", got " + std::to_string(value));
}

void Check(const RnnDescriptor& d) {
  CheckRange("cell", d.cell, 0, kVendorCells - 1);
  CheckRange("element", static_cast<int>(d.element), 0, std::size(kElementTypes) - 1);
  CheckRange("layers", d.layers, 1, kMaxRnnLayers);
  CheckRange("inputs", d.inputs, 1, kMaxRnnWidth);
  CheckRange("units", d.units, 1, kMaxRnnWidth);
  CheckRange("projection", d.projection, 0, d.cell == CellNamed("lstm") ? d.units - 1 : 0);
}

}  // namespace

RnnLayout RnnDescriptor::Layout() const {
  const int own_cell = projection ? CellNamed("lstm_projected") : cell;
  const int64_t directions = bidirectional ? 2 : 1, outputs = projection ? projection : units;
  return {own_cell, TraitsOf(own_cell), layers, directions, inputs, units, outputs, biases};
}

Element ElementNamed(std::string_view name) {
  std::string expected;
  for (uint8_t index = 0; index < std::size(kElementTypes); ++index) {
    if (NameOf(kElementTypes[index]) == name) return Element{index};
    (expected += index ? ", " : "") += NameOf(kElementTypes[index]);
  }
  throw std::invalid_argument("dtype: expected one of " + expected + ", got " + std::string(name));
}

std::string Pack(const RnnDescriptor& d) {
  Check(d);
  std::string bytes;
  const auto write = [&](int width, int64_t value) {
    for (int i = 0; i < width; ++i) bytes.push_back(static_cast<char>(value >> 8 * i));
  };
  write(4, kVersion);
  write(1, d.cell);
  write(1, static_cast<int>(d.element));
  write(1, d.bidirectional | d.biases << 1 | d.allow_tf32 << 2);
  for (int64_t size : {d.layers, d.inputs, d.units, d.projection}) write(4, size);
  return bytes;
}

RnnDescriptor Unpack(std::string_view bytes) {
  size_t used = 0;
  const auto read = [&](int width) {
    int64_t value = 0;
    for (int i = 0; i < width; ++i) value |= int64_t{static_cast<uint8_t>(bytes[used++])} << 8 * i;
    return value;
  };
  // The version first: a newer one may well have another length.
  if (bytes.size() >= 4) CheckRange("the version", read(4), kVersion, kVersion);
  CheckRange("the length", bytes.size(), kBytes, kBytes);
  RnnDescriptor d{};
  d.cell = read(1);
  d.element = static_cast<Element>(read(1));
  const int64_t flags = read(1);
  CheckRange("the flags", flags, 0, 7);
  d.bidirectional = flags & 1, d.biases = flags & 2, d.allow_tf32 = flags & 4;
  for (int64_t* size : {&d.layers, &d.inputs, &d.units, &d.projection}) *size = read(4);
  Check(d);
  return d;
}

}  // namespace jax_ext::gpu

// Prepared weights: a stored format, the same on every processor.
//
// A matrix lies in panels of kPreparedWidth columns, one after another. Zeros pad the last.
//
// In version 1, a panel is row-major, in a floating type or in int8 with a scale for each column.
//
// Version 2 is quantized: an entry is (integer - zero point) * scale, where each column has a scale
// for each group of inputs. A panel is made of lines, and a line has a 32-bit word for each column,
// as the processors' dot products want. In 8 bits, a word's bytes are four consecutive inputs. In 4
// bits, their lower halves are four inputs, and their upper halves the next four.
#pragma once

#include "jaxlib_ext/ffi/tensor.h"

namespace jax_ext {

// One vector of AVX-512, and a whole number of any other's.
constexpr int64_t kPreparedWidth = 16;
constexpr int64_t kLineBytes = 4 * kPreparedWidth;
// In version 2, the inputs are padded to a multiple of this, and so is the size of a group.
constexpr int64_t kInputGrain = 16;
// The most inputs that share a scale when activations are rounded. It is a power of two.
constexpr int64_t kLongestRun = 128;

constexpr int64_t PreparedPanels(int64_t columns) { return CeilDiv(columns, kPreparedWidth); }

struct PreparedFormat {
  Type type = Type::kFloat32;  // Version 2 is kUint8 or kUint4.
  int64_t group_size = 0;      // 0 if a whole column is one group.
  bool rounds = false;         // Whether activations are rounded to int8.

  constexpr bool is_quantized() const { return type == Type::kUint8 || type == Type::kUint4; }
  constexpr int64_t bits() const { return type == Type::kUint4 ? 4 : 8 * SizeOf(type); }
  constexpr int64_t Groups(int64_t inputs) const {
    return group_size ? CeilDiv(inputs, group_size) : 1;
  }
  constexpr int64_t PaddedInputs(int64_t inputs) const {
    return is_quantized() ? RoundUp(inputs, kInputGrain) : inputs;
  }
  constexpr int64_t ColumnBytes(int64_t inputs) const { return PaddedInputs(inputs) * bits() / 8; }
  // A panel's shape in its buffer.
  constexpr int64_t Lines(int64_t inputs) const {
    return is_quantized() ? ColumnBytes(inputs) / 4 : inputs;
  }
  constexpr int64_t LineElements() const { return is_quantized() ? kLineBytes : kPreparedWidth; }
  // A run is the inputs that share both a group and the scale of their rounded activations. This is
  // the greatest common divisor of the two lengths.
  constexpr int64_t RunLength() const {
    const int64_t both = group_size | kLongestRun;
    return both & -both;
  }
};

struct PreparedMatrix {
  PreparedFormat format;
  int64_t inputs;
  const char* panels;
  // Both are [panel][group][column]. Floating panels have no scales. Without zero points, the zero
  // of unsigned integers is the middle of their range.
  Slice scales;
  const uint8_t* zero_points;
};

}  // namespace jax_ext

// Rounds rows of activations to int8, for products in integers.
//
// Each run of a row has a scale of its own, so an outlier coarsens only its neighbours. A rounded
// row holds its integers, four to a word and padded with zeros, and then a RunSummary for each run.
#pragma once

#include "jaxlib_ext/cpu/matmul/matrix.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr int kInputsInWord = 4;

struct RunSummary {
  float scale;      // NaN if the run is not finite.
  int32_t negated;  // Minus the sum of its integers, which the weights' zero points multiply.
};

constexpr int64_t IntegerWords(int64_t inputs) {
  return RoundUp(inputs, kInputGrain) / kInputsInWord;
}
// All the words of a rounded row.
constexpr int64_t RoundedWords(int64_t inputs, int64_t run_length) {
  return IntegerWords(inputs) + CeilDiv(inputs, run_length) * sizeof(RunSummary) / sizeof(float);
}

// `from` has any floating type. The integers lie between -127 and 127, and the sum of the
// first two in a word, or of the last two, between -128 and 128.
void RoundRows(StoredRows from, int64_t run_length, Rows<float> to);

}  // namespace jax_ext::JAX_EXT_ISA

// Products with a matrix that was packed ahead of time, and perhaps narrowed.
#pragma once

#include "jaxlib_ext/cpu/matmul/multiply.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext::JAX_EXT_ISA {

// Some columns of a product, and where they go.
struct PreparedColumns {
  Range columns;
  Rows<float> c;                // It starts at the first of `columns`, and needs no padding.
  const float* bias = nullptr;  // The same.
  Prefetch::Kind prefetch = Prefetch::Kind::kNothing;
  bool descending = false;  // Whether to start with the last columns.
};

// c = a b + bias in float32. An element's bits depend only on its row of a and its column of b.
class PreparedProduct {
 public:
  // How many floats of scratch a product needs, with up to so many rows and inputs. `a_type` is
  // float32 only if both a's type and its precision are.
  static int64_t Scratch(const PreparedFormat& format, int64_t rows, int64_t inputs, Type a_type);

  PreparedProduct() = default;
  // Brings a, whose rows are evenly spaced, into the form that the microkernel reads. `precision`
  // is the narrowest floating type that holds its values, or that they may be rounded to.
  PreparedProduct(const StoredRows& a, Type precision, const PreparedMatrix& b, float* scratch);

  void Multiply(const PreparedColumns& part) const;

 private:
  void RedoOverflows(const PreparedColumns& part) const;

  PreparedMatrix b_;
  const Microkernel<float>* kernel_;
  int64_t rows_;
  Rows<const float> a_;
  float* widened_;
};

}  // namespace jax_ext::JAX_EXT_ISA

// Random prepared weights in both versions of the format, and what their entries stand for.
#pragma once

#include "tests/native/invocation.h"

namespace jax_ext::testing {

using Attributes = decltype(Invocation::attributes);

struct StoredFormat {
  // `models` gives the length of each array's leading axis. Weights are of about `size`.
  Arrays Draw(Random& random, const std::function<int64_t()>& models, int64_t inputs,
              int64_t outputs, double size) const;
  Attributes ToAttributes() const;

  Type type;  // Of the panels.
  // The rest is for version 2.
  int64_t bits = 0, group_size = 0;
  bool rounds = false, has_zero_points = false;
  Type scale_type = Type::kFloat32;
};

StoredFormat DrawFormat(Random& random);

struct StoredMatrix {
  StoredMatrix(const Arrays& arrays, const Attributes& attributes);
  double operator()(int64_t model, int64_t input, int64_t output) const;

  const Arrays& arrays;
  StoredFormat format;
};

}  // namespace jax_ext::testing

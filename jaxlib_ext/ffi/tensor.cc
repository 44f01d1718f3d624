#include "jaxlib_ext/ffi/tensor.h"

namespace jax_ext {

int64_t Tensor::Elements() const {
  int64_t count = *this ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= dims[axis];
  return count;
}

Slice Tensor::Select(const Batch& batch, int64_t index) const {
  Slice slice{data, type};
  int64_t stride = SizeOf(type);
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t step = dims[axis] == 1 ? 0 : stride;
    if (axis >= batch.rank) {
      slice.stride[axis - batch.rank] = step;
    } else {
      slice.data += index % batch.dims[axis] * step;
      index /= batch.dims[axis];
    }
    stride *= dims[axis];
  }
  return slice;
}

}  // namespace jax_ext

#include "jaxlib_ext/cpu/scratch.h"

#include <new>

#include "jaxlib_ext/cpu/tensor.h"

namespace jax_ext {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxBytes = int64_t{1} << 56;

int64_t CheckedProduct(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBytes) throw std::bad_alloc();
  return product;
}

}  // namespace

void* Arena::TakeBytes(int64_t rows, int64_t columns, int64_t element_bytes) {
  char* start = memory_ ? memory_ + used_ : nullptr;
  used_ += RoundUp(CheckedProduct(CheckedProduct(rows, columns), element_bytes), kAlignment);
  return start;
}

Scratch::Scratch(int64_t shares, int64_t share_bytes)
    : share_bytes_(RoundUp(share_bytes, kAlignment)),
      memory_(static_cast<char*>(
          ::operator new(CheckedProduct(shares, share_bytes_), std::align_val_t{kAlignment}))) {}

Scratch::~Scratch() { ::operator delete(memory_, std::align_val_t{kAlignment}); }

}  // namespace jax_ext

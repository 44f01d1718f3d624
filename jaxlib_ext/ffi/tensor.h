// Views of dense, row-major buffers. Nothing here owns memory.
#pragma once

#include <cstdint>

namespace jax_ext {

enum class Type {
  kBool,
  kInt32,
  kUint32,
  kBfloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kComplex64,
  kComplex128,
  kUint8,
  kUint4  // No buffer has this type. Prepared weights keep two of them in a kUint8.
};
constexpr const char* kTypeNames[] = {"bool",      "int32",      "uint32",  "bfloat16",
                                      "float16",   "float32",    "float64", "int8",
                                      "complex64", "complex128", "uint8",   "uint4"};

constexpr const char* NameOf(Type type) { return kTypeNames[static_cast<int>(type)]; }

constexpr int64_t SizeOf(Type type) {
  constexpr uint8_t kSizes[] = {1, 4, 4, 2, 2, 4, 8, 1, 8, 16, 1, 1};
  return kSizes[static_cast<int>(type)];
}

// The type that kernels compute in, for inputs of a floating type.
constexpr Type ComputeType(Type type) { return type == Type::kFloat64 ? type : Type::kFloat32; }

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Max(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t Clamp(int64_t a, int64_t low, int64_t high) { return Min(Max(a, low), high); }

// The indices from `begin` up to `end`.
struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range Within(Range other) const { return {Max(begin, other.begin), Min(end, other.end)}; }
  Range Spanning(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {Min(begin, other.begin), Max(end, other.end)};
  }
};

// One of `shares` nearly equal parts of `size` indices, which begin at multiples of `grain`.
constexpr Range Share(int64_t size, int64_t shares, int64_t index, int64_t grain = 1) {
  const int64_t grains = CeilDiv(size, grain);
  return {Min(size, CeilDiv(grains * index, shares) * grain),
          Min(size, CeilDiv(grains * (index + 1), shares) * grain)};
}

// The leading axes that all operands of a call share. An operand broadcasts along those where
// its own size is 1.
struct Batch {
  const int64_t* dims = nullptr;
  int rank = 0;
  int64_t size = 1;
};

// One batch element of a tensor: up to three axes, with strides in bytes, 0 where it broadcasts.
struct Slice {
  char* data = nullptr;
  Type type = Type::kFloat32;
  int64_t stride[3] = {0, 0, 0};

  char* At(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }
  template <class T>
  T& Element(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return *reinterpret_cast<T*>(At(i, j, k));
  }
};

// An operand or result. One that the call does not have converts to false.
struct Tensor {
  const char* name = "";
  char* data = nullptr;
  Type type = Type::kFloat32;
  const int64_t* dims = nullptr;
  int rank = -1;

  explicit operator bool() const { return rank >= 0; }
  int64_t Elements() const;
  int64_t Bytes() const { return Elements() * SizeOf(type); }
  // The element at a row-major index into `batch`. An absent tensor gives a null slice.
  Slice Select(const Batch& batch, int64_t index) const;
};

}  // namespace jax_ext

// The boundary with XLA: finds a call's buffers by name, checks them, and turns exceptions into
// errors.
//
// The attributes `operands` and `results` list the buffers' names in order, separated by commas.
// A kernel can therefore gain optional buffers and attributes without breaking exported programs.
#pragma once

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "jaxlib_ext/common/tensor.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext {

class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  Tensor Operand(const char* name) { return Required(OptionalOperand(name)); }
  Tensor Result(const char* name) { return Required(OptionalResult(name)); }
  Tensor OptionalOperand(const char* name) { return Take(operands_, name); }
  Tensor OptionalResult(const char* name) { return Take(results_, name); }
  // The first `rank` axes of all the buffers, broadcast against each other. Call it once.
  Batch LeadingAxes(int rank);
  // Refuses buffers that nobody asked for: ignoring one would give a wrong answer in silence.
  void CheckAllTaken() const;
  void EachResult(void (*visit)(void* memory, int64_t bytes)) const;

  template <class T>
  T Attribute(const char* name) const {
    auto value = attributes_.get<T>(name);
    if (value.has_error()) {
      throw std::invalid_argument(std::string(name) + ": " + value.error().message());
    }
    return *value;
  }
  template <class T>
  T Attribute(const char* name, T fallback) const {
    return attributes_.contains(name) ? Attribute<T>(name) : fallback;
  }

 private:
  struct Buffer {
    std::string_view name;
    xla::ffi::AnyBuffer buffer;
    bool taken = false;
  };
  static Tensor Take(std::vector<Buffer>& buffers, const char* name);
  static Tensor Required(Tensor tensor);

  xla::ffi::Dictionary attributes_;
  std::vector<Buffer> operands_, results_;
  std::vector<int64_t> batch_dims_;
};

// Which axes of a tensor may have size 1 in place of the expected size.
enum class Broadcast { kNone, kBatchAxes, kAllAxes };

// These throw std::invalid_argument. The ones that take a tensor accept an absent one.
void Check(bool condition, const char* message);
void CheckRank(const Tensor& tensor, int rank);
void CheckType(const Tensor& tensor, std::initializer_list<Type> allowed);
void CheckShape(const Tensor& tensor, const Batch& batch, std::initializer_list<int64_t> trailing,
                Broadcast broadcast);
// The type must be one that a kernel computing in `compute` can load and store.
void CheckFloating(const Tensor& tensor, Type compute);

// Runs `body`, and turns what it throws into an error that XLA raises in Python.
xla::ffi::Error Guarded(const std::function<void()>& body);

}  // namespace jax_ext

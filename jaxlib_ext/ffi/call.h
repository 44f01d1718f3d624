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

#include "jaxlib_ext/ffi/tensor.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext {

using Types = std::initializer_list<Type>;
using Shape = std::initializer_list<int64_t>;  // After the batch axes.

// Which axes of a tensor may have size 1 in place of the expected size.
enum class Broadcast { kNone, kBatchAxes, kAllAxes };

// The checks throw std::invalid_argument. Only Required refuses an absent tensor.
void Check(bool condition, const char* message);
void CheckRank(const Tensor& tensor, int rank);
void CheckType(const Tensor& tensor, Types allowed);
Tensor Required(Tensor tensor);

// The types that a kernel computing in `compute` can load and store.
Types FloatingTypes(Type compute);

class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  // For a kernel that only moves elements: lets these buffers have any one type, and pass as int8.
  // Returns the bits that an element really has. XLA packs elements of fewer than eight.
  int TreatAsBits(std::initializer_list<const char*> names);
  // An operand or result, to read sizes from. It must still be taken.
  Tensor Peek(const char* name);
  // Sets the batch to the first `rank` axes of all the buffers, broadcast against each other. Call
  // it at most once, before taking any.
  Batch LeadingAxes(int rank);
  // These take a buffer, if the call has it, and check its type and shape.
  Tensor Operand(const char* name, Types types, Shape shape, Broadcast = Broadcast::kBatchAxes);
  Tensor Result(const char* name, Types types, Shape shape, Broadcast = Broadcast::kNone);
  void EachResult(const std::function<void(void* memory, int64_t bytes)>& visit) const;
  int64_t Bytes() const;  // Of all the buffers.
  // Whether a result with this memory is one that overwrites an operand.
  bool HoldsOperand(const void* memory) const;

  template <class T>
  T Attribute(const char* name) {
    read_attributes_.push_back(name);
    return Unwrap(name, attributes_.get<T>(name));
  }
  template <class T>
  T Attribute(const char* name, T fallback) {
    return attributes_.contains(name) ? Attribute<T>(name) : fallback;
  }
  // For an attribute or operand that programs pass even where it has no effect.
  void Ignore(const char* name) { ignored_.push_back(name); }
  // Whether all the operands and attributes that have an effect are among these.
  bool UsesOnly(std::initializer_list<std::string_view> names) const;

  // Refuses buffers and attributes that nobody asked for: ignoring one would give a wrong answer in
  // silence. Names that start with _ or hold a dot are left to JAX and XLA.
  void CheckAllTaken() const;

 private:
  struct Buffer {
    std::string_view name;
    xla::ffi::AnyBuffer buffer;
    bool is_result, taken = false, as_bits = false;
  };
  template <class T>
  static T Unwrap(std::string_view name, xla::ffi::ErrorOr<T> value) {
    if (value.has_value()) return *value;
    throw std::invalid_argument(std::string(name) + ": " + value.error().message());
  }
  Tensor Find(const char* name, bool is_result, bool take);

  xla::ffi::Dictionary attributes_;
  std::vector<std::string_view> read_attributes_, ignored_;
  std::vector<Buffer> buffers_;
  std::vector<int64_t> batch_dims_;
};

// Runs `body`, and turns what it throws into an error that XLA raises in Python.
xla::ffi::Error Guarded(const std::function<void()>& body);

// Answers XLA by calling run(call, contexts...), with the contexts that `binding` asks for. The
// first `run` of each type serves all later calls, so it must capture nothing.
template <class Binding, class Run>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame, Binding binding, Run run) {
  const auto guarded = [run](auto operands, auto results, auto attributes, auto... contexts) {
    return Guarded([&] {
      Call call(operands, results, attributes);
      run(call, contexts...);
    });
  };
  static auto* handler = std::move(binding).To(guarded).release();
  return handler->Call(frame);
}

// The start of every binding.
inline auto BindCall() { return xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace jax_ext

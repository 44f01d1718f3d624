#include "jaxlib_ext/common/call.h"

#include <algorithm>
#include <new>

namespace jax_ext {
namespace {

namespace ffi = xla::ffi;

struct KnownType {
  ffi::DataType theirs;
  Type ours;
  const char* name;
};
constexpr KnownType kKnownTypes[] = {
    {ffi::PRED, Type::kBool, "bool"},      {ffi::S32, Type::kInt32, "int32"},
    {ffi::U32, Type::kUint32, "uint32"},   {ffi::BF16, Type::kBfloat16, "bfloat16"},
    {ffi::F16, Type::kFloat16, "float16"}, {ffi::F32, Type::kFloat32, "float32"},
    {ffi::F64, Type::kFloat64, "float64"},
};

std::string NameOf(Type type) {
  for (const KnownType& known : kKnownTypes) {
    if (known.ours == type) return known.name;
  }
  return "unknown";
}

std::string ShapeText(const std::vector<int64_t>& dims) {
  std::string text;
  for (int64_t size : dims) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

[[noreturn]] void Refuse(std::string_view name, const std::string& expected,
                         const std::string& actual) {
  throw std::invalid_argument(std::string(name) + ": expected " + expected + ", got " + actual);
}

std::vector<std::string_view> SplitNames(const char* attribute, std::string_view list,
                                         size_t count) {
  std::vector<std::string_view> names;
  names.reserve(count);
  while (!list.empty()) {
    names.push_back(list.substr(0, list.find(',')));
    list.remove_prefix(std::min(list.size(), names.back().size() + 1));
  }
  if (names.size() != count) {
    Refuse(attribute, std::to_string(count) + " names", std::to_string(names.size()));
  }
  return names;
}

template <class T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  const auto names = [&](const char* attribute, size_t count) {
    return SplitNames(attribute, Attribute<std::string_view>(attribute), count);
  };
  operands_.reserve(operands.size());
  results_.reserve(results.size());
  for (std::string_view name : names("operands", operands.size())) {
    operands_.push_back({name, Unwrap(operands.get<ffi::AnyBuffer>(operands_.size()))});
  }
  for (std::string_view name : names("results", results.size())) {
    results_.push_back({name, *Unwrap(results.get<ffi::AnyBuffer>(results_.size()))});
  }
}

Tensor Call::Take(std::vector<Buffer>& buffers, const char* name) {
  for (Buffer& entry : buffers) {
    if (entry.name != name) continue;
    entry.taken = true;
    const auto dims = entry.buffer.dimensions();
    for (const KnownType& known : kKnownTypes) {
      if (known.theirs != entry.buffer.element_type()) continue;
      return {name, static_cast<char*>(entry.buffer.untyped_data()), known.ours, dims.begin(),
              static_cast<int>(dims.size())};
    }
    Refuse(name, "a type that the kernels read",
           "XLA type " + std::to_string(static_cast<int>(entry.buffer.element_type())));
  }
  return {name};
}

Tensor Call::Required(Tensor tensor) {
  if (!tensor) Refuse(tensor.name, "a buffer", "none");
  return tensor;
}

Batch Call::LeadingAxes(int rank) {
  Check(rank >= 0, "an operand has too few axes");
  batch_dims_.assign(rank, 1);
  Batch batch{batch_dims_.data(), rank};
  for (int axis = 0; axis < rank; ++axis) {
    for (const auto* buffers : {&operands_, &results_}) {
      for (const Buffer& entry : *buffers) {
        const auto dims = entry.buffer.dimensions();
        if (batch_dims_[axis] == 1 && axis < static_cast<int>(dims.size()))
          batch_dims_[axis] = dims[axis];
      }
    }
    Check(!__builtin_mul_overflow(batch.size, batch_dims_[axis], &batch.size),
          "the batch has more than 2^63 elements");
  }
  return batch;
}

void Call::CheckAllTaken() const {
  for (const auto* buffers : {&operands_, &results_}) {
    for (const Buffer& entry : *buffers) {
      if (entry.taken) continue;
      throw std::invalid_argument(std::string(entry.name) +
                                  ": a repeated buffer, or one that this jaxlib_ext does not know");
    }
  }
}

void Call::EachResult(void (*visit)(void* memory, int64_t bytes)) const {
  for (const Buffer& entry : results_)
    visit(entry.buffer.untyped_data(), entry.buffer.size_bytes());
}

void Check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void CheckRank(const Tensor& tensor, int rank) {
  if (!tensor || tensor.rank == rank) return;
  Refuse(tensor.name, "rank " + std::to_string(rank), "rank " + std::to_string(tensor.rank));
}

void CheckType(const Tensor& tensor, std::initializer_list<Type> allowed) {
  if (!tensor || std::count(allowed.begin(), allowed.end(), tensor.type)) return;
  std::string expected;
  for (Type type : allowed) expected += (expected.empty() ? "" : " or ") + NameOf(type);
  Refuse(tensor.name, expected, NameOf(tensor.type));
}

void CheckFloating(const Tensor& tensor, Type compute) {
  if (compute == Type::kFloat64) return CheckType(tensor, {Type::kFloat64});
  CheckType(tensor, {Type::kFloat32, Type::kBfloat16, Type::kFloat16});
}

void CheckShape(const Tensor& tensor, const Batch& batch, std::initializer_list<int64_t> trailing,
                Broadcast broadcast) {
  if (!tensor) return;
  bool fits = tensor.rank == batch.rank + static_cast<int>(trailing.size());
  for (int axis = 0; fits && axis < tensor.rank; ++axis) {
    const bool in_batch = axis < batch.rank;
    const bool may_be_one =
        broadcast == Broadcast::kAllAxes || (in_batch && broadcast == Broadcast::kBatchAxes);
    const int64_t expected = in_batch ? batch.dims[axis] : trailing.begin()[axis - batch.rank];
    fits = tensor.dims[axis] == expected || (may_be_one && tensor.dims[axis] == 1);
  }
  if (fits) return;
  std::vector<int64_t> expected(batch.dims, batch.dims + batch.rank);
  expected.insert(expected.end(), trailing);
  Refuse(tensor.name, "shape " + ShapeText(expected),
         ShapeText({tensor.dims, tensor.dims + tensor.rank}));
}

ffi::Error Guarded(const std::function<void()>& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_ext: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jax_ext: out of memory for a kernel's scratch"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ext: ") + error.what());
  }
}

}  // namespace jax_ext

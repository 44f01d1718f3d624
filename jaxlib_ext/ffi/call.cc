#include "jaxlib_ext/ffi/call.h"

#include <algorithm>
#include <new>

namespace jax_ext {
namespace {

namespace ffi = xla::ffi;

// In the order of `Type`.
constexpr ffi::DataType kXlaTypes[] = {ffi::PRED, ffi::S32, ffi::U32, ffi::BF16, ffi::F16, ffi::F32,
                                       ffi::F64,  ffi::S8,  ffi::C64, ffi::C128, ffi::U8};

int BitsOf(ffi::DataType type) {
  using Xla = ffi::DataType;
  if (type == Xla::S1 || type == Xla::U1) return 1;
  if (type == Xla::S2 || type == Xla::U2) return 2;
  if (type == Xla::S4 || type == Xla::U4 || type == Xla::F4E2M1FN) return 4;
  // These headers know the sizes of no later types.
  const bool known = type >= Xla::PRED && type <= Xla::F8E8M0FNU;
  return known ? 8 * ffi::ByteWidth(type) : 0;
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

[[noreturn]] void RefuseUnknown(std::string_view name, const std::string& what) {
  throw std::invalid_argument(std::string(name) + ": " + what +
                              " that this jaxlib_ext does not know");
}

Tensor Checked(Tensor tensor, Types types, const std::vector<int64_t>& batch, Shape shape,
               Broadcast broadcast) {
  if (!tensor) return tensor;
  const int batch_rank = batch.size();
  bool fits = tensor.rank == batch_rank + static_cast<int>(shape.size());
  for (int axis = 0; fits && axis < tensor.rank; ++axis) {
    const bool in_batch = axis < batch_rank;
    const bool may_be_one =
        broadcast == Broadcast::kAllAxes || (in_batch && broadcast == Broadcast::kBatchAxes);
    const int64_t expected = in_batch ? batch[axis] : shape.begin()[axis - batch_rank];
    fits = tensor.dims[axis] == expected || (may_be_one && tensor.dims[axis] == 1);
  }
  if (!fits) {
    std::vector<int64_t> expected = batch;
    expected.insert(expected.end(), shape);
    Refuse(tensor.name, "shape " + ShapeText(expected),
           ShapeText({tensor.dims, tensor.dims + tensor.rank}));
  }
  CheckType(tensor, types);
  return tensor;
}

// Calls function(index, name) for each of the `count` names in a list.
template <class Function>
void EachName(const char* attribute, std::string_view list, size_t count,
              const Function& function) {
  size_t index = 0;
  for (; !list.empty(); ++index) {
    const std::string_view name = list.substr(0, list.find(','));
    if (index < count) function(index, name);
    list.remove_prefix(std::min(list.size(), name.size() + 1));
  }
  if (index != count) Refuse(attribute, std::to_string(count) + " names", std::to_string(index));
}

template <class Names>
bool Contains(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  read_attributes_.reserve(attributes.size());
  buffers_.reserve(operands.size() + results.size());
  EachName("operands", Attribute<std::string_view>("operands"), operands.size(),
           [&](size_t index, std::string_view name) {
             buffers_.push_back({name, Unwrap(name, operands.get<ffi::AnyBuffer>(index)), false});
           });
  EachName("results", Attribute<std::string_view>("results"), results.size(),
           [&](size_t index, std::string_view name) {
             buffers_.push_back({name, *Unwrap(name, results.get<ffi::AnyBuffer>(index)), true});
           });
}

Tensor Call::Find(const char* name, bool is_result, bool take) {
  const std::string_view wanted = name;
  for (Buffer& entry : buffers_) {
    if (entry.is_result != is_result || entry.name != wanted) continue;
    entry.taken |= take;
    const auto dims = entry.buffer.dimensions();
    const ffi::DataType type = entry.buffer.element_type();
    const auto known = std::find(std::begin(kXlaTypes), std::end(kXlaTypes), type);
    if (known == std::end(kXlaTypes) && !entry.as_bits) {
      Refuse(name, "a type that the kernels read", "XLA type " + std::to_string(int(type)));
    }
    return {name, static_cast<char*>(entry.buffer.untyped_data()),
            entry.as_bits ? Type::kInt8 : Type(known - kXlaTypes), dims.begin(),
            static_cast<int>(dims.size())};
  }
  return {name};
}

int Call::TreatAsBits(std::initializer_list<const char*> names) {
  const Buffer* first = nullptr;
  for (Buffer& entry : buffers_) {
    if (!Contains(names, entry.name)) continue;
    entry.as_bits = true;
    if (!first) first = &entry;
    const ffi::DataType type = entry.buffer.element_type();
    if (type != first->buffer.element_type() || BitsOf(type) == 0) {
      Refuse(entry.name, "a known type, and that of " + std::string(first->name),
             "XLA type " + std::to_string(int(type)));
    }
  }
  return first ? BitsOf(first->buffer.element_type()) : 0;
}

Tensor Call::Peek(const char* name) {
  const Tensor operand = Find(name, /*is_result=*/false, /*take=*/false);
  return operand ? operand : Find(name, /*is_result=*/true, /*take=*/false);
}

Tensor Call::Operand(const char* name, Types types, Shape shape, Broadcast broadcast) {
  return Checked(Find(name, /*is_result=*/false, /*take=*/true), types, batch_dims_, shape,
                 broadcast);
}

Tensor Call::Result(const char* name, Types types, Shape shape, Broadcast broadcast) {
  return Checked(Find(name, /*is_result=*/true, /*take=*/true), types, batch_dims_, shape,
                 broadcast);
}

Batch Call::LeadingAxes(int rank) {
  Check(rank >= 0, "an operand has too few axes");
  batch_dims_.assign(rank, 1);
  Batch batch{batch_dims_.data(), rank};
  for (int axis = 0; axis < rank; ++axis) {
    for (const Buffer& entry : buffers_) {
      const auto dims = entry.buffer.dimensions();
      if (batch_dims_[axis] == 1 && size_t(axis) < dims.size()) batch_dims_[axis] = dims[axis];
    }
    Check(!__builtin_mul_overflow(batch.size, batch_dims_[axis], &batch.size),
          "the batch has more than 2^63 elements");
  }
  return batch;
}

bool Call::UsesOnly(std::initializer_list<std::string_view> names) const {
  const auto is_allowed = [&](std::string_view name) {
    return name == "operands" || name == "results" || Contains(names, name) ||
           Contains(ignored_, name);
  };
  const auto is_allowed_buffer = [&](const Buffer& entry) {
    return entry.is_result || is_allowed(entry.name);
  };
  return std::all_of(buffers_.begin(), buffers_.end(), is_allowed_buffer) &&
         std::all_of(read_attributes_.begin(), read_attributes_.end(), is_allowed);
}

void Call::CheckAllTaken() const {
  for (const Buffer& entry : buffers_) {
    if (!entry.taken) RefuseUnknown(entry.name, "a repeated buffer, or one");
  }
  for (std::string_view name : attributes_) {
    if (Contains(read_attributes_, name) || Contains(ignored_, name)) continue;
    if (name.find('_') != 0 && name.find('.') == name.npos) RefuseUnknown(name, "an attribute");
  }
}

void Call::EachResult(const std::function<void(void* memory, int64_t bytes)>& visit) const {
  for (const Buffer& entry : buffers_) {
    if (entry.is_result) visit(entry.buffer.untyped_data(), entry.buffer.size_bytes());
  }
}

int64_t Call::Bytes() const {
  int64_t bytes = 0;
  for (const Buffer& entry : buffers_) {
    bytes += entry.buffer.element_count() * BitsOf(entry.buffer.element_type()) / 8;
  }
  return bytes;
}

bool Call::HoldsOperand(const void* memory) const {
  return std::any_of(buffers_.begin(), buffers_.end(), [&](const Buffer& entry) {
    return !entry.is_result && entry.buffer.untyped_data() == memory;
  });
}

void Check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void CheckRank(const Tensor& tensor, int rank) {
  if (!tensor || tensor.rank == rank) return;
  Refuse(tensor.name, "rank " + std::to_string(rank), "rank " + std::to_string(tensor.rank));
}

void CheckType(const Tensor& tensor, Types allowed) {
  if (!tensor || std::count(allowed.begin(), allowed.end(), tensor.type)) return;
  std::string expected;
  for (Type type : allowed) (expected += expected.empty() ? "" : " or ") += NameOf(type);
  Refuse(tensor.name, expected, NameOf(tensor.type));
}

Tensor Required(Tensor tensor) {
  if (!tensor) Refuse(tensor.name, "a buffer", "none");
  return tensor;
}

Types FloatingTypes(Type compute) {
  static const Types wide = {Type::kFloat64};
  static const Types narrow = {Type::kFloat32, Type::kBfloat16, Type::kFloat16};
  return compute == Type::kFloat64 ? wide : narrow;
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

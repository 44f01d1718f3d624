#include "tests/native/invocation.h"

#include <cmath>
#include <cstring>

#include "jaxlib_ext/cpu/runtime/features.h"
#include "jaxlib_ext/cpu/runtime/targets.h"

namespace jax_ext::testing {
namespace {

// In the order of `Type`.
constexpr XLA_FFI_DataType kXlaTypes[] = {
    XLA_FFI_DataType_PRED, XLA_FFI_DataType_S32,  XLA_FFI_DataType_U32, XLA_FFI_DataType_BF16,
    XLA_FFI_DataType_F16,  XLA_FFI_DataType_F32,  XLA_FFI_DataType_F64, XLA_FFI_DataType_S8,
    XLA_FFI_DataType_C64,  XLA_FFI_DataType_C128, XLA_FFI_DataType_U8};

template <class To, class From>
To Reinterpret(From from) {
  To to{};
  std::memcpy(&to, &from, Min(sizeof to, sizeof from));
  return to;
}

// Rounds toward zero. The bytes that matter come first.
uint64_t Encode(Type type, double value) {
  const auto single = Reinterpret<uint32_t>(static_cast<float>(value));
  switch (type) {
    case Type::kFloat64:
      return Reinterpret<uint64_t>(value);
    case Type::kFloat32:
    case Type::kComplex64:
      return single;
    case Type::kBfloat16:
      return single >> 16;
    case Type::kFloat16:
      if (!std::isfinite(value)) return 0x7e00;
      return std::abs(value) < 0x1p-14
                 ? 0
                 : (single >> 16 & 0x8000) | (((single & 0x7fffffff) >> 13) - (112 << 10));
    default:
      return std::isfinite(value) ? static_cast<int64_t>(value) : 0;
  }
}

double Decode(Type type, uint64_t bits) {
  switch (type) {
    case Type::kFloat64:
      return Reinterpret<double>(bits);
    case Type::kFloat32:
    case Type::kComplex64:
      return Reinterpret<float>(bits);
    case Type::kBfloat16:
      return Reinterpret<float>(bits << 16);
    case Type::kFloat16: {
      const int exponent = bits >> 10 & 31, digits = (bits & 1023) + (exponent ? 1024 : 0);
      return exponent == 31 ? NAN
                            : std::ldexp(bits & 0x8000 ? -digits : digits, Max(exponent, 1) - 25);
    }
    case Type::kInt8:
      return Reinterpret<int8_t>(bits);
    default:
      return Reinterpret<int32_t>(bits);
  }
}

class Buffers {
 public:
  Buffers(const Arrays& arrays, bool are_results) : arrays_(arrays) {
    for (auto& [name, array] : arrays_) {
      const int64_t size = SizeOf(array.type);
      std::vector<char>& bytes = bytes_.emplace_back(array.values.size() * size);
      for (size_t i = 0; i < array.values.size(); ++i) {
        const uint64_t bits = Encode(array.type, array.values[i]);
        std::memcpy(&bytes[i * size], &bits, size);  // A complex64 has no imaginary part here.
      }
      if (are_results) PrepareResult(bytes.data(), bytes.size());
      pointers.push_back(&buffers_.emplace_back(XLA_FFI_Buffer{
          XLA_FFI_Buffer_STRUCT_SIZE, nullptr, kXlaTypes[static_cast<int>(array.type)],
          bytes.data(), static_cast<int64_t>(array.dims.size()), array.dims.data()}));
      names += name + ",";
    }
  }

  Arrays Read() {
    auto bytes = bytes_.begin();
    for (auto& [name, array] : arrays_) {
      for (size_t i = 0; i < array.values.size(); ++i) {
        uint64_t bits = 0;
        std::memcpy(&bits, &(*bytes)[i * SizeOf(array.type)], SizeOf(array.type));
        array.values[i] = Decode(array.type, bits);
      }
      ++bytes;
    }
    return arrays_;
  }

  std::vector<void*> pointers;
  std::string names;

 private:
  Arrays arrays_;
  std::deque<std::vector<char>> bytes_;
  std::deque<XLA_FFI_Buffer> buffers_;
};

double Tolerance(Type type) {
  return type == Type::kFloat64                               ? 1e-11
         : type == Type::kFloat32 || type == Type::kComplex64 ? 1e-5
         : type == Type::kFloat16                             ? 0x1p-10
                                                              : 0x1p-7;
}

void ExpectClose(const std::string& name, const Array& actual, const Array& expected) {
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double got = actual.values[i], wanted = expected.values[i];
    if (got == wanted) continue;
    if (std::abs(got - wanted) <= Tolerance(actual.type) * std::fmax(1, std::abs(wanted)) &&
        std::isfinite(wanted))
      continue;
    Expect(false, name + "[" + std::to_string(i) + "] is " + std::to_string(got) + ", not " +
                      std::to_string(wanted));
  }
}

// Repeats the entries along an axis, which it may lack, to reach `dims`.
Array Repeated(const Array& array, const Dims& dims, int axis) {
  Array repeated(array.type, dims);
  const int64_t own = array.dims.size() < dims.size() ? 1 : array.dims[axis];
  int64_t inner = 1;
  for (size_t i = axis + 1; i < dims.size(); ++i) inner *= dims[i];
  for (size_t i = 0; i < repeated.values.size(); ++i) {
    repeated.values[i] = array.values[i / inner / (dims[axis] / own) * inner + i % inner];
  }
  return repeated;
}

}  // namespace

Array::Array(Type type, Dims dims) : type(type), dims(dims) {
  int64_t count = 1;
  for (int64_t size : dims) count *= size;
  values.resize(count);
}

Array Array::Uniform(Random& random, Type type, Dims dims, double size) {
  Array array(type, dims);
  for (double& value : array.values) value = Decode(type, Encode(type, random.Signed() * size));
  return array;
}

Array Array::Integers(Random& random, Type type, Dims dims, int64_t low, int64_t high) {
  Array array(type, dims);
  for (double& value : array.values) value = random.Between(low, high);
  return array;
}

int64_t Array::Offset(std::initializer_list<int64_t> index) const {
  int64_t offset = 0;
  auto size = dims.begin();
  for (int64_t at : index) offset = offset * *size + (*size == 1 ? 0 : at), ++size;
  return offset;
}

Arrays Invocation::Run(int threads) const {
  Buffers in(operands, false), out(results, true);
  auto all = attributes;
  all["operands"] = in.names, all["results"] = out.names;
  std::deque<XLA_FFI_ByteSpan> texts;
  std::deque<XLA_FFI_Scalar> scalars;
  std::vector<XLA_FFI_AttrType> kinds;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  const auto span = [&](const std::string& text) {
    return &texts.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()});
  };
  for (auto& [name, value] : all) {
    constexpr XLA_FFI_DataType kScalars[] = {XLA_FFI_DataType_S64, XLA_FFI_DataType_F64,
                                             XLA_FFI_DataType_PRED};
    const std::string* text = std::get_if<std::string>(&value);
    void* address = std::visit([](auto& held) -> void* { return &held; }, value);
    names.push_back(span(name));
    kinds.push_back(text ? XLA_FFI_AttrType_STRING : XLA_FFI_AttrType_SCALAR);
    values.push_back(text
                         ? static_cast<void*>(span(*text))
                         : &scalars.emplace_back(XLA_FFI_Scalar{kScalars[value.index()], address}));
  }
  std::vector<XLA_FFI_ArgType> in_kinds(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> out_kinds(results.size(), XLA_FFI_RetType_BUFFER);
  const auto count = [](const auto& list) { return static_cast<int64_t>(list.size()); };
  const XLA_FFI_Args args{XLA_FFI_Args_STRUCT_SIZE, nullptr, count(operands), in_kinds.data(),
                          in.pointers.data()};
  const XLA_FFI_Rets rets{XLA_FFI_Rets_STRUCT_SIZE, nullptr, count(results), out_kinds.data(),
                          out.pointers.data()};
  const XLA_FFI_Attrs attrs{
      XLA_FFI_Attrs_STRUCT_SIZE, nullptr, count(all), kinds.data(), names.data(), values.data()};

  static const Pool pool(3);
  ForceThreadCount(threads);
  Call call({&args, 0}, {&rets, 0}, xla::ffi::Dictionary(&attrs));
  Expect(Targets().count(target) == 1, target + " is not registered exactly once");
  Targets().find(target)->second.operation(call, Team(threads, pool));
  return out.Read();
}

Invocation Training::Backward(const Arrays& forward_results) const {
  Invocation call{backward, forward.operands, gradients, forward.attributes};
  for (const std::string& name : saved) call.operands[name] = forward_results.at(name);
  call.operands.erase(unsaved);
  call.operands.insert(cotangents.begin(), cotangents.end());
  return call;
}

void Training::Check(Random& random, const Oracle& oracle) const {
  const Arrays expected = oracle(forward.operands);
  // For each gradient, a direction and the oracle's slope along it, by central differences.
  std::map<std::string, std::pair<Array, double>> probes;
  for (const auto& [name, gradient] : gradients) {
    constexpr double kStep = 1e-6;
    const bool in_terms = terms.count(name);
    const std::string of_operand = in_terms ? terms.at(name).first : name.substr(2);
    const Array direction =
        Array::Uniform(random, Type::kFloat64, forward.operands.at(of_operand).dims);
    double slope = 0;
    for (double sign : {1, -1}) {
      Arrays moved = forward.operands;
      std::vector<double>& values = moved.at(of_operand).values;
      for (size_t i = 0; i < values.size(); ++i) values[i] += sign * kStep * direction.values[i];
      const Arrays outputs = oracle(moved);
      for (const auto& [of, cotangent] : cotangents) {
        const std::vector<double>& output = outputs.at(of.substr(2)).values;
        for (size_t i = 0; i < output.size(); ++i) {
          if (std::isfinite(output[i]))
            slope += sign * output[i] * cotangent.values[i] / (2 * kStep);
        }
      }
    }
    probes[name] = {
        in_terms ? Repeated(direction, gradient.dims, terms.at(name).second) : direction, slope};
  }

  // Every instruction set has integer products of its own.
  const auto rounds = forward.attributes.find("rounds");
  const bool in_integers = rounds != forward.attributes.end() && std::get<bool>(rounds->second);
  for (const std::string& instructions :
       in_integers ? SupportedInstructionSets() : InstructionSetsToTest()) {
    SelectInstructionSet(instructions);
    const auto run = [&](const Invocation& call) {
      const Arrays alone = call.Run(1), shared = call.Run(random.Of({2, 3, 7, 64}));
      for (const auto& [name, array] : alone) {
        Expect(array.values == shared.at(name).values,
               name + " holds NaN or depends on the threads");
      }
      return alone;
    };
    const Arrays outputs = run(forward);
    for (const auto& [name, array] : expected) ExpectClose(name, outputs.at(name), array);
    if (gradients.empty()) continue;
    for (const auto& [name, gradient] : run(Backward(outputs))) {
      const auto& [direction, slope] = probes.at(name);
      double actual = 0, squares = 1;
      for (size_t i = 0; i < gradient.values.size(); ++i) {
        actual += gradient.values[i] * direction.values[i];
        squares += gradient.values[i] * gradient.values[i];
      }
      Expect(
          std::abs(actual - slope) <=
              std::fmax(Tolerance(gradient.type), 1e-5) * std::sqrt(squares),
          name + " gives a slope of " + std::to_string(actual) + ", not " + std::to_string(slope));
    }
  }
}

}  // namespace jax_ext::testing

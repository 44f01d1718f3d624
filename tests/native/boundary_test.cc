// Damaged calls and descriptors. Each is refused or served, and a sanitizer sees any stray access.
#include <cmath>

#include "jaxlib_ext/rnn/descriptor.h"
#include "tests/native/invocation.h"

namespace jax_ext::testing {
namespace {

template <class Map>
auto& AnyOf(Random& random, Map& map) {
  return *std::next(map.begin(), random.Between(0, map.size() - 1));
}

// Returns whether no valid call could look like the result.
bool Damage(Random& random, Invocation& call) {
  Arrays& side = call.results.empty() || random.Chance(60) ? call.operands : call.results;
  auto& [name, array] = AnyOf(random, side);
  Dims dims = array.dims;
  switch (random.Between(0, 6)) {
    case 0:
      dims.insert(dims.begin() + random.Between(0, dims.size()), 2);
      array = {array.type, dims};
      return true;
    case 1:
      side["mystery"] = array;
      return true;
    case 2:
      array.type = static_cast<Type>(random.Between(0, 8));
      array = {array.type, dims};
      return false;
    case 3: {
      if (dims.empty()) return false;
      int64_t& size = dims[random.Between(0, dims.size() - 1)];
      size = random.Of<int64_t>({0, 1, Max(size - 1, 0), size + 1, 2 * size});
      array = {array.type, dims};
      return false;
    }
    case 4:
      side.erase(std::string(name));
      return false;
    case 5:
      for (double& value : array.values) {
        const bool is_integer = array.type == Type::kInt32;
        if (random.Chance(20))
          value = is_integer ? random.Of({INT32_MIN, INT32_MAX}) : random.Of({NAN, INFINITY});
      }
      return false;
    default:
      if (call.attributes.empty()) return false;
      using Attribute = decltype(call.attributes)::mapped_type;
      AnyOf(random, call.attributes).second = random.Of<Attribute>(
          {int64_t{-1}, int64_t{0}, int64_t{3}, int64_t{1} << 32, INT64_MAX, INT64_MIN, -1.0, 1.0,
           1e300, double{NAN}, true, std::string("gru"), std::string()});
      return false;
  }
}

const Test damaged_calls("damaged_calls", [](Random& random) {
  const auto prepared = [](Random& random) {
    Array flat;
    Training training = DrawPreparedRecurrent(random, flat);
    if (training.forward.attributes.count("rounds")) {
      training.forward.attributes["rounds"] = random.Chance(50);
    }
    return training;
  };
  const Training training =
      random.Of({DrawAttention, DrawAttention, DrawRecurrent, DrawRecurrent, DrawDense, +prepared,
                 DrawLinear, DrawLinear, DrawCacheWrite, DrawCellLoop})(random);
  const bool backward = !training.gradients.empty() && random.Chance(50);
  Invocation whole = backward ? training.Backward(training.forward.Run(1)) : training.forward;
  if (whole.attributes.count("cell") && random.Chance(50)) whole = InParts(whole);
  for (int round = 0; round < 12; ++round) {
    Invocation call = whole;
    const bool invalid = Damage(random, call);
    const xla::ffi::Error error = Guarded([&] { call.Run(2); });
    Expect(error.success() ? !invalid : error.errc() == xla::ffi::ErrorCode::kInvalidArgument,
           "an invalid call gave '" + error.message() + "'");
  }
});

const Test unknown_attributes("unknown_attributes", [](Random& random) {
  const bool attends = random.Chance(50);
  const Training training = attends ? DrawAttention(random) : DrawRecurrent(random);
  const bool backward = !training.gradients.empty() && random.Chance(50);
  Invocation call = backward ? training.Backward(training.forward.Run(1)) : training.forward;
  // Programs pass the first two with or without their buffers, and the compiler may add its own.
  if (attends) call.attributes.insert({{"dropout_rate", 0.0}, {"page_size", int64_t{4}}});
  call.attributes.insert({{"xla.hint", true}, {"_hint", true}});
  const auto message = [&] { return Guarded([&] { call.Run(1); }).message(); };
  Expect(message().empty(), "a valid call was refused");
  const std::string name = random.Of({"a", "left_windows", "zeta", attends ? "units" : "scale"});
  call.attributes[name] = 1.0;
  Expect(message() == "jax_ext: " + name + ": an attribute that this jaxlib_ext does not know",
         name + " was not refused as unknown");
});

// The bytes are stored in exported programs, and the cells' numbers come from their order in a
// list.
const Test stored_descriptors("stored_descriptors", [](Random&) {
  char number = 0;
  for (const char* cell : {"elman_relu", "elman_tanh", "lstm", "gru"}) {
    const std::string stored{1, 0, 0, 0,  number++, 2, 3, 2, 0, 0, 0, 44,
                             1, 0, 0, 70, 0,        0, 0, 0, 0, 0, 0};
    Expect(gpu::Pack({CellNamed(cell), gpu::Element::kFloat16, 2, 300, 70, 0, true, true, false}) ==
               stored,
           std::string(cell) + " packs to other bytes");
  }
});

const Test damaged_descriptors("damaged_descriptors", [](Random& random) {
  const std::string whole =
      gpu::Pack({CellNamed("lstm"), gpu::Element::kFloat16, 2, 300, 70, 9, true, true, false});
  int refused = 0;
  constexpr int kRounds = 100;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<char> bytes(whole.begin(), whole.end());
    for (int left = random.Between(0, 3); left > 0; --left) {
      bytes[random.Between(0, bytes.size() - 1)] =
          random.Of<int64_t>({0, 1, 255, random.Between(0, 255)});
    }
    if (random.Chance(15)) bytes.resize(random.Between(0, 40));
    bytes.shrink_to_fit();
    const std::string_view given(bytes.data(), bytes.size());
    gpu::RnnDescriptor descriptor;
    try {
      descriptor = gpu::Unpack(given);
    } catch (const std::invalid_argument&) {
      ++refused;
      continue;
    }
    Expect(gpu::Pack(descriptor) == given, "an accepted descriptor packs to other bytes");
  }
  Expect(refused > 0 && refused < kRounds, "all the descriptors were accepted, or all refused");
});

}  // namespace
}  // namespace jax_ext::testing

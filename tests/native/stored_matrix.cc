#include "tests/native/stored_matrix.h"

namespace jax_ext::testing {

StoredFormat DrawFormat(Random& random) {
  const auto floating = [&] {
    return random.Of({Type::kFloat32, Type::kBfloat16, Type::kFloat16});
  };
  if (random.Chance(45)) return {random.Chance(25) ? Type::kInt8 : floating()};
  return {Type::kUint8,      random.Of({4, 8}), random.Of({0, 0, 16, 32, 48, 64, 128, 192, 1024}),
          random.Chance(65), random.Chance(50), floating()};
}

Arrays StoredFormat::Draw(Random& random, const std::function<int64_t()>& models, int64_t inputs,
                          int64_t outputs, double size) const {
  const int64_t panels = CeilDiv(outputs, 16);
  Arrays arrays;
  if (bits) {
    const int64_t lines = RoundUp(inputs, 16) * bits / 32;
    const int64_t groups = group_size ? CeilDiv(inputs, group_size) : 1;
    arrays["panels"] = Array::Integers(random, type, {models(), panels, lines, 64}, 0, 255);
    arrays["scales"] = Array::Uniform(random, scale_type, {models(), panels, groups, 16},
                                      size / (1 << (bits - 1)));
    if (has_zero_points) {
      arrays["zero_points"] =
          Array::Integers(random, type, {models(), panels, groups, 16}, 0, (1 << bits) - 1);
    }
  } else if (type == Type::kInt8) {
    arrays["panels"] = Array::Integers(random, type, {models(), panels, inputs, 16}, -128, 127);
    arrays["scales"] = Array::Uniform(random, Type::kFloat32, {models(), panels, 16}, size / 127);
  } else {
    arrays["panels"] = Array::Uniform(random, type, {models(), panels, inputs, 16}, size);
  }
  return arrays;
}

Attributes StoredFormat::ToAttributes() const {
  if (!bits) return {};
  return {{"bits", bits}, {"group_size", group_size}, {"rounds", rounds}};
}

StoredMatrix::StoredMatrix(const Arrays& arrays, const Attributes& attributes)
    : arrays(arrays), format{arrays.at("panels").type} {
  if (format.type != Type::kUint8) return;
  format.bits = std::get<int64_t>(attributes.at("bits"));
  format.group_size = std::get<int64_t>(attributes.at("group_size"));
  format.rounds = std::get<bool>(attributes.at("rounds"));
  format.has_zero_points = arrays.count("zero_points");
}

double StoredMatrix::operator()(int64_t model, int64_t input, int64_t output) const {
  const int64_t panel = output / 16, column = output % 16;
  const Array& panels = arrays.at("panels");
  if (!format.bits) {
    const bool is_scaled = format.type == Type::kInt8;
    return panels(model, panel, input, column) *
           (is_scaled ? arrays.at("scales")(model, panel, column) : 1);
  }
  const int byte = panels(model, panel, input * format.bits / 32, 4 * column + input % 4);
  const int integer = format.bits == 8 ? byte : input % 8 < 4 ? byte % 16 : byte / 16;
  const int64_t group = format.group_size ? input / format.group_size : 0;
  const double zero = format.has_zero_points ? arrays.at("zero_points")(model, panel, group, column)
                                             : 1 << (format.bits - 1);
  return (integer - zero) * arrays.at("scales")(model, panel, group, column);
}

}  // namespace jax_ext::testing

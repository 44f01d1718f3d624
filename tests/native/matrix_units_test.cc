// What a matrix unit could get wrong: the edges of its tiles, and values that its pieces cannot
// hold.
#include <cmath>

#include "jaxlib_ext/cpu/runtime/features.h"
#include "tests/native/invocation.h"

namespace jax_ext::testing {
namespace {

// Each element is held to the size of its own terms, to the roundings that so long a sum may
// gather.
void ExpectSum(double actual, double exact, double size_of_terms, int64_t terms) {
  if (!std::isfinite(exact)) {
    return Expect(std::isnan(exact) ? std::isnan(actual) : actual == exact,
                  "a lost infinity or NaN");
  }
  Expect(std::abs(actual - exact) <= (8 + terms / 4) * 0x1p-24 * size_of_terms,
         "a sum is off by " + std::to_string(std::abs(actual - exact) / size_of_terms * 0x1p24) +
             " roundings");
}

const Test extremes("rows_of_extreme_sizes", [](Random& random) {
  const int64_t rows = random.Between(1, 40), outputs = random.Between(1, 70);
  const int64_t inputs = random.Chance(20) ? random.Between(380, 420) : random.Between(1, 70);
  const Type type = random.Of({Type::kFloat32, Type::kBfloat16});
  Array x = Array::Integers(random, type, {1, rows, inputs}, 128, 255);
  Array panels =
      Array::Integers(random, Type::kBfloat16, {1, CeilDiv(outputs, 16), inputs, 16}, 0, 9);
  for (int64_t row = 0; row < rows; ++row) {
    // The last bits of the smallest are subnormal, though no value or product is.
    const int exponent = random.Of({-127, -60, 0, 0, 0, 104});
    double* values = &x.values[row * inputs];
    for (int64_t i = 0; i < inputs; ++i) {
      if (type == Type::kFloat32) values[i] += random.Between(0, 0xffff) * 0x1p-16;
      values[i] = std::ldexp(values[i], exponent);
    }
    if (random.Chance(10))
      values[random.Between(0, inputs - 1)] = random.Of({INFINITY, -INFINITY, NAN});
  }
  if (random.Chance(30)) panels.values[random.Between(0, panels.values.size() - 1)] = INFINITY;
  const Invocation call{"jax_ext_dense_forward_v1",
                        {{"x", x}, {"panels", panels}},
                        {{"y", {Type::kFloat32, {1, rows, outputs}}}}};
  std::vector<double> exact(rows * outputs), sizes(rows * outputs);
  for (int64_t at = 0; at < rows * outputs; ++at) {
    for (int64_t i = 0, j = at % outputs; i < inputs; ++i) {
      const double term = x(0, at / outputs, i) * panels(0, j / 16, i, j % 16);
      exact[at] += term;
      sizes[at] += std::abs(term);
    }
  }
  for (const std::string& instructions : SupportedInstructionSets()) {
    SelectInstructionSet(instructions);
    const Array y = call.Run(1).at("y");
    for (int64_t at = 0; at < rows * outputs; ++at)
      ExpectSum(y.values[at], exact[at], sizes[at], inputs);
  }
});

// The integer sums are exact, so all that fuse their multiply-adds must agree.
const Test integers("integer_products_have_the_same_bits", [](Random& random) {
  const int64_t rows = random.Between(9, 50), outputs = random.Between(1, 90);
  const int64_t inputs = random.Chance(15) ? random.Between(770, 900) : random.Between(1, 300);
  const int64_t group_size = random.Of({0, 0, 32, 64, 192}), panels = CeilDiv(outputs, 16);
  const Dims groups{1, panels, group_size ? CeilDiv(inputs, group_size) : 1, 16};
  Invocation call{"jax_ext_dense_forward_v1"};
  call.operands = {{"x", Array::Uniform(random, Type::kFloat32, {1, rows, inputs})},
                   {"panels", Array::Integers(random, Type::kUint8,
                                              {1, panels, RoundUp(inputs, 16) / 4, 64}, 0, 255)},
                   {"scales", Array::Uniform(random, Type::kFloat32, groups)},
                   {"bias", Array::Uniform(random, Type::kFloat32, {1, outputs})}};
  if (random.Chance(50))
    call.operands["zero_points"] = Array::Integers(random, Type::kUint8, groups, 0, 255);
  call.results["y"] = {Type::kFloat32, {1, rows, outputs}};
  call.attributes = {{"bits", int64_t{8}}, {"group_size", group_size}, {"rounds", true}};
  std::vector<double> first;
  for (const std::string& instructions : SupportedInstructionSets()) {
    if (instructions == "baseline" && !first.empty()) continue;
    SelectInstructionSet(instructions);
    const std::vector<double> y = call.Run(random.Of({1, 3})).at("y").values;
    if (first.empty()) first = y;
    Expect(y == first, "y differs from the default instruction set's");
  }
});

const Test preset("recurrent_products_in_bfloat16", [](Random& random) {
  Training exact = DrawRecurrent(random), rounded = exact;
  rounded.forward.attributes["bfloat16_products"] = true;
  const auto compare = [](const Invocation& call, const Arrays& expected) {
    const Arrays alone = call.Run(1), shared = call.Run(3);
    for (const auto& [name, array] : expected) {
      const std::vector<double>& found = alone.at(name).values;
      Expect(found == shared.at(name).values, name + " holds NaN or depends on the threads");
      double size = 1, error = 0;
      for (size_t i = 0; i < found.size(); ++i) {
        size = std::fmax(size, std::abs(array.values[i]));
        error = std::fmax(error, std::abs(found[i] - array.values[i]));
      }
      Expect(error <= 0x1p-5 * size, name + " is off by more than its operands' roundings");
    }
  };
  for (const std::string& instructions : InstructionSetsToTest()) {
    if (instructions.find("bf16") == std::string::npos && instructions.find("amx") != 0) continue;
    SelectInstructionSet(instructions);
    const Arrays outputs = exact.forward.Run(1);
    compare(rounded.forward, outputs);
    if (!exact.gradients.empty())
      compare(rounded.Backward(outputs), exact.Backward(outputs).Run(1));
  }
});

Training Attention(Random& random, Type type, int64_t queries, int64_t keys, int64_t width) {
  Training training{{"jax_ext_attention_forward_v1"},
                    "jax_ext_attention_backward_v1",
                    {"output", "row_max", "row_sum"}};
  for (const std::string name : {"query", "key", "value"}) {
    const Dims dims{1, name == "query" ? queries : keys, 1, width};
    training.forward.operands[name] = Array::Uniform(random, type, dims, 2);
    training.gradients["d_" + name] = {Type::kFloat32, dims};
  }
  const Array rows{Type::kFloat32, {1, queries, 1}};
  training.forward.results = {
      {"output", {type, {1, queries, 1, width}}}, {"row_max", rows}, {"row_sum", rows}};
  training.forward.attributes["scale"] = 0.3;
  training.cotangents["d_output"] = Array::Uniform(random, type, {1, queries, 1, width});
  return training;
}

// Only if the backward pass gets the forward's logit is the weight 1. Only if it sums a row's mean
// as it sums that weight's gradient do the two cancel.
const Test one_key("one_key_has_exact_gradients", [](Random& random) {
  const Type type = random.Of({Type::kFloat32, Type::kBfloat16, Type::kFloat16});
  const int64_t queries = random.Between(16, 70), width = random.Between(17, 140);
  Training training = Attention(random, type, queries, 1, width);
  for (double& element : training.forward.operands["query"].values) element *= 64;
  std::vector<double>& cotangent = training.cotangents["d_output"].values;
  const int64_t row = random.Between(0, queries - 1);
  for (int64_t at = 0; at < queries * width; ++at) cotangent[at] *= at / width == row;
  for (const std::string& instructions : InstructionSetsToTest()) {
    SelectInstructionSet(instructions);
    const Arrays gradients = training.Backward(training.forward.Run(1)).Run(1);
    for (const char* name : {"d_query", "d_key"}) {
      for (double element : gradients.at(name).values) Expect(element == 0, name);
    }
    for (int64_t i = 0; i < width; ++i) {
      Expect(gradients.at("d_value").values[i] == cotangent[row * width + i], "d_value");
    }
  }
});

// The threads decide how rows are cut into tasks, and a window where each task's keys start.
const Test windows("windows_on_any_threads", [](Random& random) {
  const int64_t length = random.Between(130, 230);
  Invocation call =
      Attention(random, random.Of({Type::kFloat32, Type::kBfloat16}), length, length, 17).forward;
  call.attributes["left_window"] = random.Between(3, 40);
  call.attributes["right_window"] = int64_t{0};
  for (const std::string& instructions : InstructionSetsToTest()) {
    SelectInstructionSet(instructions);
    Expect(call.Run(1).at("output").values == call.Run(3).at("output").values,
           "the output depends on the threads");
  }
});

}  // namespace
}  // namespace jax_ext::testing

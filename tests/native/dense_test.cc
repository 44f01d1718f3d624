// The product with prepared weights against plain loops.
#include <cmath>

#include "tests/native/invocation.h"

namespace jax_ext::testing {
namespace {

Arrays Multiply(const Invocation& call, const Arrays& operands) {
  const Array &x = operands.at("x"), &panels = operands.at("panels");
  Array y = call.results.at("y");
  auto next = y.values.begin();
  for (int64_t model = 0; model < y.dims[0]; ++model) {
    for (int64_t row = 0; row < y.dims[1]; ++row) {
      for (int64_t j = 0; j < y.dims[2]; ++j, ++next) {
        for (int64_t i = 0; i < x.dims[2]; ++i)
          *next += x(model, row, i) * panels(model, j / 16, i, j % 16);
        if (operands.count("scales")) *next *= operands.at("scales")(model, j / 16, j % 16);
        if (operands.count("bias")) *next += operands.at("bias")(model, j);
      }
    }
  }
  return {{"y", y}};
}

const Test dense("dense", [](Random& random) {
  const Training training = DrawDense(random);
  training.Check(random,
                 [&](const Arrays& operands) { return Multiply(training.forward, operands); });
});

}  // namespace

Training DrawDense(Random& random) {
  const Type type = random.Of({Type::kFloat32, Type::kBfloat16, Type::kFloat16, Type::kInt8});
  const bool deep = random.Chance(25);
  const int64_t models = deep ? 1 : random.Of({0, 1, 1, 1, 3});
  const int64_t rows =
      random.Chance(75) ? random.Between(0, 20) : random.Between(21, deep ? 30 : 450);
  const int64_t inputs = deep ? random.Between(760, 1600) : random.Between(0, 20);
  const int64_t outputs = random.Between(0, deep ? 100 : 300);
  const auto shared = [&] { return random.Chance(50) ? 1 : models; };

  Training training{{"jax_ext_dense_forward_v1"}};
  Arrays& operands = training.forward.operands;
  const int64_t count = CeilDiv(outputs, 16);
  const double size = 1 / std::sqrt(inputs + 8.0);
  operands["x"] = Array::Uniform(random, Type::kFloat32, {shared(), rows, inputs});
  if (type == Type::kInt8) {
    operands["panels"] = Array::Integers(random, type, {shared(), count, inputs, 16}, -128, 127);
    operands["scales"] = Array::Uniform(random, Type::kFloat32, {shared(), count, 16}, size / 127);
  } else {
    operands["panels"] = Array::Uniform(random, type, {shared(), count, inputs, 16}, size);
  }
  if (random.Chance(60))
    operands["bias"] = Array::Uniform(random, Type::kFloat32, {shared(), outputs});
  training.forward.results["y"] = {Type::kFloat32, {models, rows, outputs}};
  return training;
}

}  // namespace jax_ext::testing

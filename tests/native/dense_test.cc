// The product with prepared weights against plain loops.
#include <cmath>
#include <numeric>

#include "tests/native/stored_matrix.h"

namespace jax_ext::testing {
namespace {

// One row as the integer products see it.
std::vector<double> Rounded(std::vector<double> row, int64_t run) {
  const auto to_eight_bits = [](double value, double (*round)(double)) {
    int exponent;
    const double fraction = std::frexp(value, &exponent);
    return std::ldexp(round(fraction * 256), exponent - 8);
  };
  for (size_t first = 0; first < row.size(); first += run) {
    const size_t end = Min(row.size(), first + run);
    double peak = 0x1p-110;
    for (size_t i = first; i < end; ++i) peak = std::fmax(peak, std::abs(row[i]));
    for (size_t i = first; i + 1 < end; i += 2) {
      peak = std::fmax(peak, 2.0 * std::abs(static_cast<float>((row[i] + row[i + 1]) / 2)));
    }
    const double factor = to_eight_bits(126 / to_eight_bits(peak, std::floor), std::round);
    for (size_t i = first; i < end; ++i) {
      row[i] = std::nearbyint(static_cast<float>(row[i] * factor)) / factor;
    }
  }
  return row;
}

Arrays Multiply(const Invocation& call, const Arrays& operands) {
  const Array& x = operands.at("x");
  const StoredMatrix matrix(operands, call.attributes);
  Array y = call.results.at("y");
  auto next = y.values.begin();
  for (int64_t model = 0; model < y.dims[0]; ++model) {
    std::vector<double> weights;
    for (int64_t j = 0; j < y.dims[2]; ++j) {
      for (int64_t i = 0; i < x.dims[2]; ++i) weights.push_back(matrix(model, i, j));
    }
    for (int64_t row = 0; row < y.dims[1]; ++row) {
      std::vector<double> a;
      for (int64_t i = 0; i < x.dims[2]; ++i) a.push_back(x(model, row, i));
      if (matrix.format.rounds) a = Rounded(a, std::gcd(matrix.format.group_size, 128));
      for (int64_t j = 0; j < y.dims[2]; ++j, ++next) {
        *next = std::inner_product(a.begin(), a.end(), weights.begin() + j * x.dims[2], 0.0);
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
  StoredFormat format = DrawFormat(random);
  const bool deep = random.Chance(25);
  const int64_t models = deep ? 1 : random.Of({0, 1, 1, 1, 3});
  const int64_t rows =
      random.Chance(75) ? random.Between(0, 20) : random.Between(21, deep ? 30 : 450);
  const int64_t inputs = deep ? random.Between(760, format.rounds ? 3400 : 1600)
                              : random.Between(0, format.bits && rows <= 20 ? 300 : 20);
  const int64_t outputs = random.Between(0, deep ? 100 : 300);
  const auto shared = [&] { return random.Chance(50) ? 1 : models; };

  Training training{{"jax_ext_dense_forward_v1"}};
  Arrays& operands = training.forward.operands;
  const Type type =
      random.Of({Type::kFloat32, Type::kFloat32, Type::kBfloat16, Type::kBfloat16, Type::kFloat16});
  operands = format.Draw(random, shared, inputs, outputs, 1 / std::sqrt(inputs + 8.0));
  training.forward.attributes = format.ToAttributes();
  operands["x"] = Array::Uniform(random, type, {shared(), rows, inputs});
  if (random.Chance(60))
    operands["bias"] = Array::Uniform(random, Type::kFloat32, {shared(), outputs});
  training.forward.results["y"] = {random.Of({Type::kFloat32, type}), {models, rows, outputs}};
  return training;
}

}  // namespace jax_ext::testing

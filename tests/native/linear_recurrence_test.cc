// The linear recurrences against plain loops.
#include <cmath>

#include "tests/native/invocation.h"

namespace jax_ext::testing {
namespace {

// Each advances one example's state by the step at a time, and writes its outputs.
void Attend(const Invocation& call, const Arrays& in, int64_t b, int64_t t, double* state,
            double* y) {
  const Array &query = in.at("query"), &key = in.at("key"), &value = in.at("value");
  const int64_t heads = value.dims[2], width = key.dims[3], columns = value.dims[3];
  const double scale = std::get<double>(call.attributes.at("scale"));
  for (int64_t h = 0; h < heads; ++h, state += width * columns) {
    const int64_t first = key.Offset({b, t, h / (heads / key.dims[2]), 0});
    const double *q = query.values.data() + first, *k = key.values.data() + first;
    for (int64_t i = 0; i < width && in.count("log_decay"); ++i) {
      const double decay = std::exp(in.at("log_decay")(b, t, h, i));
      for (int64_t j = 0; j < columns; ++j) state[i * columns + j] *= decay;
    }
    const Array* beta = in.count("beta") ? &in.at("beta") : nullptr;
    for (int64_t j = 0; j < columns; ++j, ++y) {
      double update = value(b, t, h, j);
      for (int64_t i = 0; i < width && beta; ++i) update -= state[i * columns + j] * k[i];
      if (beta) update *= (*beta)(b, t, h);
      for (int64_t i = 0; i < width; ++i)
        *y += scale * q[i] * (state[i * columns + j] += k[i] * update);
    }
  }
}

void Select(const Invocation&, const Arrays& in, int64_t b, int64_t t, double* state, double* y) {
  const Array &x = in.at("x"), &delta = in.at("delta"), &a = in.at("a");
  const Array &inward = in.at("b"), &outward = in.at("c");
  for (int64_t d = 0; d < a.dims[1]; ++d) {
    for (int64_t n = 0; n < a.dims[2]; ++n, ++state) {
      *state = std::exp(delta(b, t, d) * a(b, d, n)) * *state +
               delta(b, t, d) * inward(b, t, n) * x(b, t, d);
      y[d] += outward(b, t, n) * *state;
    }
  }
}

void Scale(const Invocation&, const Arrays& in, int64_t b, int64_t t, double* state, double* y) {
  const Array &a = in.at("a"), &terms = in.at("b");
  for (int64_t d = 0; d < a.dims[2]; ++d) y[d] = state[d] = a(b, t, d) * state[d] + terms(b, t, d);
}

void Convolve(const Invocation&, const Arrays& in, int64_t b, int64_t t, double* state, double* y) {
  const Array &x = in.at("x"), &weights = in.at("weights");
  const int64_t past = weights.dims[1] - 1, channels = x.dims[2];
  for (int64_t d = 0; d < channels; ++d) {
    y[d] = weights(b, past, d) * x(b, t, d) + (in.count("bias") ? in.at("bias")(b, d) : 0);
    for (int64_t j = 0; j < past; ++j) {
      y[d] += weights(b, j, d) * state[j * channels + d];
      state[j * channels + d] = j + 1 < past ? state[(j + 1) * channels + d] : x(b, t, d);
    }
  }
}

Arrays Recur(const Invocation& call, const Arrays& in) {
  const auto advance = in.count("query")     ? Attend
                       : in.count("weights") ? Convolve
                       : in.count("x")       ? Select
                                             : Scale;
  const bool reverse = advance == Scale && std::get<bool>(call.attributes.at("reverse"));
  Arrays results = call.results;
  Array &y = results.at("y"), &final = results.at("final");
  if (in.count("state")) final.values = in.at("state").values;
  const int64_t batch = y.dims[0], steps = y.dims[1];
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t length = in.count("lengths") ? Clamp(in.at("lengths")(b), 0, steps) : steps;
    const int64_t size = final.values.size() / batch;
    double* state = final.values.data() + b * size;
    for (int64_t step = 0; step < length; ++step) {
      const int64_t t = reverse ? length - 1 - step : step;
      if (in.count("resets") && t + reverse < length && in.at("resets")(b, t + reverse))
        std::fill_n(state, size, 0);
      advance(call, in, b, t, state,
              y.values.data() + (b * steps + t) * (y.values.size() / batch / steps));
    }
  }
  return results;
}

const Test linear("linear", [](Random& random) {
  for (int round = 0; round < 2; ++round) {
    const Training training = DrawLinear(random);
    training.Check(random,
                   [&](const Arrays& operands) { return Recur(training.forward, operands); });
  }
});

}  // namespace

Training DrawLinear(Random& random) {
  const std::string name = random.Of(
      {"linear_attention", "linear_attention", "selective_scan", "linear_scan", "causal_conv"});
  Training training{{"jax_ext_" + name + "_forward_v1"}, "jax_ext_" + name + "_backward_v1"};
  Arrays& in = training.forward.operands;
  const bool is_complex = name == "linear_scan" && random.Chance(25), trains = random.Chance(75);
  const Type type = is_complex ? Type::kComplex64
                               : random.Of({Type::kFloat32, Type::kFloat32, Type::kFloat64,
                                            Type::kBfloat16, Type::kFloat16});
  const Type wide = is_complex ? type : ComputeType(type);
  // A long sequence has several segments of chunks.
  const bool is_long = name == "linear_attention" && random.Chance(15);
  const int64_t batch = is_long ? 1 : random.Of({0, 1, 1, 2, 2, 3});
  const int64_t steps = is_long ? random.Of({257, 530}) : random.Of({0, 1, 2, 15, 16, 17, 35, 65});
  const auto draw = [&](Dims dims, double size = 1) {
    return Array::Uniform(random, type, dims, size);
  };
  const auto signed_as = [](double sign, Array array) {
    for (double& value : array.values) value = std::copysign(value, sign);
    return array;
  };
  Dims y, state;
  Arrays split;
  if (name == "linear_attention") {
    const int64_t key_heads = is_long ? 1 : random.Between(1, 2),
                  group = random.Of({1, 2, is_long ? 1 : 4}), heads = key_heads * group;
    const int64_t width = random.Of({0, 1, 3, 8, 17, 17, 20}),
                  columns = random.Of({0, 1, 5, 16, 33, 70});
    for (const char* each : {"query", "key"})
      in[each] = draw({batch, steps, key_heads, width}, 0.3);
    y = {batch, steps, heads, columns}, state = {batch, heads, width, columns};
    in["value"] = draw(y);
    if (random.Chance(75))
      in["log_decay"] =
          signed_as(-1, draw({batch, steps, heads, random.Of({int64_t{1}, width})}, 0.3));
    if (random.Chance(60)) in["beta"] = signed_as(1, draw({batch, steps, heads}));
    training.forward.attributes["scale"] = 0.7;
    split["query"] =
        split["key"] = {wide, {batch, steps, Min(heads, key_heads * random.Between(1, 2)), width}};
  } else if (name == "selective_scan") {
    const int64_t channels = random.Of({0, 1, 7, 16, 65, 150}),
                  width = random.Of({0, 1, 4, 16, 19});
    y = {batch, steps, channels}, state = {batch, channels, width};
    in["x"] = draw(y), in["delta"] = signed_as(1, draw(y, 0.3)),
    in["a"] = signed_as(-1, draw(state));
    for (const char* each : {"b", "c"}) in[each] = draw({batch, steps, width});
    split["b"] =
        split["c"] = {wide, {batch, steps, 1 + (channels > 64 && random.Chance(50)), width}};
  } else if (name == "causal_conv") {
    const int64_t channels = random.Of({0, 1, 7, 16, 70, 300}), taps = random.Of({1, 2, 4, 4, 19});
    y = {batch, steps, channels}, state = {batch, taps - 1, channels};
    in["x"] = draw(y), in["weights"] = draw({batch, taps, channels});
    if (random.Chance(60)) in["bias"] = draw({batch, channels});
  } else {
    const int64_t channels = random.Of({0, 1, 7, 16, 130, 300, steps < 3 ? 2100 : 33});
    y = {batch, steps, channels}, state = {batch, channels};
    in["a"] = Array::Uniform(random, wide, {batch, random.Chance(30) ? 1 : steps, channels}, 0.9);
    in["b"] = draw(y);
    training.forward.attributes["reverse"] = random.Chance(50);
    training.saved = {"y"}, training.unsaved = "b";
  }
  if (random.Chance(60)) in["state"] = Array::Uniform(random, wide, state);
  training.forward.results = {{"y", {trains && name == "linear_scan" ? wide : type, y}},
                              {"final", {wide, state}}};
  for (const auto& [each, array] : in) {
    if (!trains || random.Chance(15)) continue;
    training.gradients["d_" + each] = split.count(each) ? split[each] : Array{wide, array.dims};
    if (split.count(each)) training.terms["d_" + each] = {each, 2};
  }
  if (random.Chance(85)) training.cotangents["d_y"] = draw(y);
  if (random.Chance(70)) training.cotangents["d_final"] = Array::Uniform(random, wide, state);
  if (random.Chance(50))
    in["lengths"] = Array::Integers(random, Type::kInt32, {batch}, -1, steps + 1);
  if (random.Chance(40)) {
    in["resets"] = {Type::kBool, {batch, steps}};
    for (double& reset : in["resets"].values) reset = random.Chance(12);
  }
  return training;
}

}  // namespace jax_ext::testing

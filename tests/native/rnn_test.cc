// The recurrent kernels against plain loops, for every cell.
#include <cmath>

#include "tests/native/stored_matrix.h"

namespace jax_ext::testing {
namespace {

using Values = std::vector<double>;

struct Model {
  explicit Model(const Invocation& call)
      : cell(std::get<std::string>(call.attributes.at("cell"))),
        layers(std::get<int64_t>(call.attributes.at("layers"))),
        units(std::get<int64_t>(call.attributes.at("units"))),
        outputs(cell == "lstm_projected" ? std::get<int64_t>(call.attributes.at("projection"))
                                         : units),
        directions(1 + std::get<bool>(call.attributes.at("bidirectional"))),
        rows(units * (cell[0] == 'l'   ? 4
                      : cell[0] == 'g' ? 3
                                       : 1)),
        inputs(call.operands.at("x").dims[2]),
        reverse(std::get<bool>(call.attributes.at("reverse"))),
        biases(std::get<bool>(call.attributes.at("biases"))) {}

  // Where the matrices of layer * directions + direction start.
  int64_t Matrices(int64_t index) const {
    if (index == 0) return 0;
    const int64_t width = index <= directions ? inputs : directions * outputs;
    return Matrices(index - 1) + rows * (width + outputs) +
           (cell == "lstm_projected") * outputs * units;
  }
  int64_t Biases(int64_t index) const {
    return Matrices(layers * directions) + biases * 2 * rows * index;
  }

  void Step(const Values& weights, int64_t index, const Values& x, Values& h, Values& c) const {
    const auto product = [&](int64_t matrix, int64_t bias, int64_t count, const Values& vector) {
      Values sums(count);
      for (int64_t i = 0; i < count; ++i) {
        sums[i] = biases && bias >= 0 ? weights[bias + i] : 0;
        for (double element : vector) sums[i] += weights[matrix++] * element;
      }
      return sums;
    };
    const int64_t w_hh = Matrices(index) + rows * x.size(), b_hh = Biases(index) + rows;
    const Values a = product(Matrices(index), Biases(index), rows, x);
    Values b = product(w_hh, b_hh, rows, h), next(units);
    const auto sum = [&](int gate, int64_t i) { return a[gate * units + i] + b[gate * units + i]; };
    const auto open = [&](int gate, int64_t i) { return 1 / (1 + std::exp(-sum(gate, i))); };
    for (int64_t i = 0; i < units; ++i) {
      if (cell[0] == 'l') {
        c[i] = open(1, i) * c[i] + open(0, i) * std::tanh(sum(2, i));
        next[i] = open(3, i) * std::tanh(c[i]);
      } else if (cell[0] == 'g') {
        next[i] = open(0, i) * (cell == "gru" ? b[2 * units + i] : h[i]);
      } else {
        next[i] = cell == "elman_tanh" ? std::tanh(sum(0, i)) : std::fmax(sum(0, i), 0);
      }
    }
    if (cell == "lstm_projected") next = product(w_hh + rows * outputs, -1, outputs, next);
    if (cell == "gru_reset_before")
      next = product(w_hh + 2 * units * units, b_hh + 2 * units, units, next);
    for (int64_t i = 0; i < units && cell[0] == 'g'; ++i) {
      next[i] = (1 - open(1, i)) * std::tanh(a[2 * units + i] + next[i]) + open(1, i) * h[i];
    }
    h = next;
  }

  const std::string cell;
  const int64_t layers, units, outputs, directions, rows, inputs;
  const bool reverse, biases;
};

Arrays Recur(const Invocation& call, const Arrays& operands) {
  const Model model(call);
  const Array& x = operands.at("x");
  Arrays results = call.results;
  results.erase("saved");
  const auto row = [](const Array& array, int64_t i, int64_t j) {
    const auto first = array.values.begin() + array.Offset({i, j, 0});
    return Values(first, first + array.dims[2]);
  };
  const auto set_row = [&](const char* name, int64_t i, int64_t j, const Values& values) {
    if (!results.count(name)) return;
    Array& array = results[name];
    std::copy(values.begin(), values.end(), array.values.begin() + array.Offset({i, j, 0}));
  };
  for (int64_t b = 0; b < x.dims[0]; ++b) {
    const int64_t length =
        operands.count("lengths") ? Clamp(operands.at("lengths")(b), 0, x.dims[1]) : x.dims[1];
    std::vector<Values> below(length), above(length);
    for (int64_t t = 0; t < length; ++t) below[t] = row(x, b, t);
    for (int64_t index = 0; index < model.layers * model.directions; ++index) {
      const bool backward = model.reverse != index % model.directions;
      Values h = operands.count("h_0") ? row(operands.at("h_0"), index, b) : Values(model.outputs);
      Values c = operands.count("c_0") ? row(operands.at("c_0"), index, b) : Values(model.units);
      for (int64_t step = 0; step < length; ++step) {
        const int64_t t = backward ? length - 1 - step : step;
        if (operands.count("resets") && t + backward < length &&
            operands.at("resets")(b, t + backward)) {
          h = Values(h.size()), c = Values(c.size());
        }
        model.Step(operands.at("weights").values, index, below[t], h, c);
        above[t].insert(above[t].end(), h.begin(), h.end());
      }
      set_row("h_n", index, b, h);
      set_row("c_n", index, b, c);
      if ((index + 1) % model.directions == 0)
        below = std::exchange(above, std::vector<Values>(length));
    }
    for (int64_t t = 0; t < length; ++t) set_row("y", b, t, below[t]);
  }
  return results;
}

const Test recurrent("recurrent", [](Random& random) {
  const Training training = DrawRecurrent(random);
  training.Check(random, [&](const Arrays& operands) { return Recur(training.forward, operands); });
});

const Test prepared_recurrent("prepared_recurrent", [](Random& random) {
  Array flat;
  const Training training = DrawPreparedRecurrent(random, flat);
  training.Check(random, [&](Arrays operands) {
    operands["weights"] = flat;
    return Recur(training.forward, operands);
  });
});

// Replaces the flat weights, or with the prefix "d_" their gradient, by the parts.
Arrays Split(const Model& model, const std::string& prefix, Arrays arrays) {
  const auto flat = arrays.extract(prefix + "weights");
  if (!flat) return arrays;
  auto next = flat.mapped().values.begin();
  const auto take = [&](const char* kind, int64_t index, Dims dims) {
    const std::string name = prefix + kind + "_l" + std::to_string(index / model.directions) +
                             (index % model.directions ? "_reverse" : "");
    for (double& value : (arrays[name] = {flat.mapped().type, dims}).values) value = *next++;
  };
  const int64_t count = model.layers * model.directions, above = model.directions * model.outputs;
  for (int64_t index = 0; index < count; ++index) {
    take("weight_ih", index, {model.rows, index < model.directions ? model.inputs : above});
    take("weight_hh", index, {model.rows, model.outputs});
    if (model.cell == "lstm_projected") take("weight_hr", index, {model.outputs, model.units});
  }
  for (int64_t index = 0; index < count && model.biases; ++index) {
    for (const char* kind : {"bias_ih", "bias_hh"}) take(kind, index, {model.rows});
  }
  return arrays;
}

void ExpectSameBits(const Arrays& actual, const Arrays& expected) {
  for (const auto& [name, array] : actual) {
    Expect(array.values == expected.at(name).values, name + " has other bits");
  }
}

const Test named_parts("named_parts", [](Random& random) {
  const Training training = DrawRecurrent(random);
  const Arrays outputs = training.forward.Run(1);
  ExpectSameBits(InParts(training.forward).Run(3), outputs);
  if (training.gradients.empty()) return;
  const Invocation flat = training.Backward(outputs);
  Invocation named = InParts(flat);
  for (const auto& [name, gradient] : Arrays(named.results)) {
    if (random.Chance(30)) named.results.erase(name);
  }
  ExpectSameBits(named.Run(3), Split(Model(flat), "d_", flat.Run(1)));
});

// The models' arrays along a new leading axis.
Arrays Stacked(const std::vector<Arrays>& models) {
  Arrays stacked = models[0];
  for (auto& [name, array] : stacked) {
    array.dims.insert(array.dims.begin(), models.size());
    for (size_t i = 1; i < models.size(); ++i) {
      const Values& own = models[i].at(name).values;
      array.values.insert(array.values.end(), own.begin(), own.end());
    }
  }
  return stacked;
}

// Two threads take whole models each, and three share each model.
const Test mapped_models("mapped_models", [](Random& random) {
  constexpr int kModels = 9;
  Training training = DrawRecurrent(random);
  while (training.forward.operands.at("weights").dims[0] > 1000) training = DrawRecurrent(random);
  const bool backward = !training.gradients.empty(), named = random.Chance(50);
  std::vector<Arrays> operands, results;
  Invocation call;
  for (int model = 0; model < kModels; ++model) {
    Array& weights = training.forward.operands.at("weights");
    weights = Array::Uniform(random, weights.type, weights.dims, 0.2);
    call = backward ? training.Backward(training.forward.Run(1)) : training.forward;
    if (named) call = InParts(call);
    operands.push_back(call.operands);
    results.push_back(call.Run(1));
  }
  call.operands = Stacked(operands);
  call.results = Stacked(std::vector<Arrays>(kModels, call.results));
  for (int threads : {1, 2, 3}) ExpectSameBits(call.Run(threads), Stacked(results));

  // Models that add to one gradient must do so in one order.
  for (auto& [name, array] : call.results) {
    if (name.find("d_weight") != 0 && name.find("d_bias") != 0) continue;
    array.dims[0] = 1;
    array = {array.type, array.dims};
  }
  ExpectSameBits(call.Run(2), call.Run(1));

  if (!named) return;
  Array& odd = call.operands.at("weight_hh_l0");
  odd.dims[0] = 1;
  odd = {odd.type, odd.dims};
  Expect(Guarded([&] { call.Run(2); }).errc() == xla::ffi::ErrorCode::kInvalidArgument,
         "parts with other batch axes were served");
});

}  // namespace

Invocation InParts(Invocation call) {
  const Model model(call);
  call.operands = Split(model, "", call.operands);
  call.results = Split(model, "d_", call.results);
  return call;
}

Training DrawPreparedRecurrent(Random& random, Array& flat) {
  Training training = DrawRecurrent(random);
  while (training.forward.operands.at("x").type == Type::kFloat64) training = DrawRecurrent(random);
  training.gradients.clear();
  Arrays& operands = training.forward.operands;
  flat = operands.extract("weights").mapped();
  const Model model(training.forward);
  StoredFormat format = DrawFormat(random);
  // A state that is a little off can round another way, so no oracle can follow it for long.
  format.rounds = false;
  training.forward.attributes.merge(format.ToAttributes());
  auto next = flat.values.begin();
  const auto add = [&](int64_t inputs, int64_t outputs) {
    const double size = 1 / std::sqrt(model.units + model.inputs + 8.0);
    const Arrays arrays = format.Draw(random, [] { return 1; }, inputs, outputs, size);
    const StoredMatrix matrix(arrays, training.forward.attributes);
    for (int64_t j = 0; j < outputs; ++j) {
      for (int64_t i = 0; i < inputs; ++i) *next++ = matrix(0, i, j);
    }
    for (const auto& [name, part] : arrays) {
      Array& all = operands.try_emplace(name, part.type, Dims{0, part.dims.back()}).first->second;
      all.values.insert(all.values.end(), part.values.begin(), part.values.end());
      all.dims[0] = all.values.size() / all.dims[1];
    }
  };
  for (int64_t index = 0; index < model.layers * model.directions; ++index) {
    add(index < model.directions ? model.inputs : model.directions * model.outputs, model.rows);
    add(model.outputs, model.rows);
    if (model.cell == "lstm_projected") add(model.units, model.outputs);
  }
  if (model.biases) {
    operands["biases"] = {flat.type, {flat.values.end() - next}};
    operands["biases"].values.assign(next, flat.values.end());
  }
  return training;
}

Training DrawRecurrent(Random& random) {
  const auto [cell, planes] = random.Of<std::pair<std::string, int>>({{"lstm", 5},
                                                                      {"lstm_projected", 6},
                                                                      {"gru", 4},
                                                                      {"gru_reset_before", 4},
                                                                      {"elman_tanh", 1},
                                                                      {"elman_relu", 1}});
  const Type type =
      random.Of({Type::kFloat32, Type::kFloat32, Type::kFloat64, Type::kBfloat16, Type::kFloat16});
  const Type wide = type == Type::kFloat64 ? type : Type::kFloat32;
  const bool is_wide = random.Chance(15);
  const int64_t batch = is_wide ? random.Between(1, 3) : random.Of({0, 1, 2, 3, 5, 7, 13, 30});
  const int64_t steps =
      is_wide ? random.Of({1, 13, 13}) : random.Of({0, 1, 2, 5, 9, batch < 7 ? 70 : 8});

  Training training{{"jax_ext_rnn_forward_v1"}, "jax_ext_rnn_backward_v1", {"saved"}};
  Arrays &operands = training.forward.operands, &results = training.forward.results;
  training.forward.attributes = {
      {"cell", cell},
      {"layers", is_wide ? 1 : random.Between(1, 3)},
      {"units",
       is_wide ? random.Of<int64_t>({70, 200}) : random.Of<int64_t>({1, 3, 4, 8, 9, 16, 17, 33})},
      {"projection", random.Of<int64_t>({1, 7, 17})},
      {"bidirectional", random.Chance(40)},
      {"reverse", random.Chance(30)},
      {"biases", random.Chance(75)}};
  operands["x"] = Array::Uniform(
      random, type,
      {batch, steps, is_wide && random.Chance(50) ? 800 : random.Of({0, 1, 3, 16, 21})});
  const Model model(training.forward);
  const int64_t states = model.layers * model.directions;
  operands["weights"] = Array::Uniform(random, type, {model.Biases(states)},
                                       1 / std::sqrt(model.units + model.inputs + 8.0));
  if (random.Chance(50))
    operands["lengths"] = Array::Integers(random, Type::kInt32, {batch}, -1, steps + 1);
  if (random.Chance(30))
    operands["resets"] = Array::Integers(random, Type::kBool, {batch, steps}, 0, 1);
  results["y"] = {type, {batch, steps, model.directions * model.outputs}};
  for (const std::string state : {"h", "c"}) {
    if (state == "c" && cell[0] != 'l') continue;
    const Dims dims{states, batch, state == "h" ? model.outputs : model.units};
    results[state + "_n"] = {type, dims};
    if (random.Chance(70)) operands[state + "_0"] = Array::Uniform(random, type, dims);
  }
  if (random.Chance(30)) return training;

  for (const auto& [name, result] : results) {
    if (random.Chance(80))
      training.cotangents["d_" + name] = Array::Uniform(random, type, result.dims);
  }
  for (const std::string name : {"x", "weights", "h_0", "c_0"}) {
    if (operands.count(name) && random.Chance(85))
      training.gradients["d_" + name] = {wide, operands[name].dims};
  }
  const int64_t records = model.layers * (planes * model.units + model.outputs);
  results["saved"] = {
      wide, {batch, steps, model.directions * (records + (model.layers - 1) * model.outputs)}};
  return training;
}

}  // namespace jax_ext::testing

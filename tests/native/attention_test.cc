// The attention kernels against plain loops, with all their options.
#include <algorithm>
#include <cmath>

#include "jaxlib_ext/cpu/runtime/features.h"
#include "tests/native/invocation.h"

namespace jax_ext::testing {
namespace {

// The hash is part of the stored format: an exported program must go on dropping the same weights.
bool Kept(const Array& seeds, int64_t b, int64_t head, uint32_t position, uint32_t key,
          double rate) {
  const auto mix = [](uint32_t word, uint32_t salt) {
    word = ((word ^ word >> 16) * 0x21f0aaadu) ^ salt;
    word = (word ^ word >> 15) * 0x735a2d97u;
    return word ^ word >> 15;
  };
  const uint32_t first = seeds(b, head, 0), second = seeds(b, head, 1), stride = 0x9e3779b9;
  const uint32_t start = mix(first + position * stride, second);
  return mix(start + key * stride, mix(second + position * stride, first)) >=
         std::floor(rate * 0x1p32);
}

Arrays Attend(const Invocation& call, const Arrays& operands) {
  const auto number = [&](const char* name, auto fallback) {
    const auto found = call.attributes.find(name);
    return found == call.attributes.end() ? fallback : std::get<decltype(fallback)>(found->second);
  };
  const auto optional = [&](const char* name) {
    return operands.count(name) ? &operands.at(name) : nullptr;
  };
  const auto each = [&](const char* name, int64_t b, int64_t fallback) -> int64_t {
    return optional(name) ? operands.at(name)(b) : fallback;
  };
  const Array &query = operands.at("query"), &key = operands.at("key"),
              &value = operands.at("value");
  const Array *bias = optional("bias"), *mask = optional("mask"), *pages = optional("page_table");
  const Array *slopes = optional("slopes"), *sinks = optional("sinks"),
              *seeds = optional("dropout_seeds");
  const Array *own_ids = optional("query_segments"), *key_ids = optional("key_segments");
  const double scale = number("scale", 0.0) * number("gain", 1.0), cap = number("soft_cap", 0.0);
  const double rate = number("dropout_rate", 0.0);
  const int64_t page = number("page_size", int64_t{1}), far = 1 << 30;
  const int64_t left = number("left_window", far), right = number("right_window", far);
  const int64_t keys = pages ? pages->dims[1] * page : key.dims[1];

  Array output = call.results.at("output"), log_sum_exp = call.results.at("log_sum_exp");
  const int64_t queries = output.dims[1], heads = output.dims[2], width = output.dims[3];
  for (int64_t row = 0; row < output.dims[0] * queries * heads; ++row) {
    const int64_t b = row / heads / queries, t = row / heads % queries, n = row % heads;
    const int64_t k = n / (heads / key.dims[2]), position = t + each("query_offsets", b, 0);
    const int64_t end =
        t < each("query_lengths", b, far) ? Min(keys, each("key_lengths", b, far)) : 0;
    const int64_t first = position - Min(left, each("left_windows", b, far));
    const int64_t last = position + Min(right, each("right_windows", b, far));
    double total = sinks ? std::exp((*sinks)(b, n)) : 0;
    for (int64_t s = Max(0, each("key_starts", b, 0)); s < end; ++s) {
      const int64_t slot = pages ? (*pages)(b, s / page) * page + s % page : s;
      if (slot < 0 || slot >= key.dims[1] || s < first || s > last) continue;
      if ((mask && !(*mask)(b, n, t, s)) || (own_ids && (*own_ids)(b, t) != (*key_ids)(b, s)))
        continue;
      double logit = 0;
      const int64_t q_at = query.Offset({b, t, n, 0}), k_at = key.Offset({b, slot, k, 0});
      for (int64_t i = 0; i < key.dims[3]; ++i)
        logit += scale * query.values[q_at + i] * key.values[k_at + i];
      if (const Array* own = optional("query_exponents")) logit *= std::exp2((*own)(b, t, n));
      if (const Array* own = optional("key_exponents")) logit *= std::exp2((*own)(b, s, k));
      if (cap > 0) logit = cap * std::tanh(logit / cap);
      if (bias) logit += (*bias)(b, n, t, s);
      if (const Array* table = optional("relative_bias")) {
        const int64_t radius = table->dims[2] / 2;
        logit += (*table)(b, n, radius + Clamp(s - position, -radius, radius));
      }
      if (slopes) logit -= (*slopes)(b, n) * std::abs(position - s);
      const double weight = std::exp(logit);
      total += weight;
      if (seeds && !Kept(*seeds, b, n, position, s, rate)) continue;
      const int64_t v_at = value.Offset({b, slot, k, 0});
      for (int64_t i = 0; i < width; ++i)
        output.values[row * width + i] += weight / (1 - rate) * value.values[v_at + i];
    }
    for (int64_t i = 0; i < width && total > 0; ++i) output.values[row * width + i] /= total;
    log_sum_exp.values[row] = std::log(total);
  }
  return {{"output", output}, {"log_sum_exp", log_sum_exp}};
}

void Check(Random& random, const Training& training) {
  training.Check(random,
                 [&](const Arrays& operands) { return Attend(training.forward, operands); });
}

// One head of width 2, with no options.
Training Plain(Random& random, int64_t queries, int64_t keys) {
  Training training{{"jax_ext_attention_forward_v1"},
                    "jax_ext_attention_backward_v1",
                    {"output", "row_max", "row_sum"}};
  for (const std::string name : {"query", "key", "value"}) {
    const Dims dims{1, name == "query" ? queries : keys, 1, 2};
    training.forward.operands[name] = Array::Uniform(random, Type::kFloat32, dims, 2);
  }
  training.forward.results = {{"output", {Type::kFloat32, {1, queries, 1, 2}}},
                              {"log_sum_exp", {Type::kFloat32, {1, queries, 1}}}};
  training.forward.attributes["scale"] = 1.0;
  return training;
}

void AddGradients(Random& random, Training& training) {
  Arrays& results = training.forward.results;
  results["row_max"] = results["row_sum"] = results["log_sum_exp"];
  training.cotangents["d_output"] = Array::Uniform(random, Type::kFloat32, results["output"].dims);
  for (const std::string name : {"query", "key", "value"}) {
    training.gradients["d_" + name] = {Type::kFloat32, training.forward.operands[name].dims};
  }
}

const Test attention("attention", [](Random& random) { Check(random, DrawAttention(random)); });

const Test split_keys("keys_split_between_tasks", [](Random& random) {
  Check(random, Plain(random, 1, random.Between(512, 2000)));
});

const Test chunks("windows_that_just_reach_a_chunk", [](Random& random) {
  Training training = Plain(random, 260, 260);
  training.forward.attributes["left_window"] = random.Between(0, 2);
  training.forward.attributes["right_window"] = random.Between(0, 2);
  AddGradients(random, training);
  Check(random, training);
});

const Test documents("packed_documents", [](Random& random) {
  const int64_t queries = random.Of({64, 300, 700}), keys = random.Of({256, 700});
  const int64_t size = random.Of({1, 30, 200}), kinds = random.Of({3, 1000});
  Training training = Plain(random, queries, keys);
  for (const auto& [name, length] :
       {std::pair{"query_segments", queries}, {"key_segments", keys}}) {
    Array ids(Type::kInt32, {1, length});
    const int64_t shift = random.Between(0, size);
    for (int64_t at = 0; at < length; ++at) ids.values[at] = (at + shift) / size % kinds - 1;
    training.forward.operands[name] = ids;
  }
  AddGradients(random, training);
  Check(random, training);
});

const Test hidden("hidden_nan", [](Random& random) {
  const int64_t keys = random.Between(1, 100);
  Training training = Plain(random, random.Of({1, 2, 20}), keys);
  Arrays& operands = training.forward.operands;
  operands["mask"] = Array::Integers(random, Type::kBool, {1, 1, 1, keys}, 0, 1);
  for (int64_t key = 0; key < keys; ++key) {
    if (operands["mask"].values[key]) continue;
    operands[random.Of({"key", "value"})].values[2 * key] = random.Of({NAN, INFINITY});
  }
  if (random.Chance(50)) AddGradients(random, training);
  Check(random, training);
});

// Each element is held to its own size, so that a tiny one cannot be lost beside a huge one.
const Test overflow("sums_that_overflow", [](Random& random) {
  const int64_t keys = random.Of({64, 300, 700});
  Invocation call = Plain(random, random.Of({1, 3, 70}), keys).forward;
  const float sizes[] = {1e37f, 2e-38f};
  for (int64_t i = 0; i < 2 * keys; ++i) call.operands["value"].values[i] = sizes[i % 2];
  for (double& element : call.operands["query"].values) element = 0;
  for (const std::string& instructions : InstructionSetsToTest()) {
    SelectInstructionSet(instructions);
    const std::vector<double> output = call.Run(1).at("output").values;
    Expect(output == call.Run(3).at("output").values, "the output depends on the threads");
    for (size_t i = 0; i < output.size(); ++i) {
      Expect(std::abs(output[i] / sizes[i % 2] - 1) < 3e-5, "a mean of equal values is another");
    }
  }
});

const Test large_gradient("a_gradient_that_overflows_without_its_scale", [](Random& random) {
  Training training = Plain(random, random.Of({1, 20}), 2);
  training.forward.attributes["scale"] = 0.125;
  Arrays& operands = training.forward.operands;
  for (double& element : operands["query"].values) element = 0;
  operands["key"].values = {0x1p10, 0x1p10, -0x1p10, -0x1p10};
  operands["value"].values = {0x1p120, 0, -0x1p120, 0};
  AddGradients(random, training);
  for (double& element : training.cotangents["d_output"].values) element = 1;
  for (const std::string& instructions : InstructionSetsToTest()) {
    SelectInstructionSet(instructions);
    const Arrays gradients = training.Backward(training.forward.Run(1)).Run(1);
    for (double element : gradients.at("d_query").values) Expect(element == 0x1p127, "d_query");
  }
});

// The oracle's exponentials reach to about -700, where a float's rounding already shows.
const Test far_keys("alibi_with_far_keys", [](Random& random) {
  const int64_t queries = random.Of({1, 3, 40}), keys = 800;
  Training training = Plain(random, queries, keys);
  Arrays& operands = training.forward.operands;
  operands["slopes"] = Array(Type::kFloat32, {1, 1});
  operands["slopes"].values[0] = random.Of({0.85f, -0.85f});
  operands["mask"] = Array::Integers(random, Type::kBool, {1, 1, queries, keys}, 0, 1);
  for (int64_t i = 0; i < queries * keys; ++i) operands["mask"].values[i] *= i % keys >= 730;
  if (random.Chance(50)) {
    AddGradients(random, training);
    training.forward.results["row_origin"] = {Type::kInt32, {1, queries, 1}};
    training.saved.push_back("row_origin");
  }
  Check(random, training);
});

}  // namespace

Training DrawAttention(Random& random) {
  const bool is_small = random.Chance(25);  // Many small heads have their own kernel.
  const auto length = [&] {
    if (is_small) return random.Of({1, 2, 3, 5, 9, 17});
    return random.Of({0, 1, 3, 7, 8, 9, 16, 17, 33, 63, 64, 65, 130});
  };
  const auto some_width = [&] {
    if (is_small) return random.Of({1, 2, 3, 5, 8, 17});
    return random.Of({0, 1, 3, 4, 7, 8, 16, 17, 24, 40, 70});
  };
  const bool decodes = random.Chance(35), trains = random.Chance(decodes ? 20 : 70),
             is_long = !is_small && random.Chance(20);
  const bool has_many_heads = is_small && random.Chance(40);
  const int64_t batch = has_many_heads ? random.Between(1, 5)
                        : is_small     ? random.Between(16, 35)
                                       : random.Between(1, 2);
  const int64_t key_heads = has_many_heads ? CeilDiv(random.Between(16, 35), batch)
                                           : random.Of({1, 1, 2, decodes ? 19 : 3});
  const int64_t heads = key_heads * random.Of({1, 1, 2, 3});
  const int64_t queries = decodes ? random.Between(1, 2) : is_long && heads == 1 ? 300 : length();
  const int64_t keys = is_long ? random.Of({257, 600}) : length(), width = some_width();
  const int64_t value_width = random.Chance(30) ? some_width() : width;
  const Type type =
      random.Of({Type::kFloat32, Type::kFloat32, Type::kFloat64, Type::kBfloat16, Type::kFloat16});
  const Type wide = type == Type::kFloat64 ? type : Type::kFloat32;

  Training training{{"jax_ext_attention_forward_v1"},
                    "jax_ext_attention_backward_v1",
                    {"output", "row_max", "row_sum"}};
  Arrays &operands = training.forward.operands, &results = training.forward.results;
  auto& attributes = training.forward.attributes;
  const auto sometimes = [&] { return random.Chance(22); };
  const auto unless_small = [&] { return !is_small && sometimes(); };
  const auto or_one = [&](int64_t size) { return random.Chance(30) ? 1 : size; };
  const auto integers = [&](const char* name, Dims dims, int64_t low, int64_t high) {
    operands[name] = Array::Integers(random, Type::kInt32, dims, low, high);
  };
  int64_t slots = keys, seen = keys;
  if (!trains && unless_small()) {
    const int64_t page = random.Of({1, 5, 16, 64}), pages = CeilDiv(keys, page);
    attributes["page_size"] = page, slots = page * (pages + 1), seen = page * pages;
    integers("page_table", {batch, pages}, -1, pages + 1);
  }
  operands["query"] = Array::Uniform(random, type, {or_one(batch), queries, heads, width}, 2);
  operands["key"] = Array::Uniform(random, type, {or_one(batch), slots, key_heads, width}, 2);
  operands["value"] = Array::Uniform(random, type, {or_one(batch), slots, key_heads, value_width});
  attributes["scale"] = 1 / std::sqrt(width + 1.0);
  const auto pairs = [&] {
    return Dims{or_one(batch), or_one(heads), or_one(queries), or_one(seen)};
  };
  if (sometimes()) operands["bias"] = Array::Uniform(random, type, pairs(), 2);
  if (sometimes()) operands["mask"] = Array::Integers(random, Type::kBool, pairs(), 0, 1);
  if (sometimes()) attributes["left_window"] = random.Of<int64_t>({0, 1, 20, 64});
  if (random.Chance(40)) attributes["right_window"] = random.Of<int64_t>({0, 0, 1, 20});
  if (random.Chance(10)) integers("left_windows", {batch}, -5, 70);
  if (random.Chance(10)) integers("right_windows", {batch}, -5, 70);
  if (sometimes()) integers("query_lengths", {batch}, -1, queries + 1);
  if (sometimes()) integers("key_lengths", {batch}, -1, seen + 1);
  if (sometimes()) integers("key_starts", {batch}, -1, seen / 2);
  if (decodes || sometimes()) integers("query_offsets", {batch}, -3, seen + 3);
  if (unless_small()) {
    integers("query_segments", {batch, queries}, 0, 2);
    integers("key_segments", {batch, seen}, 0, 2);
    std::vector<double>& ids = operands["key_segments"].values;
    if (random.Chance(50)) std::sort(ids.begin(), ids.end());
  }
  if (unless_small()) integers("query_exponents", {or_one(batch), queries, heads}, -1, 1);
  if (slots == seen && unless_small()) integers("key_exponents", {batch, seen, key_heads}, -1, 0);
  if (unless_small()) operands["slopes"] = Array::Uniform(random, wide, {1, heads}, 0.01);
  if (unless_small()) {
    const Dims dims{batch, heads, random.Of({1, 7, 81})};
    operands["relative_bias"] = Array::Uniform(random, wide, dims, 2);
  }
  if (unless_small()) operands["sinks"] = Array::Uniform(random, wide, {1, heads}, 3);
  if (unless_small()) {
    attributes["soft_cap"] = 1.5;
  } else if (sometimes()) {
    attributes["gain"] = 2.0;
  }
  if (unless_small()) {
    operands["dropout_seeds"] =
        Array::Integers(random, Type::kUint32, {batch, heads, 2}, 0, UINT32_MAX);
    attributes["dropout_rate"] = 0.3;
  }

  const Dims rows{batch, queries, heads}, outputs{batch, queries, heads, value_width};
  results = {{"output", {trains ? wide : type, outputs}}, {"log_sum_exp", {wide, rows}}};
  if (!trains) return training;
  results["row_max"] = results["row_sum"] = {wide, rows};
  if (operands.count("slopes") && random.Chance(70)) {  // Some exported programs lack it.
    results["row_origin"] = {Type::kInt32, rows};
    training.saved.push_back("row_origin");
  }
  training.cotangents["d_output"] = Array::Uniform(random, type, outputs);
  if (sometimes()) training.cotangents["d_log_sum_exp"] = Array::Uniform(random, wide, rows);
  for (const std::string name : {"query", "key", "value", "bias"}) {
    if (operands.count(name) && random.Chance(85))
      training.gradients["d_" + name] = {wide, operands[name].dims};
  }
  if (operands.count("relative_bias")) {
    const Dims terms{batch, CeilDiv(queries, 64), heads, operands["relative_bias"].dims[2]};
    training.gradients["d_relative_terms"] = {wide, terms};
    training.terms["d_relative_terms"] = {"relative_bias", 1};
  }
  return training;
}

}  // namespace jax_ext::testing

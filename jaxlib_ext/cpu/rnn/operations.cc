// The recurrent targets: they check a call's buffers and run the selected kernels.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/runtime/targets.h"
#include "jaxlib_ext/ffi/prepared_buffers.h"

namespace jax_ext {
namespace {

constexpr double kGroupWork = 1e5;     // Setting up a group takes as long as these multiply-adds.
constexpr int64_t kGroupsForEach = 4;  // Fewer for each thread would share the work unevenly.

using Parts = std::vector<StoredPart>;

// Appends the parameters, or their gradients: places in `flat`, or buffers under PyTorch's names.
void TakeParts(Call& call, const RnnProblem& p, const Tensor& flat, bool gradients, Parts& parts) {
  static constexpr const char* kNames[kParts] = {"weight_ih", "weight_hh", "weight_hr", "bias_ih",
                                                 "bias_hh"};
  const auto take = [&](const std::string& name, Shape shape) {
    Tensor tensor = gradients
                        ? call.Result(name.c_str(), {p.compute}, shape, Broadcast::kBatchAxes)
                        : Required(call.Operand(name.c_str(), FloatingTypes(p.compute), shape));
    tensor.name = "";  // The string is about to go.
    return tensor;
  };
  const int64_t rows = p.traits.gates * p.units;
  const bool projects = p.traits.second_stage == SecondStage::kProjection;
  Tensor first;
  for (int64_t index = 0; index < p.StateCount(); ++index) {
    const int64_t layer = index / p.directions, direction = index % p.directions;
    const WeightOffsets at = p.Offsets(layer, direction);
    const int64_t offsets[] = {at.input, at.hidden, at.projection, at.input_bias, at.hidden_bias};
    for (int part = 0; part < kParts; ++part) {
      StoredPart& stored = parts.emplace_back();
      if (part == kProjection ? !projects : part >= kInputBias && !p.has_biases) continue;
      if (!p.in_parts) {
        stored = {flat, offsets[part]};
        continue;
      }
      std::string name = gradients ? "d_" : "";
      name.append(kNames[part]).append("_l").append(std::to_string(layer));
      if (direction == 1) name += "_reverse";
      stored.tensor = part == kInput        ? take(name, {rows, p.InputWidth(layer)})
                      : part == kHidden     ? take(name, {rows, p.outputs})
                      : part == kProjection ? take(name, {p.outputs, p.units})
                                            : take(name, {rows});
      if (!stored.tensor) continue;
      if (!first) first = stored.tensor;
      Check(std::equal(first.dims, first.dims + p.batch.rank, stored.tensor.dims),
            "weights: expected the same batch axes in all the parts, and in all their gradients");
    }
  }
}

// Sets the places of the parameters, their scales and their zero points in prepared weights, which
// have the order of the flat ones.
void TakePreparedParts(Call& call, const RnnProblem& p, StoredPart* parts, StoredPart* scales,
                       StoredPart* zero_points) {
  Check(p.compute == Type::kFloat32, "x: expected at most 32 bits with prepared weights");
  const int64_t rows = p.traits.gates * p.units;
  const int64_t projected = p.traits.second_stage == SecondStage::kProjection ? p.outputs : 0;
  int64_t lines = 0, groups = 0;
  for (int64_t index = 0; index < p.StateCount(); ++index) {
    const int64_t depths[] = {p.InputWidth(index / p.directions), p.outputs, p.units};
    for (int part : {kInput, kHidden, kProjection}) {
      parts[index * kParts + part].offset = lines * p.format.LineElements();
      scales[index * kParts + part].offset = groups * kPreparedWidth;
      const int64_t own = PreparedPanels(part == kProjection ? projected : rows);
      groups += own * p.format.Groups(depths[part]);
      lines += own * p.format.Lines(depths[part]);
    }
    parts[index * kParts + kInputBias].offset = 2 * index * rows;
    parts[index * kParts + kHiddenBias].offset = (2 * index + 1) * rows;
  }
  const auto [values, factors, zeros] =
      TakePrepared(call, p.format, {lines, p.format.LineElements()}, {groups, kPreparedWidth});
  const Tensor biases =
      p.has_biases
          ? Required(call.Operand("biases", FloatingTypes(p.compute), {2 * p.StateCount() * rows}))
          : Tensor{};
  for (const Tensor& other : {factors, zeros, biases}) {
    Check(!other || std::equal(values.dims, values.dims + p.batch.rank, other.dims),
          "scales, zero_points, biases: expected the batch axes of the panels");
  }
  for (int64_t i = 0; i < p.StateCount() * kParts; ++i) {
    const bool is_bias = i % kParts >= kInputBias;
    parts[i].tensor = is_bias ? biases : values;
    if (is_bias) continue;
    scales[i].tensor = factors;
    zero_points[i] = {zeros, scales[i].offset};
  }
}

RnnProblem ReadProblem(Call& call, bool backward, Parts& parts) {
  RnnProblem p{};
  const Tensor x = Required(call.Peek("x"));
  p.batch = call.LeadingAxes(x.rank - 3);
  const int64_t* dims = x.dims + p.batch.rank;
  p.rows = dims[0];
  p.steps = dims[1];
  p.inputs = dims[2];
  p.compute = ComputeType(x.type);

  // These describe the model, and so the weights' layout. The data's sizes come from its buffers.
  p.cell = CellNamed(call.Attribute<std::string_view>("cell"));
  p.traits = TraitsOf(p.cell);
  p.layers = call.Attribute<int64_t>("layers");
  p.directions = call.Attribute<bool>("bidirectional") ? 2 : 1;
  p.reverse = call.Attribute<bool>("reverse");
  p.has_biases = call.Attribute<bool>("biases");
  const bool may_round = call.Attribute("bfloat16_products", false) && p.compute == Type::kFloat32;
  p.precision = may_round ? Type::kBfloat16 : p.compute;
  p.units = call.Attribute<int64_t>("units");
  call.Ignore("projection");
  const bool projects = p.traits.second_stage == SecondStage::kProjection;
  p.outputs = projects ? call.Attribute<int64_t>("projection") : p.units;
  Check(p.layers >= 1 && p.layers <= kMaxRnnLayers, "layers: expected 1 to 4,096");
  Check(Min(p.units, p.outputs) >= 1 && Max(p.inputs, Max(p.units, p.outputs)) <= kMaxRnnWidth,
        "units, projection, x: expected at least one unit, and widths of at most 4,194,304");

  p.prepared = !backward && call.Peek("panels");
  p.in_parts = p.prepared || call.Peek("weight_ih_l0");
  p.Take(call, backward, FloatingTypes(p.compute));
  const int64_t count = p.StateCount() * kParts;
  parts.reserve(4 * count);
  if (!p.prepared) TakeParts(call, p, p.weights, /*gradients=*/false, parts);
  if (backward) TakeParts(call, p, p.d_weights, /*gradients=*/true, parts);
  parts.resize(4 * count);
  if (p.prepared) {
    p.format = ReadPreparedFormat(call);
    TakePreparedParts(call, p, &parts[0], &parts[2 * count], &parts[3 * count]);
  }
  p.parts = parts.data();
  p.d_parts = p.parts + count;
  p.scales = p.d_parts + count;
  p.zero_points = p.scales + count;
  for (const Tensor& sums : {p.d_x, p.d_weights}) CheckType(sums, {p.compute});
  p.resets = call.Operand("resets", {Type::kBool}, {p.rows, p.steps});
  const Shape saved = {p.rows, p.steps, p.SavedWidth()};
  p.saved = backward ? Required(call.Operand("saved", {p.compute}, saved))
                     : call.Result("saved", {p.compute}, saved);
  call.CheckAllTaken();
  return p;
}

// Runs each stretch of batch elements that share their weights, and those weights' gradient.
void EachGroup(const RnnProblem& p, RnnKernel* kernel, const Team& team) {
  const Tensor& weights = p.parts[kInput].tensor;
  Tensor gradient;  // Any one that has elements.
  for (int64_t i = 0; i < p.StateCount() * kParts; ++i) {
    const Tensor& own = p.d_parts[i].tensor;
    if (own.Bytes() == 0) continue;
    if (p.batch.size == 0 || p.rows == 0) std::memset(own.data, 0, own.Bytes());
    gradient = own;
  }
  if (p.batch.size == 0 || p.rows == 0) return;
  int64_t size = 1;
  bool shares_gradient = false;
  int axis = p.batch.rank - 1;
  for (; axis >= 0 && weights.dims[axis] == 1 && (!gradient || gradient.dims[axis] == 1); --axis) {
    size *= p.batch.dims[axis];
  }
  for (; axis >= 0; --axis) shares_gradient |= gradient && gradient.dims[axis] < p.batch.dims[axis];

  // With enough groups, each goes to one thread, and the threads never wait for each other.
  const int64_t groups = p.batch.size / size;
  const double work = kGroupWork + 1.0 * size * p.rows * p.steps * p.WeightCount();
  const int workers = team.WorkersFor(groups * work, groups);
  if (workers > 1 && groups >= kGroupsForEach * workers && !shares_gradient) {
    std::atomic<bool> out_of_memory{false};
    team.Run(workers, 1, groups, [&](int, int64_t, int64_t group) {
      try {
        Sequences sequences(p, {group * size, (group + 1) * size}, /*first_use=*/true);
        kernel(p, sequences, Team(1, [](Team::Job) {}));
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    });
    if (out_of_memory) throw std::bad_alloc();
    return;
  }
  const char* last_place = nullptr;
  for (int64_t first = 0; first < p.batch.size; first += size) {
    const char* place = gradient.Select(p.batch, first).data;
    const bool first_use = first == 0 || place > last_place;
    if (first_use) last_place = place;
    Sequences sequences(p, {first, first + size}, first_use);
    kernel(p, sequences, team);
  }
}

void RnnForward(Call& call, const Team& team) {
  Parts parts;
  const RnnProblem p = ReadProblem(call, /*backward=*/false, parts);
  EachGroup(p, RecurForward(p.compute), team);
}

void RnnBackward(Call& call, const Team& team) {
  Parts parts;
  const RnnProblem p = ReadProblem(call, /*backward=*/true, parts);
  EachGroup(p, RecurBackward(p.compute), team);
}

const Registration<RnnForward> forward_target("jax_ext_rnn_forward_v1");
const Registration<RnnBackward> backward_target("jax_ext_rnn_backward_v1");

}  // namespace
}  // namespace jax_ext

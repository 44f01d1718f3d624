// Attention's targets: they check a call's buffers and run the selected kernels.
#include <algorithm>
#include <cmath>
#include <vector>

#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/attention/key_bounds.h"
#include "jaxlib_ext/cpu/runtime/targets.h"

namespace jax_ext {
namespace {

// Wider than any sequence, and small enough to add to a position.
constexpr int64_t kNoWindow = int64_t{1} << 60;

int64_t ReadWindow(Call& call, const char* name) {
  const int64_t window = call.Attribute<int64_t>(name, kNoWindow);
  Check(window >= 0, "left_window, right_window: expected values of at least 0");
  return Min(window, kNoWindow);
}

void ReadPages(Call& call, AttentionProblem& p) {
  const Tensor table = call.Peek("page_table");
  if (!table) return call.Ignore("page_size");
  CheckRank(table, p.batch.rank + 1);
  const int64_t pages = table.dims[p.batch.rank];
  p.page_table = Required(call.Operand("page_table", {Type::kInt32}, {pages}));
  p.slots = p.keys;
  p.page_size = call.Attribute<int64_t>("page_size");
  Check(p.page_size > 0 && p.slots % p.page_size == 0,
        "page_size: expected a divisor of the pool's length");
  Check(!__builtin_mul_overflow(pages, p.page_size, &p.keys) && p.keys < kNoWindow,
        "page_table: too many keys");
}

// Reads what decides which keys a query sees.
void ReadMasks(Call& call, AttentionProblem& p) {
  p.mask = call.Operand("mask", {Type::kBool}, {p.heads, p.queries, p.keys}, Broadcast::kAllAxes);
  p.query_lengths = call.Operand("query_lengths", {Type::kInt32}, {});
  p.key_lengths = call.Operand("key_lengths", {Type::kInt32}, {});
  p.query_offsets = call.Operand("query_offsets", {Type::kInt32}, {});
  p.key_starts = call.Operand("key_starts", {Type::kInt32}, {});
  p.left_windows = call.Operand("left_windows", {Type::kInt32}, {});
  p.right_windows = call.Operand("right_windows", {Type::kInt32}, {});
  p.left_window = ReadWindow(call, "left_window");
  p.right_window = ReadWindow(call, "right_window");
  p.query_segments = call.Operand("query_segments", {Type::kInt32}, {p.queries});
  p.key_segments = call.Operand("key_segments", {Type::kInt32}, {p.keys});
  Check(!p.query_segments == !p.key_segments,
        "query_segments, key_segments: expected both or neither");
}

// They are nearly always all 0, and are then left out so that they cost nothing.
Tensor ReadExponents(Call& call, const char* name, int64_t length, int64_t heads) {
  const Tensor exponents = call.Operand(name, {Type::kInt32}, {length, heads});
  if (!exponents) return exponents;
  const auto* first = reinterpret_cast<const int32_t*>(exponents.data);
  const bool any = std::any_of(first, first + exponents.Elements(), [](int32_t x) { return x; });
  if (any) return exponents;
  call.Ignore(name);
  return {name};
}

// Reads what changes the logits or the weights.
void ReadModifiers(Call& call, AttentionProblem& p) {
  p.scale = call.Attribute<double>("scale");
  p.gain = call.Attribute<double>("gain", 1.0);
  p.soft_cap = call.Attribute<double>("soft_cap", 0.0);
  Check(std::isfinite(p.scale), "scale: expected a finite value");
  Check(std::isfinite(p.gain) && p.gain >= 1, "gain: expected a finite value of at least 1");
  Check(std::isfinite(p.soft_cap) && p.soft_cap >= 0 && (p.soft_cap == 0 || p.gain == 1),
        "soft_cap: expected a finite value of at least 0, and no gain");
  if (p.soft_cap == 0) call.Ignore("soft_cap");
  p.query_exponents = ReadExponents(call, "query_exponents", p.queries, p.heads);
  p.key_exponents = ReadExponents(call, "key_exponents", p.keys, p.key_heads);

  p.bias = call.Operand("bias", FloatingTypes(p.compute), {p.heads, p.queries, p.keys},
                        Broadcast::kAllAxes);
  p.slopes = call.Operand("slopes", {p.compute}, {p.heads});
  p.sinks = call.Operand("sinks", {p.compute}, {p.heads});

  if (const Tensor table = call.Peek("relative_bias")) {
    CheckRank(table, p.batch.rank + 2);
    p.radius = table.dims[table.rank - 1] / 2;
    p.relative_bias = call.Operand("relative_bias", {p.compute}, {p.heads, 2 * p.radius + 1});
  }

  p.kept = call.Operand("kept", {Type::kBool}, {p.heads, p.queries, p.keys}, Broadcast::kAllAxes);
  p.dropout_seeds = call.Operand("dropout_seeds", {Type::kUint32}, {p.heads, 2});
  if (!p.dropout_seeds) call.Ignore("dropout_rate");
  p.dropout_rate = p.dropout_seeds ? call.Attribute<double>("dropout_rate") : 0;
  Check(p.dropout_rate >= 0 && p.dropout_rate < 1, "dropout_rate: expected at least 0 and below 1");
}

// Reads what both passes share.
AttentionProblem ReadProblem(Call& call) {
  AttentionProblem p{};
  const Tensor output = Required(call.Peek("output")), key = Required(call.Peek("key"));
  p.batch = call.LeadingAxes(output.rank - 3);
  CheckRank(key, output.rank);
  const int64_t *output_dims = output.dims + p.batch.rank, *key_dims = key.dims + p.batch.rank;
  p.queries = output_dims[0];
  p.heads = output_dims[1];
  p.value_width = output_dims[2];
  p.keys = key_dims[0];
  p.key_heads = key_dims[1];
  p.width = key_dims[2];
  p.group = p.key_heads ? p.heads / p.key_heads : 0;
  Check(p.group * p.key_heads == p.heads, "query: expected a multiple of the key's heads");

  p.compute = ComputeType(call.Peek("query").type);
  const Types floating = FloatingTypes(p.compute);
  p.query = Required(call.Operand("query", floating, {p.queries, p.heads, p.width}));
  p.key = Required(call.Operand("key", floating, {p.keys, p.key_heads, p.width}));
  p.value = Required(call.Operand("value", floating, {p.keys, p.key_heads, p.value_width}));
  ReadPages(call, p);
  ReadMasks(call, p);
  ReadModifiers(call, p);
  return p;
}

// A gradient has its operand's trailing axes, and is summed over batch axes where it has size 1.
Tensor ReadGradient(Call& call, const char* name, const Tensor& operand,
                    const AttentionProblem& p) {
  Check(operand || !call.Peek(name), "a gradient was asked for an operand that the call lacks");
  if (!operand) return {name};
  const int64_t* dims = operand.dims + p.batch.rank;
  return call.Result(name, {p.compute}, {dims[0], dims[1], dims[2]}, Broadcast::kBatchAxes);
}

// Decoding reads its keys in place, while `AttendSmallHeads` transposes them for only a few rows.
// These limits, in elements, are where the two were measured to break even.
bool IsFasterToDecode(const AttentionProblem& p, double elements_in_head) {
  constexpr double kFewRows = 4, kMostElements = 2048, kForAHead = 192, kForAnExample = 2048;
  if (1.0 * p.queries * p.group > kFewRows) return false;
  if (elements_in_head > kMostElements) return true;
  return !p.d_output && p.key_heads * (elements_in_head - kForAHead) > kForAnExample;
}

// If this holds for a forward pass, it holds for the backward pass, which has at least as many
// examples. So no kernel that would round the logits otherwise meets residuals from this one.
bool HasSmallHeads(const Call& call, const AttentionProblem& p) {
  constexpr int64_t kFullLanes = 16, kMostElements = 4096, kMostWork = 32768;
  const bool takes_options = call.UsesOnly(
      {"query",         "key",          "value",         "bias",          "mask",
       "query_lengths", "key_lengths",  "key_starts",    "query_offsets", "left_window",
       "right_window",  "left_windows", "right_windows", "scale",         "gain",
       "output",        "row_max",      "row_sum",       "d_output",      "d_log_sum_exp"});
  if (!takes_options || 1.0 * p.batch.size * p.key_heads < kFullLanes) return false;
  const double rows = 1.0 * p.queries * p.group, widths = p.width + p.value_width;
  const double elements = (rows + p.keys) * widths, work = rows * p.keys * (widths + 16);
  if (work == 0 || p.width == 0 || p.value_width == 0) return false;
  return elements <= kMostElements && work <= kMostWork && !IsFasterToDecode(p, elements);
}

// The kernel takes each row's mean gradient from the output. That rounding is the same for all of
// the row's keys, so it adds up in a gradient that sums over them. A first pass measures it.
void Differentiate(const Call& call, AttentionProblem& p, const Team& team) {
  constexpr double kLeastEarlyScale = 0x1p-32;  // Less would make ordinary gradients underflow.
  const double size = std::clamp(std::abs(p.scale * p.gain), kLeastEarlyScale, 1.0);
  p.early_scale = std::ldexp(1.0, std::ilogb(size));
  if (HasSmallHeads(call, p)) return AttendSmallHeads(p.compute)(p, team);
  const auto kernel = AttendBackward(p.compute);
  const SegmentSpans spans(p);
  const bool sums_over_keys = p.d.row_slopes || (p.d.bias && p.d.bias.dims[p.d.bias.rank - 1] == 1);
  if (!sums_over_keys || p.batch.size == 0) return kernel(p, team);

  std::vector<int64_t> dims(p.batch.dims, p.batch.dims + p.batch.rank);
  dims.insert(dims.end(), {p.heads, p.queries, 1});
  const Scratch memory(p.batch.size, p.heads * p.queries * SizeOf(p.compute));
  AttentionProblem first = p;
  first.d_log_sum_exp = {};
  first.d = {};
  first.d.bias = {"d_bias", memory.Share(0), p.compute, dims.data(), p.batch.rank + 3};
  kernel(first, team);
  p.row_residuals = first.d.bias;
  kernel(p, team);
}

void AttentionForward(Call& call, const Team& team) {
  AttentionProblem p = ReadProblem(call);
  const Shape rows = {p.queries, p.heads}, outputs = {p.queries, p.heads, p.value_width};
  p.output = Required(call.Result("output", FloatingTypes(p.compute), outputs));
  p.log_sum_exp = call.Result("log_sum_exp", {p.compute}, rows);
  p.row_max = call.Result("row_max", {p.compute}, rows);
  p.row_sum = call.Result("row_sum", {p.compute}, rows);
  if (p.slopes) p.row_origin = call.Result("row_origin", {Type::kInt32}, rows);
  call.CheckAllTaken();
  for (const Tensor& result : {p.output, p.log_sum_exp, p.row_max, p.row_sum, p.row_origin}) {
    if (result.Elements() == 0) continue;
    if (HasSmallHeads(call, p)) return AttendSmallHeads(p.compute)(p, team);
    const SegmentSpans spans(p);
    return AttendForward(p.compute)(p, team);
  }
}

void AttentionBackward(Call& call, const Team& team) {
  AttentionProblem p = ReadProblem(call);
  const Shape rows = {p.queries, p.heads}, outputs = {p.queries, p.heads, p.value_width};
  p.output = Required(call.Operand("output", FloatingTypes(p.compute), outputs));
  p.d_output = Required(call.Operand("d_output", FloatingTypes(p.compute), outputs));
  p.row_max = Required(call.Operand("row_max", {p.compute}, rows));
  p.row_sum = Required(call.Operand("row_sum", {p.compute}, rows));
  if (p.slopes) p.row_origin = call.Operand("row_origin", {Type::kInt32}, rows);
  p.d_log_sum_exp = call.Operand("d_log_sum_exp", {p.compute}, rows);
  p.d.query = ReadGradient(call, "d_query", p.query, p);
  p.d.key = ReadGradient(call, "d_key", p.key, p);
  p.d.value = ReadGradient(call, "d_value", p.value, p);
  p.d.bias = ReadGradient(call, "d_bias", p.bias, p);
  p.d.row_slopes = call.Result("d_row_slopes", {p.compute}, {p.queries, p.heads, 1});
  if (p.relative_bias) {
    const Shape terms = {CeilDiv(p.queries, kChunkMultiple), p.heads, 2 * p.radius + 1};
    p.d.relative_bias = call.Result("d_relative_terms", {p.compute}, terms);
  }
  Check(!p.page_table, "page_table: paged attention has no backward pass");
  call.CheckAllTaken();
  for (const Tensor& result :
       {p.d.query, p.d.key, p.d.value, p.d.bias, p.d.row_slopes, p.d.relative_bias}) {
    if (result.Elements() > 0) return Differentiate(call, p, team);
  }
}

const Registration<AttentionForward> forward_target("jax_ext_attention_forward_v1");
const Registration<AttentionBackward> backward_target("jax_ext_attention_backward_v1");

}  // namespace
}  // namespace jax_ext

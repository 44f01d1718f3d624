#include "jaxlib_ext/cpu/attention/operations.h"

#include <cmath>
#include <vector>

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/instruction_set.h"
#include "jaxlib_ext/cpu/scratch.h"

namespace jax_ext {
namespace {

// Wider than any sequence, and small enough to add to a position.
constexpr int64_t kNoWindow = int64_t{1} << 60;

int64_t ReadWindow(const Call& call, const char* name) {
  const int64_t window = call.Attribute<int64_t>(name, kNoWindow);
  Check(window >= 0, "left_window, right_window: expected values of at least 0");
  return Min(window, kNoWindow);
}

void ReadPages(Call& call, AttentionProblem& p) {
  p.page_table = call.OptionalOperand("page_table");
  if (!p.page_table) return;
  CheckRank(p.page_table, p.batch.rank + 1);
  const int64_t pages = p.page_table.dims[p.batch.rank];
  CheckShape(p.page_table, p.batch, {pages}, Broadcast::kBatchAxes);
  CheckType(p.page_table, {Type::kInt32});
  p.slots = p.keys;
  p.page_size = call.Attribute<int64_t>("page_size");
  Check(p.page_size > 0 && p.slots % p.page_size == 0,
        "page_size: expected a divisor of the pool's length");
  Check(!__builtin_mul_overflow(pages, p.page_size, &p.keys) && p.keys < kNoWindow,
        "page_table: too many keys");
}

void ReadModifiers(Call& call, AttentionProblem& p) {
  p.query_segments = call.OptionalOperand("query_segments");
  p.key_segments = call.OptionalOperand("key_segments");
  Check(!p.query_segments == !p.key_segments,
        "query_segments, key_segments: expected both or neither");
  CheckShape(p.query_segments, p.batch, {p.queries}, Broadcast::kBatchAxes);
  CheckShape(p.key_segments, p.batch, {p.keys}, Broadcast::kBatchAxes);
  for (const Tensor& ids : {p.query_segments, p.key_segments}) CheckType(ids, {Type::kInt32});

  p.slopes = call.OptionalOperand("slopes");
  p.sinks = call.OptionalOperand("sinks");
  for (const Tensor& per_head : {p.slopes, p.sinks}) {
    CheckShape(per_head, p.batch, {p.heads}, Broadcast::kBatchAxes);
    CheckType(per_head, {p.compute});
  }

  p.soft_cap = call.Attribute<double>("soft_cap", 0.0);
  Check(std::isfinite(p.soft_cap) && p.soft_cap >= 0 && (p.soft_cap == 0 || p.gain == 1),
        "soft_cap: expected a finite value of at least 0, and no gain");

  p.dropout_seeds = call.OptionalOperand("dropout_seeds");
  CheckShape(p.dropout_seeds, p.batch, {p.heads, 2}, Broadcast::kBatchAxes);
  CheckType(p.dropout_seeds, {Type::kUint32});
  p.dropout_rate = p.dropout_seeds ? call.Attribute<double>("dropout_rate") : 0;
  Check(p.dropout_rate >= 0 && p.dropout_rate < 1, "dropout_rate: expected at least 0 and below 1");
}

// Reads what both passes share.
AttentionProblem ReadProblem(Call& call, Tensor output) {
  AttentionProblem p{};
  p.output = output;
  p.query = call.Operand("query");
  p.key = call.Operand("key");
  p.value = call.Operand("value");
  p.bias = call.OptionalOperand("bias");
  p.mask = call.OptionalOperand("mask");
  p.query_lengths = call.OptionalOperand("query_lengths");
  p.key_lengths = call.OptionalOperand("key_lengths");
  p.left_windows = call.OptionalOperand("left_windows");
  p.right_windows = call.OptionalOperand("right_windows");
  p.query_offsets = call.OptionalOperand("query_offsets");
  p.key_starts = call.OptionalOperand("key_starts");

  p.batch = call.LeadingAxes(output.rank - 3);
  CheckRank(p.key, output.rank);
  const int64_t* output_dims = output.dims + p.batch.rank;
  const int64_t* key_dims = p.key.dims + p.batch.rank;
  p.queries = output_dims[0], p.heads = output_dims[1], p.value_width = output_dims[2];
  p.keys = key_dims[0], p.key_heads = key_dims[1], p.width = key_dims[2];
  p.group = p.key_heads ? p.heads / p.key_heads : 0;
  Check(p.group * p.key_heads == p.heads, "query: expected a multiple of the key's heads");

  CheckShape(p.query, p.batch, {p.queries, p.heads, p.width}, Broadcast::kBatchAxes);
  CheckShape(p.key, p.batch, {p.keys, p.key_heads, p.width}, Broadcast::kBatchAxes);
  CheckShape(p.value, p.batch, {p.keys, p.key_heads, p.value_width}, Broadcast::kBatchAxes);
  ReadPages(call, p);
  for (const Tensor& pairwise : {p.bias, p.mask}) {
    CheckShape(pairwise, p.batch, {p.heads, p.queries, p.keys}, Broadcast::kAllAxes);
  }
  for (const Tensor& per_example : {p.query_lengths, p.key_lengths, p.left_windows, p.right_windows,
                                    p.query_offsets, p.key_starts}) {
    CheckShape(per_example, p.batch, {}, Broadcast::kBatchAxes);
    CheckType(per_example, {Type::kInt32});
  }
  p.compute = p.query.type == Type::kFloat64 ? Type::kFloat64 : Type::kFloat32;
  for (const Tensor& floating : {p.query, p.key, p.value, p.bias, output}) {
    CheckFloating(floating, p.compute);
  }
  CheckType(p.mask, {Type::kBool});
  p.bfloat16_products = SelectedHasBfloat16Products() && p.query.type == Type::kBfloat16 &&
                        p.key.type == Type::kBfloat16;

  p.left_window = ReadWindow(call, "left_window");
  p.right_window = ReadWindow(call, "right_window");
  p.scale = call.Attribute<double>("scale");
  p.gain = call.Attribute<double>("gain", 1.0);
  Check(std::isfinite(p.scale), "scale: expected a finite value");
  Check(std::isfinite(p.gain) && p.gain >= 1, "gain: expected a finite value of at least 1");
  ReadModifiers(call, p);
  return p;
}

void CheckPerRow(const AttentionProblem& p, std::initializer_list<Tensor> tensors,
                 Broadcast broadcast) {
  for (const Tensor& tensor : tensors) {
    CheckShape(tensor, p.batch, {p.queries, p.heads}, broadcast);
    CheckType(tensor, {p.compute});
  }
}

// A gradient has its operand's trailing axes, and is summed over batch axes where it has size 1.
Tensor ReadGradient(Call& call, const char* name, const Tensor& operand,
                    const AttentionProblem& p) {
  const Tensor gradient = call.OptionalResult(name);
  if (!gradient) return gradient;
  Check(static_cast<bool>(operand), "a gradient was asked for an operand that the call lacks");
  const int64_t* dims = operand.dims + p.batch.rank;
  CheckShape(gradient, p.batch, {dims[0], dims[1], dims[2]}, Broadcast::kBatchAxes);
  CheckType(gradient, {p.compute});
  return gradient;
}

// The kernel takes each row's mean gradient from the output. That rounding is the same for all of
// the row's keys, so it adds up in a gradient that sums over them. A first pass measures it.
void Differentiate(AttentionProblem& p, const Team& team) {
  const auto kernel = SelectedKernels(p.compute).attention_backward;
  const bool sums_over_keys = p.d_row_slopes || (p.d_bias && p.d_bias.dims[p.d_bias.rank - 1] == 1);
  if (!sums_over_keys || p.batch.size == 0) return kernel(p, team);

  std::vector<int64_t> dims(p.batch.dims, p.batch.dims + p.batch.rank);
  dims.insert(dims.end(), {p.heads, p.queries, 1});
  const Scratch memory(p.batch.size, p.heads * p.queries * SizeOf(p.compute));
  AttentionProblem first = p;
  first.d_log_sum_exp = first.d_query = first.d_key = first.d_value = first.d_row_slopes = {};
  first.d_bias = {"d_bias", memory.Share(0), p.compute, dims.data(), p.batch.rank + 3};
  kernel(first, team);
  p.row_residuals = first.d_bias;
  kernel(p, team);
}

}  // namespace

void AttentionForward(Call& call, const Team& team) {
  AttentionProblem p = ReadProblem(call, call.Result("output"));
  CheckShape(p.output, p.batch, {p.queries, p.heads, p.value_width}, Broadcast::kNone);
  p.log_sum_exp = call.OptionalResult("log_sum_exp");
  p.row_max = call.OptionalResult("row_max");
  p.row_sum = call.OptionalResult("row_sum");
  CheckPerRow(p, {p.log_sum_exp, p.row_max, p.row_sum}, Broadcast::kNone);
  call.CheckAllTaken();
  for (const Tensor& result : {p.output, p.log_sum_exp, p.row_max, p.row_sum}) {
    if (result.Elements() > 0) return SelectedKernels(p.compute).attention_forward(p, team);
  }
}

void AttentionBackward(Call& call, const Team& team) {
  AttentionProblem p = ReadProblem(call, call.Operand("output"));
  p.d_output = call.Operand("d_output");
  for (const Tensor& tensor : {p.output, p.d_output}) {
    CheckShape(tensor, p.batch, {p.queries, p.heads, p.value_width}, Broadcast::kBatchAxes);
  }
  CheckFloating(p.d_output, p.compute);
  p.row_max = call.Operand("row_max");
  p.row_sum = call.Operand("row_sum");
  p.d_log_sum_exp = call.OptionalOperand("d_log_sum_exp");
  CheckPerRow(p, {p.row_max, p.row_sum, p.d_log_sum_exp}, Broadcast::kBatchAxes);
  p.d_query = ReadGradient(call, "d_query", p.query, p);
  p.d_key = ReadGradient(call, "d_key", p.key, p);
  p.d_value = ReadGradient(call, "d_value", p.value, p);
  p.d_bias = ReadGradient(call, "d_bias", p.bias, p);
  p.d_row_slopes = call.OptionalResult("d_row_slopes");
  CheckShape(p.d_row_slopes, p.batch, {p.queries, p.heads, 1}, Broadcast::kNone);
  CheckType(p.d_row_slopes, {p.compute});
  Check(!p.page_table, "page_table: paged attention has no backward pass");
  call.CheckAllTaken();
  for (const Tensor& result : {p.d_query, p.d_key, p.d_value, p.d_bias, p.d_row_slopes}) {
    if (result.Elements() > 0) return Differentiate(p, team);
  }
}

}  // namespace jax_ext

#include "jaxlib_ext/ffi/prepared_buffers.h"

namespace jax_ext {

PreparedFormat ReadPreparedFormat(Call& call) {
  const Tensor panels = Required(call.Peek("panels"));
  CheckType(panels, {Type::kFloat32, Type::kBfloat16, Type::kFloat16, Type::kInt8, Type::kUint8});
  if (panels.type != Type::kUint8) return {panels.type};
  const auto bits = call.Attribute<int64_t>("bits");
  const auto group_size = call.Attribute<int64_t>("group_size");
  Check(bits == 4 || bits == 8, "bits: expected 4 or 8");
  Check(group_size >= 0 && group_size <= int64_t{1} << 40 && group_size % kInputGrain == 0,
        "group_size: expected a multiple of 16, from 0 to 2^40");
  return {bits == 4 ? Type::kUint4 : Type::kUint8, group_size, call.Attribute<bool>("rounds")};
}

PreparedBuffers TakePrepared(Call& call, const PreparedFormat& format, Shape panels, Shape scales) {
  PreparedBuffers buffers;
  const Type stored = format.is_quantized() ? Type::kUint8 : format.type;
  buffers.panels = Required(call.Operand("panels", {stored}, panels));
  if (format.is_quantized()) {
    buffers.scales = Required(call.Operand("scales", FloatingTypes(Type::kFloat32), scales));
    buffers.zero_points = call.Operand("zero_points", {Type::kUint8}, scales);
    return buffers;
  }
  buffers.scales = call.Operand("scales", {Type::kFloat32}, scales);
  Check(static_cast<bool>(buffers.scales) == (format.type == Type::kInt8),
        "scales: expected them with integer panels, and with no others");
  return buffers;
}

}  // namespace jax_ext

#include "jaxlib_ext/cpu/matmul/prepared.h"

#include "jaxlib_ext/cpu/matmul/panels.h"
#include "jaxlib_ext/cpu/matmul/rounding.h"
#include "jaxlib_ext/cpu/simd/shuffle.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

bool IsFinite(float value) { return value - value == 0; }

bool AllFinite(const float* values, int64_t count) {
  Vector<float> zeros{};  // Or NaN, once a value is not finite.
  EachVector<float>(count, [&](int64_t index, int64_t end) __attribute__((always_inline)) {
    const Vector<float> some = Read(Native<float>{}, values, index, end);
    zeros += some - some;
  });
  return SumLanes<float>(zeros) == 0;
}

const Microkernel<float>& KernelFor(const PreparedFormat& format, Type precision) {
  return FindMicrokernel<float>(Layout::kPrepared, format.type,
                                format.rounds ? Type::kInt8 : precision);
}

// Between the rows of a, once they are copied, rounded or packed.
int64_t PackedStride(const PreparedFormat& format, int64_t inputs) {
  return Skewed<float>(format.rounds ? RoundedWords(inputs, format.RunLength()) : inputs);
}

}  // namespace

int64_t PreparedProduct::Scratch(const PreparedFormat& format, int64_t rows, int64_t inputs,
                                 Type a_type) {
  const bool packs = format.is_quantized() || a_type != Type::kFloat32;
  int64_t floats = packs ? rows * PackedStride(format, inputs) : 0;
  const Microkernel<float>& kernel = KernelFor(format, Type::kFloat32);
  if (WidensInScratch(kernel, rows)) {
    floats += Min(format.PaddedInputs(inputs), kMaxDepth) * PanelWidthFor(kernel.sizes, 1);
  }
  return floats;
}

PreparedProduct::PreparedProduct(const StoredRows& a, Type precision, const PreparedMatrix& b,
                                 float* scratch)
    // With an odd number of inputs, a word of two would end in the next panel.
    : b_(b),
      kernel_(&KernelFor(b.format, b.inputs % 2 ? Type::kFloat32 : precision)),
      rows_(a.count) {
  const int64_t padded = b.format.PaddedInputs(b.inputs);
  if (kernel_->packing.steps_in_word == 1 && a.type == Type::kFloat32 && padded == b.inputs) {
    a_ = {reinterpret_cast<const float*>(a.first), a.stride_bytes / int64_t{sizeof(float)}};
    widened_ = scratch;
    return;
  }
  const Rows<float> packed{scratch, PackedStride(b.format, b.inputs)};
  a_ = {packed.data, packed.stride};
  widened_ = scratch + rows_ * packed.stride;
  if (b.format.rounds) {
    RoundRows(a, b.format.RunLength(), packed);
  } else if (kernel_->packing.pack_a) {
    kernel_->packing.pack_a(a, packed);
  } else {
    Pack<float>::Copy(a, packed);
    const int64_t copied = Padded<float>(b.inputs);
    for (int64_t row = 0; row < rows_; ++row) {
      Fill(packed.data + row * packed.stride + copied, padded - copied, 0.f);
    }
  }
}

void PreparedProduct::Multiply(const PreparedColumns& part) const {
  const PreparedFormat& format = b_.format;
  const int64_t in_word = kernel_->packing.steps_in_word;
  RightOperand<float> b{kernel_, b_.panels, format.PaddedInputs(b_.inputs) / in_word, part.columns};
  b.column_bytes = format.ColumnBytes(b_.inputs);
  b.step_bytes = kPreparedWidth * in_word * format.bits() / 8;
  b.prepared = &b_;
  if (format.type == Type::kInt8) b.scales = reinterpret_cast<const float*>(b_.scales.data);
  // A block must not end inside a run.
  b.depth_block = RoundUp(DepthBlock(b.depth), format.is_quantized() ? kLongestRun / in_word : 1);
  b.descending = part.descending;
  b.scratch = widened_;
  Destination<float> to{{part.c.data, part.c.stride}};
  to.addend = {part.bias, 0};
  JAX_EXT_ISA::Multiply<float>(rows_, {a_.data, a_.stride}, b, to, {part.prefetch});
  if (b.scales) RedoOverflows(part);
}

// In version 1, tiles sum products with int8's integers and only then apply the scales, so a sum
// can overflow although the result would not. This computes such elements again, in float64.
void PreparedProduct::RedoOverflows(const PreparedColumns& part) const {
  for (int64_t row = 0; row < rows_; ++row) {
    const float* a = a_.data + row * a_.stride;
    float* c = part.c.data + row * part.c.stride;
    if (AllFinite(c, part.columns.size()) || !AllFinite(a, b_.inputs)) continue;
    for (int64_t i = 0; i < part.columns.size(); ++i) {
      const int64_t column = part.columns.begin + i, lane = column % kPreparedWidth;
      const float scale = reinterpret_cast<const float*>(b_.scales.data)[column];
      if (IsFinite(c[i]) || !IsFinite(scale)) continue;
      const auto* integers =
          reinterpret_cast<const int8_t*>(b_.panels) + (column - lane) * b_.inputs + lane;
      double sum = 0;
      for (int64_t step = 0; step < b_.inputs; ++step) {
        sum += double{a[step]} * integers[step * kPreparedWidth];
      }
      c[i] = static_cast<float>(sum * scale + (part.bias ? part.bias[i] : 0));
    }
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

// One part's columns of a prepared matrix. The products come out as those of GateWeights do.
#pragma once

#include "jaxlib_ext/cpu/matmul/prepared.h"
#include "jaxlib_ext/cpu/rnn/loop.h"
#include "jaxlib_ext/cpu/runtime/cache.h"

namespace jax_ext::JAX_EXT_ISA {

// The product with the inputs, which comes before a cell's stages.
constexpr int64_t kInputStage = -1;

class PreparedGates {
 public:
  PreparedGates(const Plan& plan, int64_t layer, const Task& task, int64_t stage)
      : gate_columns_(plan.p_.units), units_(task.units) {
    const RnnProblem& p = plan.p_;
    const Part part = stage == kInputStage ? kInput : stage == 0 ? kHidden : SecondPart(p);
    const Sequences& sequences = plan.sequences_;
    const int64_t inputs = part == kInput ? p.InputWidth(layer) : stage == 0 ? p.outputs : p.units;
    matrix_ = {p.format, inputs, sequences.Weights(layer, task.direction)[part].data,
               sequences.Scales(layer, task.direction)[part],
               reinterpret_cast<uint8_t*>(sequences.ZeroPoints(layer, task.direction)[part].data)};
    const bool is_given = part == kInput && layer == 0 && p.x.type == Type::kBfloat16;
    precision_ = is_given ? Type::kBfloat16 : p.precision;
    gates_ = part == kInput ? p.traits.gates : stage == 0 ? p.traits.first_stage_gates() : 1;
    if (stage == 1) {
      const int64_t first = part == kHidden ? (p.traits.gates - 1) * p.units : 0;
      units_ = {first + task.outputs.begin, first + task.outputs.end};
    }
  }

  static int64_t Scratch(const RnnProblem& p, int64_t rows) {
    const int64_t depth = Max(Max(p.inputs, p.OutputWidth()), p.units);
    const Type narrowest = p.x.type == Type::kBfloat16 ? p.x.type : p.precision;
    return p.prepared ? PreparedProduct::Scratch(p.format, rows, depth, narrowest) : 0;
  }

  void Apply(int64_t step, int64_t rows, Rows<const float> a, float* products,
             float* scratch) const {
    const int64_t width = gates_ * units_.size(), stride = Padded<float>(width);
    const double caches =
        1.0 * width * matrix_.format.ColumnBytes(matrix_.inputs) / CoreCacheBytes();
    const PreparedProduct product(AsStored(a, rows, matrix_.inputs), precision_, matrix_, scratch);
    PreparedColumns part;
    // From the shared cache, the processor keeps up with a few rows by itself.
    if (caches > (rows > 4 ? kCachesToPrefetch : 8)) part.prefetch = Prefetch::Kind::kNextBlock;
    // Each step starts with the weights that the last one left in the cache.
    part.descending = caches > 0.5 && step % 2 == 1;
    if (units_.begin == 0 && units_.end == gate_columns_) {
      // The gates are adjacent, and whole vectors need no trimming.
      part.columns = {0, stride};
      part.c = {products, stride};
      return product.Multiply(part);
    }
    for (int i = 0; i < gates_; ++i) {
      const int gate = part.descending ? gates_ - 1 - i : i;
      part.columns = {gate * gate_columns_ + units_.begin, gate * gate_columns_ + units_.end};
      part.c = {products + gate * units_.size(), stride};
      product.Multiply(part);
    }
  }

 private:
  PreparedMatrix matrix_;
  Type precision_;
  int gates_;
  int64_t gate_columns_;
  Range units_;
};

}  // namespace jax_ext::JAX_EXT_ISA

#include "jaxlib_ext/gpu/cudnn/algorithm.h"

namespace jax_ext::gpu {
namespace {

// The backward pass has the lower limit, and a reserve serves only the algorithm that wrote it.
int64_t MostUnitsInRegisters(const RnnPlan& plan, bool training) {
  return (training ? 128 : 192) * (plan.traits.gates == 1 ? 2 : 1);
}

bool SuitsTheModel(const RnnPlan& plan) {
  const bool round = plan.units % 128 == 0 && plan.inputs % 128 == 0;
  return plan.model.element == Element::kFloat16 && plan.StateCount() == 1 && round &&
         plan.units <= 1024;
}

bool SuitsTheProcessor(const RnnPlan& plan, const Processor& processor) {
  const int64_t rows = plan.rows;
  if (rows % 8 != 0 || rows > 128) return false;
  if (processor.major == 7 && processor.minor != 5) {
    const int64_t fewest_steps = rows <= 32 ? 10 : rows <= 96 ? 20 : 40;
    return plan.steps >= fewest_steps && (rows == 8 || rows % 16 == 0) && rows != 80 && rows != 112;
  }
  if (processor.major < 8 || processor.minor == 6 || processor.multiprocessors < 98) return false;
  if (plan.traits.gates == 1) return rows < 96 || plan.units < 896;
  return plan.traits.has_memory;
}

}  // namespace

Algorithm FastestAlgorithm(const RnnPlan& plan, bool training, const Processor& processor) {
  const RnnDescriptor& model = plan.model;
  if (model.projection || !model.biases || model.element == Element::kFloat64 ||
      processor.major < 6) {
    return Algorithm::kStandard;
  }
  if (plan.units <= MostUnitsInRegisters(plan, training)) return Algorithm::kSmallPersistent;
  const bool suits = SuitsTheModel(plan) && SuitsTheProcessor(plan, processor);
  return suits ? Algorithm::kPersistent : Algorithm::kStandard;
}

}  // namespace jax_ext::gpu

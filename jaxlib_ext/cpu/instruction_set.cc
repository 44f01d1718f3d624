#include "jaxlib_ext/cpu/instruction_set.h"

#include <atomic>
#include <stdexcept>

namespace jax_ext {

namespace baseline {
extern const KernelsByType kKernels;
}
namespace avx2 {
extern const KernelsByType kKernels;
}
namespace avx512 {
extern const KernelsByType kKernels;
}
namespace neon {
extern const KernelsByType kKernels;
}

namespace {

struct InstructionSet {
  const char* name;
  const KernelsByType* kernels;
  bool bfloat16_products = false;
};

std::vector<InstructionSet> Detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &avx512::kKernels});
      if (__builtin_cpu_supports("avx512bf16")) {
        // It has been measured to gain on AMD's processors alone.
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                    {"avx512_bf16", &avx512::kKernels, true});
      }
    }
    sets.push_back({"avx2", &avx2::kKernels});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", &neon::kKernels});
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

const std::vector<InstructionSet>& Supported() {
  static const auto* sets = new std::vector<InstructionSet>(Detect());
  return *sets;
}

std::atomic<size_t> selected{0};

}  // namespace

std::vector<std::string> SupportedInstructionSets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : Supported()) names.push_back(set.name);
  return names;
}

std::string SelectedInstructionSet() { return Supported()[selected].name; }

bool SelectedHasBfloat16Products() { return Supported()[selected].bfloat16_products; }

void SelectInstructionSet(const std::string& name) {
  std::string names;
  for (size_t i = 0; i < Supported().size(); ++i) {
    if (name == Supported()[i].name) {
      selected = i;
      return;
    }
    names += (i ? ", " : "") + std::string(Supported()[i].name);
  }
  throw std::invalid_argument("expected an instruction set that this processor has (" + names +
                              "), got '" + name + "'");
}

const Kernels& SelectedKernels(Type compute) {
  const KernelsByType& kernels = *Supported()[selected].kernels;
  return compute == Type::kFloat64 ? kernels.float64 : kernels.float32;
}

}  // namespace jax_ext

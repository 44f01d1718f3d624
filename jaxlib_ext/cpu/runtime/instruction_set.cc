#include "jaxlib_ext/cpu/runtime/instruction_set.h"

#include <atomic>
#include <stdexcept>

namespace jax_ext {
namespace {

#define JAX_EXT_ENUMERATOR(build, unused) build,
enum class Build { JAX_EXT_EACH_BUILD(JAX_EXT_ENUMERATOR, ) };

struct InstructionSet {
  const char* name;
  Build build;
  bool pair_products = false;
};

std::vector<InstructionSet> Detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", Build::avx512});
      if (__builtin_cpu_supports("avx512bf16")) {
        // It has been measured to gain on AMD's processors alone.
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                    {"avx512_bf16", Build::avx512, true});
      }
    }
    sets.push_back({"avx2", Build::avx2});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", Build::neon});
#endif
  sets.push_back({"baseline", Build::baseline});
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

int SelectedBuild() { return static_cast<int>(Supported()[selected].build); }

bool SelectedHasPairProducts() { return Supported()[selected].pair_products; }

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

}  // namespace jax_ext

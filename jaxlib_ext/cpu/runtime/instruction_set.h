// Each *.simd.cc file is compiled once for each instruction set, in the namespace
// jax_ext::JAX_EXT_ISA. This chooses among those builds at run time.
#pragma once

#include <string>
#include <vector>

#include "jaxlib_ext/ffi/tensor.h"

// The builds that build_defs.bzl makes for this architecture.
#if defined(__x86_64__)
#define JAX_EXT_EACH_BUILD(each, name) each(baseline, name) each(avx2, name) each(avx512, name)
#elif defined(__aarch64__)
#define JAX_EXT_EACH_BUILD(each, name) each(baseline, name) each(neon, name)
#else
#define JAX_EXT_EACH_BUILD(each, name) each(baseline, name)
#endif

// In namespace jax_ext, declares a kernel with a signature. `name(compute)` then gives the function
// for the selected instruction set and a type to compute in.
#define JAX_EXT_DECLARE_KERNEL(name, ...)                                           \
  using name##Function = __VA_ARGS__;                                               \
  JAX_EXT_EACH_BUILD(JAX_EXT_DECLARE_IN_BUILD, name)                                \
  inline name##Function* name(Type compute) {                                       \
    name##Function* const* builds[] = {JAX_EXT_EACH_BUILD(JAX_EXT_OF_BUILD, name)}; \
    return builds[SelectedBuild()][compute == Type::kFloat64];                      \
  }
#define JAX_EXT_DECLARE_IN_BUILD(build, name)   \
  namespace build {                             \
  extern name##Function* const name##ByType[2]; \
  }
#define JAX_EXT_OF_BUILD(build, name) build::name##ByType,

// In a *.simd.cc file, defines it as the function template `name<T>`. The table is a constant, so
// that none of the build's code runs before the processor has been checked.
#define JAX_EXT_DEFINE_KERNEL(name) \
  constexpr name##Function* name##ByType[2] = {name<float>, name<double>};
// The same for a kernel that computes in float32 alone.
#define JAX_EXT_DEFINE_FLOAT_KERNEL(name, function) \
  constexpr name##Function* name##ByType[2] = {function, nullptr};

namespace jax_ext {

// Those that this plugin has and this processor runs, fastest first.
std::vector<std::string> SupportedInstructionSets();
// Throws std::invalid_argument for a name that is not supported.
void SelectInstructionSet(const std::string& name);

std::string SelectedInstructionSet();
int SelectedBuild();  // Its index in JAX_EXT_EACH_BUILD.
bool SelectedHasPairProducts();

}  // namespace jax_ext

// The kernels exist once for each instruction set. This chooses among them at run time.
#pragma once

#include <string>
#include <vector>

#include "jaxlib_ext/cpu/kernels.h"

namespace jax_ext {

// Those that this build has and this processor runs, fastest first.
std::vector<std::string> SupportedInstructionSets();
std::string SelectedInstructionSet();
bool SelectedHasBfloat16Products();
// Throws std::invalid_argument for a name that is not supported.
void SelectInstructionSet(const std::string& name);

const Kernels& SelectedKernels(Type compute);

}  // namespace jax_ext

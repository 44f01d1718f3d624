// What the processor can do, as a set of features.
//
// Processors do not form a ranking: one has bfloat16 products and another integer ones. So each
// build of the kernels, and each microkernel, states the features that it needs, and runs wherever
// all of them are enabled.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jax_ext {

using Features = uint32_t;

constexpr Features kAvx2 = 1 << 0;    // With FMA and F16C.
constexpr Features kAvx512 = 1 << 1;  // F, BW, DQ and VL.
constexpr Features kAvx512Bf16 = 1 << 2;
constexpr Features kNeon = 1 << 3;
constexpr Features kAvx512Vnni = 1 << 4;
constexpr Features kAvxVnni = 1 << 5;  // The same instructions, on AVX2's vectors.
constexpr Features kNeonDot = 1 << 6;
constexpr Features kNeonBf16 = 1 << 7;
// Tiles of bfloat16 and int8. Their instructions are emulated unless the second is enabled too.
constexpr Features kAmx = 1 << 8;
constexpr Features kAmxHardware = 1 << 9;

bool AreEnabled(Features features);

// Users and tests choose the enabled features by the name of an instruction set. These are the
// names that this processor can run, with the default first.
std::vector<std::string> SupportedInstructionSets();
// Throws std::invalid_argument for a name that is not supported. If the system refuses the
// registers of "amx", this selects "avx512_vnni".
void SelectInstructionSet(const std::string& name);
std::string SelectedInstructionSet();

}  // namespace jax_ext

// Whatever the compiler makes of 16-byte vectors with no flags.
#pragma once

#include "jaxlib_ext/cpu/simd/portable.h"

namespace jax_ext::baseline {

constexpr int kVectorBytes = 16, kRegisters = 16;
using namespace portable;

}  // namespace jax_ext::baseline

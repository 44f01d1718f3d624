// AArch64's Advanced SIMD. portable.h says what each operation does.
#pragma once

#include <arm_neon.h>

#include "jaxlib_ext/cpu/simd/portable.h"

#define JAX_EXT_HAS_BYTE_DOTS  // Some of its processors have a dot product of bytes.
#define JAX_EXT_HAS_PAIR_DOTS  // And some have one of pairs of bfloat16.

// The assembly for an optional instruction, whose operands 0 to 2 are vectors. It is given by its
// encoding, because assemblers have no common way to allow an extension for one instruction.
#define JAX_EXT_ENCODED(opcode) ".inst " #opcode " + .L%0 + (.L%1 << 5) + (.L%2 << 16)"
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lv\\n, \\n\n"
    ".endr");

namespace jax_ext::neon {

constexpr int kVectorBytes = 16, kRegisters = 32;
using Floats = Simd<float, 4>;
using Doubles = Simd<double, 2>;
using Halves = Simd<uint16_t, 4>;
using portable::Larger, portable::Smaller, portable::WidenBooleans, portable::WidenInt8,
    portable::WidenBfloat16, portable::LoadFirst, portable::StoreFirst, portable::ZeroExtendBytes,
    portable::LowestBytes, portable::DotBytePairs, portable::SumHalves;

JAX_EXT_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JAX_EXT_INLINE Doubles MultiplyAdd(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }

JAX_EXT_INLINE Floats WidenFloat16(Halves raw) { return vcvt_f32_f16(BitCast<float16x4_t>(raw)); }
JAX_EXT_INLINE Halves NarrowFloat16(Floats value) { return BitCast<Halves>(vcvt_f16_f32(value)); }

}  // namespace jax_ext::neon

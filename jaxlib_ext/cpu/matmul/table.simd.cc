// The table of microkernels. Where two take the same operands, the faster comes first.
#include "jaxlib_ext/cpu/matmul/microkernel.h"

// clang-format off
#if defined(JAX_EXT_HAS_PAIR_DOTS)
#define JAX_EXT_WITH_PAIR_DOTS(row) row
#else
#define JAX_EXT_WITH_PAIR_DOTS(row)
#endif
#if defined(JAX_EXT_HAS_BYTE_DOTS)
#define JAX_EXT_WITH_BYTE_DOTS(row) row
#else
#define JAX_EXT_WITH_BYTE_DOTS(row)
#endif

#define JAX_EXT_FLOAT_MICROKERNELS(row)                                       \
  row(kAmxPairs)                          /* kernels/amx_floats.simd.cc */    \
  row(kAmxPadded)                                                             \
  row(kAmxPreparedPairs)                                                      \
  row(kAmxPrepared)                                                           \
  row(kAmxIntegers)                       /* kernels/amx_integers.simd.cc */  \
  JAX_EXT_WITH_PAIR_DOTS(row(kBfloat16Pairs)) /* kernels/pair_dots.simd.cc */ \
  JAX_EXT_WITH_PAIR_DOTS(row(kBfloat16PreparedPairs))                         \
  row(kFloatRows)                         /* kernels/rows.simd.cc */          \
  row(kFloatPadded)                                                           \
  row(kFloatPacked)                                                           \
  row(kBfloat16Rows)                                                          \
  row(kFloat16Rows)                                                           \
  row(kFloatColumns)                      /* kernels/columns.simd.cc */       \
  row(kBfloat16Columns)                                                       \
  row(kFloat16Columns)                                                        \
  row(kFloatPrepared)                     /* kernels/prepared.simd.cc */      \
  row(kBfloat16Prepared)                                                      \
  row(kFloat16Prepared)                                                       \
  row(kInt8Prepared)                                                          \
  row(kUint8Dequantized)                  /* kernels/quantized.simd.cc */     \
  row(kUint4Dequantized)                                                      \
  JAX_EXT_WITH_BYTE_DOTS(row(kUint8Dots)) /* kernels/byte_dots.simd.cc */     \
  JAX_EXT_WITH_BYTE_DOTS(row(kUint4Dots))                                     \
  row(kUint8Integers)                     /* kernels/integers.simd.cc */      \
  row(kUint4Integers)

#define JAX_EXT_DOUBLE_MICROKERNELS(row)                                      \
  row(kDoubleRows)                        /* kernels/rows.simd.cc */          \
  row(kDoublePadded)                                                          \
  row(kDoublePacked)                                                          \
  row(kDoubleColumns)                     /* kernels/columns.simd.cc */
// clang-format on

namespace jax_ext::JAX_EXT_ISA {

#define JAX_EXT_DECLARE_FLOAT(name) extern const Microkernel<float> name;
#define JAX_EXT_DECLARE_DOUBLE(name) extern const Microkernel<double> name;
JAX_EXT_FLOAT_MICROKERNELS(JAX_EXT_DECLARE_FLOAT)
JAX_EXT_DOUBLE_MICROKERNELS(JAX_EXT_DECLARE_DOUBLE)

namespace {

#define JAX_EXT_ADDRESS(name) &name,
constexpr const Microkernel<float>* kFloatTable[] = {JAX_EXT_FLOAT_MICROKERNELS(JAX_EXT_ADDRESS)};
constexpr const Microkernel<double>* kDoubleTable[] = {
    JAX_EXT_DOUBLE_MICROKERNELS(JAX_EXT_ADDRESS)};

template <class Table>
auto& FindIn(const Table& table, Layout layout, Type b_type, Type a_type, Features without) {
  for (const auto* kernel : table) {
    const bool takes = kernel->layout == layout && (kernel->b_types & SetOf(b_type)) &&
                       (kernel->a_types & SetOf(a_type)) && !(kernel->features & without);
    if (takes && (kernel->features == 0 || AreEnabled(kernel->features))) return *kernel;
  }
  __builtin_trap();  // The operations have checked their buffers' types.
}

}  // namespace

template <class T>
const Microkernel<T>& FindMicrokernel(Layout layout, Type b_type, Type a_type, Features without) {
  if constexpr (std::is_same_v<T, float>) {
    return FindIn(kFloatTable, layout, b_type, a_type, without);
  } else {
    return FindIn(kDoubleTable, layout, b_type, a_type, without);
  }
}

template const Microkernel<float>& FindMicrokernel(Layout, Type, Type, Features);
template const Microkernel<double>& FindMicrokernel(Layout, Type, Type, Features);

}  // namespace jax_ext::JAX_EXT_ISA

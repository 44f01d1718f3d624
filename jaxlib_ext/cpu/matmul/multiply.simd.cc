#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {

template decltype(Multiply<float>) Multiply<float>;
template decltype(Multiply<double>) Multiply<double>;
template decltype(MultiplyStreamed<float>) MultiplyStreamed<float>;
template decltype(MultiplyStreamed<double>) MultiplyStreamed<double>;

}  // namespace jax_ext::JAX_EXT_ISA

#include "jaxlib_ext/cpu/kernels.h"

#include "jaxlib_ext/cpu/attention/kernels.h"
#include "jaxlib_ext/cpu/matmul/peak.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
constexpr Kernels kKernelsFor = {AttendForward<T>, AttendBackward<T>,   RecurForward<T>,
                                 RecurBackward<T>, SpinMultiplyAdds<T>, SpinProducts<T>};

extern const KernelsByType kKernels;
const KernelsByType kKernels = {kKernelsFor<float>, kKernelsFor<double>};

}  // namespace jax_ext::JAX_EXT_ISA

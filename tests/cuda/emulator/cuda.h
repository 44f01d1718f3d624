// The part of CUDA C++ that our kernels use, for the host's compiler.
#pragma once

struct alignas(16) float4 {
  float x, y, z, w;
};
struct uint3 {
  unsigned x, y, z;
};

// Those of the thread that is running.
extern uint3 threadIdx, blockIdx, gridDim;
extern float4 (*current_shared_memory)[];

#define __global__
#define __shared__
#define shared_memory (*current_shared_memory)
#define __forceinline__ inline
// These two become definitions that the emulator checks the launch against, as a driver would.
#define __launch_bounds__(threads, blocks)       \
  EmulatorBounds(int* most) { *most = threads; } \
  extern "C" void
#define __cluster_dims__(x, y, z)               \
  EmulatorCluster(int* blocks) { *blocks = x; } \
  extern "C" void

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int bits);
void __cluster_barrier_arrive();
void __cluster_barrier_wait();
void* __cluster_map_shared_rank(const void* address, unsigned rank);

extern "C" float expf(float), tanhf(float), fmaf(float, float, float);
inline float __fdividef(float x, float y) { return y > 0x1p126f ? x * 0 : x / y; }

namespace emulator {

struct Kernel {
  const char* name;
  int arguments;
  void (*run)(void** pointers);
};
extern const Kernel kKernel;

template <class... Pointers>
constexpr int Arity(void (*)(Pointers...)) {
  return sizeof...(Pointers);
}

template <class... Pointers>
void Call(void (*function)(Pointers...), void** pointers) {
  struct InOrder {  // Braces evaluate from left to right.
    InOrder(void (*function)(Pointers...), Pointers... each) { function(each...); }
  } call{function, static_cast<Pointers>(*pointers++)...};
}

}  // namespace emulator

#define EMULATE(function)                                                          \
  const emulator::Kernel emulator::kKernel = {#function, Arity(jax_ext::function), \
                                              [](void** each) { Call(jax_ext::function, each); }};

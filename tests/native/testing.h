// The little that the native tests need of a framework. They run without Python, so that sanitizers
// and emulators see the kernels alone.
#pragma once

#include <condition_variable>
#include <deque>
#include <initializer_list>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext::testing {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t Between(int64_t low, int64_t high) { return low + engine_() % (high - low + 1); }
  bool Chance(int percent) { return Between(0, 99) < percent; }
  double Signed() { return Between(-(1 << 20), 1 << 20) * 0x1p-20; }
  template <class T>
  T Of(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, choices.size() - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// A static one adds a test, which is run with many seeds.
struct Test {
  Test(const char* name, void (*run)(Random& random));
};

// A failure ends the program, and names the test and its seed.
void Expect(bool condition, const std::string& what);

// The supported instruction sets that can differ in floating products. Unless JAX_EXT_TEST_THOROUGH
// is set, the emulation of AMX gets a share of the seeds, and for those another set rests.
std::vector<std::string> InstructionSetsToTest();

// Stands in for XLA's pool. With no threads, its jobs wait until it is destroyed.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  void operator()(Team::Job job) const;

 private:
  void Work();

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  mutable std::deque<Team::Job> jobs_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace jax_ext::testing

// Usage: kernels_test [seeds [test]]
#include "tests/native/testing.h"

#include <cstdio>
#include <cstdlib>
#include <map>

#include "jaxlib_ext/cpu/runtime/features.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"

namespace jax_ext::testing {
namespace {

std::map<std::string, void (*)(Random&)>& Tests() {
  static std::map<std::string, void (*)(Random&)> tests;
  return tests;
}

std::string running;
int running_seed;

}  // namespace

Test::Test(const char* name, void (*run)(Random&)) { Tests()[name] = run; }

void Expect(bool condition, const std::string& what) {
  if (condition) return;
  std::printf("FAILED %s, on %s: %s\n", running.c_str(), SelectedInstructionSet().c_str(),
              what.c_str());
  std::fflush(stdout);
  std::_Exit(1);
}

std::vector<std::string> InstructionSetsToTest() {
  static const bool thorough = std::getenv("JAX_EXT_TEST_THOROUGH");
  std::vector<std::string> names;
  for (const std::string& name : SupportedInstructionSets()) {
    const bool adds_only_integers = name.find("_vnni") != name.npos || name == "neon_dot";
    if (!adds_only_integers) names.push_back(name);
  }
  if (thorough) return names;
  // The emulation is the last. Each of the others rests in turn.
  constexpr int kEvery = 5;
  const int others = names.size() - 1;
  names.erase(names.begin() + (running_seed % kEvery ? others : running_seed / kEvery % others));
  return names;
}

Pool::Pool(int threads) {
  while (threads-- > 0) threads_.emplace_back([this] { Work(); });
}

Pool::~Pool() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  Work();
}

void Pool::operator()(Team::Job job) const {
  std::lock_guard<std::mutex> lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

void Pool::Work() {
  for (std::unique_lock<std::mutex> lock(mutex_);; lock.lock()) {
    changed_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const Team::Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace jax_ext::testing

int main(int count, char** arguments) {
  using namespace jax_ext::testing;
  const int seeds = count > 1 ? std::atoi(arguments[1]) : 100;
  jax_ext::PoisonFreshMemory(true);
  for (const std::string& name : jax_ext::SupportedInstructionSets())
    std::printf("%s ", name.c_str());
  std::puts("kernels");
  int finished = 0;
  for (const auto& [name, run] : Tests()) {
    if (count > 2 && name != arguments[2]) continue;
    for (int seed = 0; seed < seeds; ++seed, ++finished) {
      running = name + " with seed " + std::to_string(seed);
      running_seed = seed;
      Random random(seed);
      run(random);
    }
    std::printf("%s passed with %d seeds\n", name.c_str(), seeds);
    std::fflush(stdout);
  }
  Expect(finished > 0, "no test ran");
}

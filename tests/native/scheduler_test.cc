// Team::Run on pools that are small, shared or never free.
#include <atomic>
#include <cfenv>
#include <future>
#include <limits>

#include "tests/native/testing.h"

namespace jax_ext::testing {
namespace {

bool FlushesDenormals() {
  volatile float smallest = std::numeric_limits<float>::min();
  volatile float half = smallest / 2;
  return half == 0;
}

// The counts are not atomic, so ThreadSanitizer sees a phase that starts early.
void RunPhases(const Pool& pool, int workers, int64_t phases, int64_t tasks) {
  std::vector<int> runs(phases * tasks), busy(workers);
  Team(workers, pool).Run(workers, phases, tasks, [&](int worker, int64_t phase, int64_t task) {
    Expect(worker < workers && ++busy[worker] == 1, "two tasks share a worker");
    for (int64_t other = 0; phase > 0 && other < tasks; ++other) {
      Expect(runs[(phase - 1) * tasks + other] == 1, "a phase started before the last one ended");
    }
    Expect(FlushesDenormals(), "a task runs with denormals");
    // Long enough for the others to stop spinning, and sleep.
    if ((phase * tasks + task) % 97 == 5)
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    ++runs[phase * tasks + task], --busy[worker];
  });
  Expect(runs == std::vector<int>(runs.size(), 1), "a task did not run exactly once");
}

const Test scheduler("scheduler", [](Random& random) {
  const Pool pool(random.Of({0, 1, 3, 8}));
  std::vector<std::future<void>> callers;
  for (int left = random.Of({1, 8}); left > 0; --left) {
    callers.push_back(std::async(std::launch::async, RunPhases, std::cref(pool),
                                 random.Of({1, 2, 3, 64}), random.Between(0, 20),
                                 random.Of({0, 1, 2, 5, 70})));
  }
});

const Test groups_of_tasks("groups_of_tasks", [](Random& random) {
  const Pool pool(random.Of({0, 1, 3, 8}));
  const int workers = random.Of({1, 2, 3, 64});
  const int64_t groups = random.Between(0, 5), phases = random.Between(0, 9),
                tasks = random.Of({0, 1, 2, 7});
  std::vector<int> runs(phases * groups * tasks), busy(workers);
  Team(workers, pool)
      .RunInGroups(workers, groups, phases, tasks, [&](int worker, int64_t phase, int64_t task) {
        Expect(worker < workers && ++busy[worker] == 1, "two tasks share a worker");
        for (int64_t other = 0; phase > 0 && other < tasks; ++other) {
          Expect(runs[((phase - 1) * groups + task / tasks) * tasks + other] == 1,
                 "a group's phase started before its last one ended");
        }
        ++runs[phase * groups * tasks + task], --busy[worker];
      });
  Expect(runs == std::vector<int>(runs.size(), 1), "a task did not run exactly once");
});

const Test ordered_tasks("ordered_tasks", [](Random& random) {
  const Pool pool(random.Of({0, 1, 3, 8}));
  const int workers = random.Of({1, 2, 3, 64});
  std::vector<Prerequisites> prerequisites(random.Of({0, 1, 2, 5, 200}));
  for (size_t task = 0; task < prerequisites.size(); ++task) {
    for (int64_t& earlier : prerequisites[task].tasks) earlier = random.Between(0, task) - 1;
  }
  std::vector<int> runs(prerequisites.size()), busy(workers);
  Team(workers, pool)
      .RunInOrder(workers, runs.size(), prerequisites.data(), [&](int worker, int64_t task) {
        Expect(worker < workers && ++busy[worker] == 1, "two tasks share a worker");
        for (const int64_t earlier : prerequisites[task].tasks) {
          Expect(earlier < 0 || runs[earlier] == 1, "a task started before its prerequisite ended");
        }
        if (task % 67 == 1) std::this_thread::sleep_for(std::chrono::microseconds(300));
        ++runs[task], --busy[worker];
      });
  Expect(runs == std::vector<int>(runs.size(), 1), "a task did not run exactly once");
});

// As when XLA runs one call on each of its threads, which leaves none for their jobs.
const Test callers_on_the_pool("callers_on_the_pool", [](Random& random) {
  const int threads = random.Between(1, 3);
  std::atomic<int> finished{0};
  {
    const Pool pool(threads);
    for (int i = 0; i < threads; ++i) pool([&] { RunPhases(pool, 4, 10, 6), ++finished; });
  }
  Expect(finished == threads, "a caller did not finish");
});

const Test floating_point_mode("floating_point_mode", [](Random& random) {
  const int rounding = random.Of({FE_TONEAREST, FE_UPWARD});
  const auto enter = [=] { std::fesetround(rounding); };
  const auto check = [=] {
    Expect(!FlushesDenormals() && std::fegetround() == rounding, "a thread's mode has changed");
    std::fesetround(FE_TONEAREST);
  };
  const Pool pool(1);
  pool(enter), enter();
  RunPhases(pool, random.Between(1, 2), 3, 4);
  pool(check), check();
});

}  // namespace
}  // namespace jax_ext::testing

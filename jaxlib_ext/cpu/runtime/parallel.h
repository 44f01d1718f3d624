// Runs a kernel's tasks on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jax_ext {

// A reference to a callable that outlives it. Unlike std::function it instantiates no library
// code, which the linker could share between instruction sets.
template <class... Arguments>
class Callback {
 public:
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Function*>(erased))(static_cast<Arguments&&>(arguments)...);
        }) {}

  [[gnu::always_inline]] void operator()(Arguments... arguments) const {
    call_(function_, static_cast<Arguments&&>(arguments)...);
  }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

// The earlier tasks that one must wait for. -1 stands for none.
struct Prerequisites {
  int64_t tasks[2] = {-1, -1};
};

class Team {
 public:
  using Job = std::function<void()>;

  Team(int64_t pool_threads, Callback<Job> schedule);

  // How many workers are worth waking for `multiply_adds` of work in `tasks` independent pieces.
  // The default for each is about 20 microseconds of arithmetic, which is what waking one takes.
  // They are woken one after another, so beyond a few their number grows as the work's square root.
  int WorkersFor(double multiply_adds, int64_t tasks, double least_for_each = 1e6) const;

  // Calls task(worker, phase, index) for each index below `tasks` in each phase, and finishes a
  // phase before it starts the next. Tasks must not throw. They run with denormals flushed.
  //
  // The calling thread works too and nobody waits for a task that has not started, so a busy pool
  // costs speed but cannot deadlock. A worker takes the indices equal to its number modulo
  // `workers` first, which keeps their data in its cache from phase to phase, and then steals.
  void Run(int workers, int64_t phases, int64_t tasks, Callback<int, int64_t, int64_t> task) const;

  // The same for several groups of `tasks` tasks, none of which waits for another. The workers are
  // shared out among them. A group's indices start at its number times `tasks`.
  void RunInGroups(int workers, int64_t groups, int64_t phases, int64_t tasks,
                   Callback<int, int64_t, int64_t> task) const;

  // Calls task(worker, index) for each index below `tasks`, once its prerequisites have finished.
  // Tasks start in order, so here too nobody waits for one that has not started. This suits tasks
  // of unequal lengths, which would leave threads idle at the end of each phase.
  void RunInOrder(int workers, int64_t tasks, const Prerequisites* prerequisites,
                  Callback<int, int64_t> task) const;

 private:
  int threads_;
  Callback<Job> schedule_;
};

// For tests and benchmarks: the number of threads to plan for in place of the pool's, with every
// problem thought large enough to share. 0 restores the default.
void ForceThreadCount(int threads);

// For benchmarks: the number of threads that XLA's pool is taken to have. 0 restores its own.
void AssumePoolSize(int threads);
int64_t AssumedPoolSize(int64_t own);

}  // namespace jax_ext

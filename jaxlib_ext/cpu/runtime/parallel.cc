#include "jaxlib_ext/cpu/runtime/parallel.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "jaxlib_ext/cpu/runtime/recording.h"
#include "jaxlib_ext/ffi/tensor.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jax_ext {
namespace {

constexpr int kMaxThreads = 1024;
// Longer than the usual wait at the end of a phase, far shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime{100};
// Up to so many workers, each share of the work gets one. Asking the pool for one costs the caller
// about one part in so many of the time that it takes to start.
constexpr double kLinearWorkers = 8;

std::atomic<int> forced_threads{0}, assumed_pool_size{0};

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void Pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Pause() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t) {}
void Pause() {}
#endif

// Denormals are slow, and every thread must treat them alike or the bits would depend on who ran
// a task.
struct FlushDenormals {
  FlushDenormals() { SetFloatMode(saved | kFlushBits); }
  ~FlushDenormals() { SetFloatMode(saved); }

  const uint64_t saved = FloatMode();
};

// Lets threads wait for what others do.
class Signal {
 public:
  template <class Condition>
  void Await(const Condition& holds) {
    if (holds()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spin = 0; spin < 64; ++spin) {
        if (holds()) return;
        Pause();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void Notify() {
    if (sleepers_ == 0) return;
    std::lock_guard<std::mutex> lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// A queue is shared with the pool's jobs, which may start after the run has ended. By then no task
// is left to claim, so they never touch what belongs to the caller.
class PhasedQueue {
 public:
  PhasedQueue(int workers, int64_t phases, int64_t tasks, Callback<int, int64_t, int64_t> task)
      : workers_(workers), phases_(phases), tasks_(tasks), task_(task), claims_(workers) {}

  // Returns once every task has been claimed.
  void Work(int worker) {
    FlushDenormals flush;
    for (int64_t phase = finished_ / tasks_; phase < phases_; phase = finished_ / tasks_) {
      for (int turn = 0; turn < workers_; ++turn) Drain(worker, (worker + turn) % workers_, phase);
      if (phase + 1 == phases_) return;
      AwaitPhases(phase + 1);
    }
  }

  void AwaitAll() { AwaitPhases(phases_); }

 private:
  void AwaitPhases(int64_t count) {
    phase_ended_.Await([&] { return finished_ >= count * tasks_; });
  }

  // How many of one worker's own tasks have been claimed, over all phases.
  struct alignas(128) Claims {
    std::atomic<int64_t> count{0};
  };

  void Drain(int worker, int owner, int64_t phase) {
    const int64_t share = CeilDiv(tasks_ - owner, workers_);
    std::atomic<int64_t>& claimed = claims_[owner].count;
    for (int64_t next = claimed; next < (phase + 1) * share;) {
      if (!claimed.compare_exchange_weak(next, next + 1)) continue;
      task_(worker, phase, owner + (next - phase * share) * workers_);
      if (++finished_ == (phase + 1) * tasks_) phase_ended_.Notify();
      next = claimed;
    }
  }

  const int workers_;
  const int64_t phases_, tasks_;
  const Callback<int, int64_t, int64_t> task_;
  std::vector<Claims> claims_;
  alignas(128) std::atomic<int64_t> finished_{0};
  Signal phase_ended_;
};

class OrderedQueue {
 public:
  OrderedQueue(int64_t tasks, const Prerequisites* prerequisites, Callback<int, int64_t> task)
      : tasks_(tasks), prerequisites_(prerequisites), task_(task), is_finished_(tasks) {}

  void Work(int worker) {
    FlushDenormals flush;
    for (int64_t index = claimed_++; index < tasks_; index = claimed_++) {
      for (const int64_t earlier : prerequisites_[index].tasks) {
        if (earlier >= 0) task_ended_.Await([&] { return is_finished_[earlier].load(); });
      }
      task_(worker, index);
      is_finished_[index] = true;
      ++finished_;
      task_ended_.Notify();
    }
  }

  void AwaitAll() {
    task_ended_.Await([&] { return finished_ == tasks_; });
  }

 private:
  const int64_t tasks_;
  const Prerequisites* const prerequisites_;
  const Callback<int, int64_t> task_;
  std::vector<std::atomic<bool>> is_finished_;
  std::atomic<int64_t> claimed_{0}, finished_{0};
  Signal task_ended_;
};

template <class Queue>
void Serve(const std::shared_ptr<Queue>& queue, int workers, Callback<Team::Job> schedule) {
  try {
    for (int worker = 1; worker < workers; ++worker) {
      schedule([queue, worker] { queue->Work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Those already scheduled use the caller's buffers, so finish with fewer hands.
  }
  queue->Work(0);
  queue->AwaitAll();
}

// Whether this thread is in a recorded task. A run inside one is part of that task's time.
thread_local bool is_being_timed = false;

// Runs and times the tasks on this thread, one worker's after another's.
void Record(RecordedRun run, int64_t tasks, Callback<int, int64_t, int64_t> task) {
  FlushDenormals flush;
  run.seconds.resize(run.phases * tasks);
  // Tasks that may wait for each other keep their order.
  const int turns = run.prerequisites.empty() ? run.workers : 1;
  is_being_timed = true;
  auto start = std::chrono::steady_clock::now();
  for (int64_t phase = 0; phase < run.phases; ++phase) {
    for (int turn = 0; turn < turns; ++turn) {
      for (int64_t index = turn; index < tasks; index += turns) {
        task(turns > 1 ? turn : 0, phase, index);
        const auto end = std::chrono::steady_clock::now();
        run.seconds[phase * tasks + index] = std::chrono::duration<double>(end - start).count();
        start = end;
      }
    }
  }
  is_being_timed = false;
  CurrentRecording()->runs.push_back(std::move(run));
}

bool IsToBeRecorded() { return CurrentRecording() && !is_being_timed; }

}  // namespace

Team::Team(int64_t pool_threads, Callback<Job> schedule)
    : threads_(Clamp(pool_threads, 1, kMaxThreads)), schedule_(schedule) {}

int Team::WorkersFor(double multiply_adds, int64_t tasks, double least_for_each) const {
  const double shares = multiply_adds / least_for_each;
  const double worthwhile = std::fmin(shares, std::sqrt(kLinearWorkers * shares));
  int64_t workers = worthwhile < threads_ ? static_cast<int64_t>(worthwhile) : threads_;
  if (const int forced = forced_threads) workers = forced;
  return Max(1, Min(workers, tasks));
}

void Team::Run(int workers, int64_t phases, int64_t tasks,
               Callback<int, int64_t, int64_t> task) const {
  if (phases == 0 || tasks == 0) return;
  workers = Min(workers, tasks);
  if (IsToBeRecorded()) return Record({workers, phases}, tasks, task);
  if (workers == 1) {
    FlushDenormals flush;
    for (int64_t phase = 0; phase < phases; ++phase) {
      for (int64_t index = 0; index < tasks; ++index) task(0, phase, index);
    }
    return;
  }
  Serve(std::make_shared<PhasedQueue>(workers, phases, tasks, task), workers, schedule_);
}

void Team::RunInGroups(int workers, int64_t groups, int64_t phases, int64_t tasks,
                       Callback<int, int64_t, int64_t> task) const {
  if (IsToBeRecorded()) return Record({workers, phases, {}, {}, groups}, groups * tasks, task);
  const int leaders = Min(workers, groups);
  Run(leaders, 1, groups, [&](int leader, int64_t, int64_t group) {
    const Range own = Share(workers, leaders, leader);
    Run(own.size(), phases, tasks, [&](int worker, int64_t phase, int64_t index) {
      task(own.begin + worker, phase, group * tasks + index);
    });
  });
}

void Team::RunInOrder(int workers, int64_t tasks, const Prerequisites* prerequisites,
                      Callback<int, int64_t> task) const {
  workers = Min(workers, tasks);
  const auto in_one_phase = [task](int worker, int64_t, int64_t index) { task(worker, index); };
  if (workers <= 1) return Run(1, 1, tasks, in_one_phase);
  if (IsToBeRecorded()) {
    return Record({workers, 1, {}, {prerequisites, prerequisites + tasks}}, tasks, in_one_phase);
  }
  Serve(std::make_shared<OrderedQueue>(tasks, prerequisites, task), workers, schedule_);
}

void ForceThreadCount(int threads) { forced_threads = Clamp(threads, 0, kMaxThreads); }

void AssumePoolSize(int threads) { assumed_pool_size = Clamp(threads, 0, kMaxThreads); }

int64_t AssumedPoolSize(int64_t own) {
  const int assumed = assumed_pool_size;
  return assumed ? assumed : own;
}

}  // namespace jax_ext

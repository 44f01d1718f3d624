#include "jaxlib_ext/cpu/runtime/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "jaxlib_ext/ffi/tensor.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jax_ext {
namespace {

constexpr int kMaxThreads = 1024;
// Longer than the usual wait at the end of a phase, far shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime{100};

std::atomic<int> forced_threads{0};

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

// Shared with the pool's jobs, which may start after Run has returned. By then no task is left to
// claim, so they never touch `task_`.
class Queue {
 public:
  Queue(int workers, int64_t phases, int64_t tasks, Callback<int, int64_t, int64_t> task)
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

  void AwaitPhases(int64_t count) {
    const auto done = [&] { return finished_ >= count * tasks_; };
    if (done()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spin = 0; spin < 64; ++spin) {
        if (done()) return;
        Pause();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    phase_ended_.wait(lock, done);
    --sleepers_;
  }

 private:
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
      if (++finished_ == (phase + 1) * tasks_ && sleepers_ > 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        phase_ended_.notify_all();
      }
      next = claimed;
    }
  }

  const int workers_;
  const int64_t phases_, tasks_;
  const Callback<int, int64_t, int64_t> task_;
  std::vector<Claims> claims_;
  alignas(128) std::atomic<int64_t> finished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable phase_ended_;
};

}  // namespace

Team::Team(int64_t pool_threads, Callback<Job> schedule)
    : threads_(Clamp(pool_threads, 1, kMaxThreads)), schedule_(schedule) {}

int Team::WorkersFor(double multiply_adds, int64_t tasks, double least_for_each) const {
  const double worthwhile = multiply_adds / least_for_each;
  int64_t workers = worthwhile < threads_ ? static_cast<int64_t>(worthwhile) : threads_;
  if (const int forced = forced_threads) workers = forced;
  return Max(1, Min(workers, tasks));
}

void Team::Run(int workers, int64_t phases, int64_t tasks,
               Callback<int, int64_t, int64_t> task) const {
  if (phases == 0 || tasks == 0) return;
  workers = Min(workers, tasks);
  if (workers == 1) {
    FlushDenormals flush;
    for (int64_t phase = 0; phase < phases; ++phase) {
      for (int64_t index = 0; index < tasks; ++index) task(0, phase, index);
    }
    return;
  }
  const auto queue = std::make_shared<Queue>(workers, phases, tasks, task);
  try {
    for (int worker = 1; worker < workers; ++worker) {
      schedule_([queue, worker] { queue->Work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Those already scheduled use the caller's buffers, so finish with fewer hands.
  }
  queue->Work(0);
  queue->AwaitPhases(phases);
}

void ForceThreadCount(int threads) { forced_threads = Clamp(threads, 0, kMaxThreads); }

}  // namespace jax_ext

// Runs the launch in the file on standard input, with a fiber for each thread of a cluster.
//
// Warps take turns in a shuffled order, and each runs as far ahead as the barriers let it, so a
// missing barrier shows. Results and shared memory start as NaN. Every buffer is an allocation of
// its own, whose edges ASan guards.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "tests/cuda/emulator/cuda.h"
#include "tests/cuda/emulator/launch.h"

uint3 threadIdx, blockIdx, gridDim;
float4 (*current_shared_memory)[];

extern "C" void EmulatorBounds(int* threads);
extern "C" [[gnu::weak]] void EmulatorCluster(int* blocks) { *blocks = 1; }
// ASan does not know of the fibers' stacks.
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0";
}

namespace emulator {
namespace {

constexpr int kWarp = 32, kStackBytes = 64 << 10, kPoison = 0xff;

void Require(bool holds, const char* fault) {
  if (holds) return;
  fprintf(stderr, "%s\n", fault);
  _Exit(1);
}

enum class State { kReady, kShuffling, kAtBlockBarrier, kAtClusterBarrier, kDone };

struct Thread {
  void* resume[5];
  State state;
  bool arrived;
  float offered;
};
struct Warp {
  int rank, first;  // Its block in the cluster, and its first thread in the block.
  State state;
  Thread threads[kWarp];
  float exchanged[kWarp];
};

Launch launch;
void* buffers[kMostBuffers];
std::vector<Warp> warps;
std::vector<char*> shared;  // Of each block.
bool cluster_has_met;       // Until it has, another block may not have started.
Warp* warp;
Thread* thread;
void* scheduler[5];
std::minstd_rand generator(std::random_device{}());

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] void Jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] void Switch(void** from, void** to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

void Yield(State state) {
  thread->state = state;
  Switch(thread->resume, scheduler);
}

void Fiber() {
  for (;;) {
    Yield(State::kDone);
    kKernel.run(buffers);
  }
}

[[gnu::noinline]] void Start(Thread& own) {
  static ucontext_t context;
  getcontext(&context);
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  Require(stack != MAP_FAILED, "no memory for a stack");
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, Fiber, 0);
  thread = &own;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp up to a barrier or its end.
void Run(Warp& own, unsigned first_block) {
  warp = &own;
  blockIdx.x = first_block + own.rank;
  current_shared_memory = reinterpret_cast<float4(*)[]>(shared[own.rank]);
  do {
    const unsigned start = generator(), stride = generator() | 1;
    for (unsigned i = 0; i < kWarp; ++i) {
      const unsigned lane = (start + i * stride) % kWarp;
      threadIdx.x = own.first + lane, thread = &own.threads[lane];
      Switch(scheduler, thread->resume);
    }
    own.state = own.threads[0].state;
    for (int lane = 0; lane < kWarp; ++lane) {
      Require(own.threads[lane].state == own.state, "a warp diverged at a shuffle or a barrier");
      own.exchanged[lane] = own.threads[lane].offered;
    }
  } while (own.state == State::kShuffling);
}

// Lets `count` warps go on if all are at this barrier.
bool Release(Warp* first, int count, State barrier) {
  if (!std::all_of(first, first + count, [&](Warp& each) { return each.state == barrier; })) {
    return false;
  }
  for (int i = 0; i < count; ++i) first[i].state = State::kReady;
  return true;
}

void RunCluster(unsigned first_block) {
  for (char* memory : shared) memset(memory, kPoison, launch.shared_bytes);
  for (Warp& each : warps) each.state = State::kReady;
  cluster_has_met = false;
  const int per_block = warps.size() / shared.size();
  for (std::vector<Warp*> ready;; ready.clear()) {
    for (Warp& each : warps) {
      if (each.state == State::kReady) ready.push_back(&each);
    }
    if (ready.empty()) break;
    std::shuffle(ready.begin(), ready.end(), generator);
    for (Warp* each : ready) Run(*each, first_block);
    for (size_t i = 0; i < warps.size(); i += per_block) {
      Release(&warps[i], per_block, State::kAtBlockBarrier);
    }
    cluster_has_met |= Release(warps.data(), warps.size(), State::kAtClusterBarrier);
  }
  for (Warp& each : warps) Require(each.state == State::kDone, "a barrier is never reached by all");
}

void CheckLaunch(int cluster) {
  int most_threads;
  EmulatorBounds(&most_threads);
  Require(!strcmp(launch.name, kKernel.name), "no kernel has that name");
  Require(launch.buffers == kKernel.arguments, "the kernel takes another number of arguments");
  Require(launch.block[0] <= most_threads && launch.block[0] <= 1024, "too many threads");
  Require(launch.block[0] % kWarp == 0 && launch.block[1] == 1 && launch.block[2] == 1,
          "only a row of whole warps is emulated");
  Require(
      launch.grid[0] > 0 && launch.grid[1] > 0 && launch.grid[1] <= 65535 && launch.grid[2] == 1,
      "the grid is out of range");
  Require(cluster <= 8 && launch.grid[0] % cluster == 0, "the clusters do not fit the grid");
  Require(launch.shared_bytes <= 227 << 10, "more shared memory than an H100 has");
}

char* Poisoned(size_t bytes) { return static_cast<char*>(memset(malloc(bytes), kPoison, bytes)); }

void Main() {
  FILE* file = fdopen(0, "r+");
  rewind(file);
  Require(fread(&launch, sizeof launch, 1, file) == 1, "no launch was given");
  int cluster;
  EmulatorCluster(&cluster);
  CheckLaunch(cluster);
  for (int i = 0; i < launch.buffers; ++i) {
    buffers[i] = Poisoned(launch.bytes[i]);
    if (i >= launch.operands) continue;
    Require(fread(buffers[i], launch.bytes[i], 1, file) == 1, "an operand is missing");
  }

  for (int rank = 0; rank < cluster; ++rank) {
    shared.push_back(Poisoned(launch.shared_bytes));
    for (int first = 0; first < launch.block[0]; first += kWarp) warps.push_back({rank, first});
  }
  for (Warp& each : warps) {
    for (Thread& own : each.threads) Start(own);
  }
  gridDim = {unsigned(launch.grid[0]), unsigned(launch.grid[1]), 1};
  std::vector<uint3> order;
  for (unsigned y = 0; y < gridDim.y; ++y) {
    for (unsigned x = 0; x < gridDim.x; x += cluster) order.push_back({x, y, 0});
  }
  std::shuffle(order.begin(), order.end(), generator);
  for (const uint3& first : order) blockIdx = first, RunCluster(first.x);

  rewind(file);
  for (int i = launch.operands; i < launch.buffers; ++i)
    fwrite(buffers[i], launch.bytes[i], 1, file);
  Require(fflush(file) == 0, "the results could not be written");
}

}  // namespace
}  // namespace emulator

using namespace emulator;

void __syncthreads() { Yield(State::kAtBlockBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int bits) {
  Require(mask == 0xffffffff && bits < kWarp, "only shuffles of a whole warp are emulated");
  thread->offered = value;
  Yield(State::kShuffling);
  return warp->exchanged[threadIdx.x % kWarp ^ bits];
}

void __cluster_barrier_arrive() { thread->arrived = true; }

void __cluster_barrier_wait() {
  Require(thread->arrived, "a thread waits at a barrier at which it has not arrived");
  thread->arrived = false;
  Yield(State::kAtClusterBarrier);
}

void* __cluster_map_shared_rank(const void* address, unsigned rank) {
  Require(rank < shared.size(), "the cluster has no such block");
  Require(cluster_has_met, "another block's memory is used before it is known to have started");
  Require(warps[rank * warps.size() / shared.size()].state != State::kDone,
          "another block's memory is used after it has ended");
  return shared[rank] + (static_cast<const char*>(address) - shared[warp->rank]);
}

int main() { Main(); }

#include "jaxlib_ext/cpu/runtime/scratch.h"

#include <atomic>
#include <cstring>
#include <mutex>
#include <new>

#include "jaxlib_ext/ffi/tensor.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

// AddressSanitizer sees a block as one array, unless it is told of the gaps between ours.
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define JAX_EXT_CLANG_ASAN
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(JAX_EXT_CLANG_ASAN)
#include <sanitizer/asan_interface.h>
#define JAX_EXT_GAP_BYTES 64
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) static_cast<void>(0)
#define JAX_EXT_GAP_BYTES 0
#endif

namespace jax_ext {
namespace {

constexpr int64_t kAlignment = Arena::kAlignment;
constexpr int64_t kMaxBytes = int64_t{1} << 56;
constexpr int64_t kSmallPage = 4 << 10, kLargePage = 2 << 20;

int64_t CheckedProduct(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBytes) throw std::bad_alloc();
  return product;
}

void PreferLargePages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < 2 * kLargePage) return;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kLargePage;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kLargePage * kLargePage,
          MADV_HUGEPAGE);
#endif
}

std::atomic<bool> poisoning{false};

void MarkFresh(void* memory, int64_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
  if (poisoning && bytes > 0) std::memset(memory, 0xff, bytes);
}

class SpareBlocks {
 public:
  static SpareBlocks& Get() {
    static auto* blocks = new SpareBlocks;  // Never destroyed: kernels may outlive main.
    return *blocks;
  }

  Scratch::Block Take(int64_t bytes) {
    if (bytes >= kSmallestKept) {
      std::lock_guard<std::mutex> lock(mutex_);
      int best = -1;
      for (int i = 0; i < count_; ++i) {
        if (blocks_[i].bytes < bytes || blocks_[i].bytes > 4 * bytes) continue;
        if (best < 0 || blocks_[i].bytes <= blocks_[best].bytes) best = i;
      }
      if (best >= 0) return Remove(best);
    }
    void* memory = ::operator new(bytes, std::align_val_t{kAlignment});
    PreferLargePages(memory, bytes);
    return {static_cast<char*>(memory), bytes};
  }

  void Keep(Scratch::Block block) {
    if (block.bytes < kSmallestKept || block.bytes > kMostKeptBytes) return Free(block);
    std::lock_guard<std::mutex> lock(mutex_);
    while (count_ == kMostKept || bytes_ + block.bytes > kMostKeptBytes) Free(Remove(0));
    blocks_[count_++] = block;
    bytes_ += block.bytes;
  }

 private:
  static constexpr int kMostKept = 16;
  static constexpr int64_t kSmallestKept = 64 << 10, kMostKeptBytes = 128 << 20;

  static void Free(Scratch::Block block) {
    ::operator delete(block.memory, std::align_val_t{kAlignment});
  }

  Scratch::Block Remove(int index) {
    const Scratch::Block block = blocks_[index];
    for (--count_; index < count_; ++index) blocks_[index] = blocks_[index + 1];
    bytes_ -= block.bytes;
    return block;
  }

  std::mutex mutex_;
  Scratch::Block blocks_[kMostKept];  // Oldest first.
  int count_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

void PoisonFreshMemory(bool enabled) { poisoning = enabled; }

void PrepareResult(void* memory, int64_t bytes) {
  PreferLargePages(memory, bytes);
  MarkFresh(memory, bytes);
}

void MapPages(void* memory, int64_t bytes, const Team& team) {
  if (bytes < 2 * kLargePage) return;
  // The ends lie outside whole large pages. Small pages are slow to map, so each end is cut up.
  constexpr int64_t kEndTasks = 8;
  const int64_t head = -reinterpret_cast<uintptr_t>(memory) % kLargePage;
  const int64_t tail = (bytes - head) % kLargePage, tasks = 2 * kEndTasks + bytes / kLargePage;
  const auto part_of = [=](int64_t task) {
    if (task < kEndTasks) return Share(head, kEndTasks, task, kSmallPage);
    if (task < 2 * kEndTasks) {
      const Range own = Share(tail, kEndTasks, task - kEndTasks, kSmallPage);
      return Range{bytes - tail + own.begin, bytes - tail + own.end};
    }
    const int64_t first = head + (task - 2 * kEndTasks) * kLargePage;
    return Range{first, Min(first + kLargePage, bytes - tail)};
  };
  // Clearing a byte takes about as long as four multiply-adds. Two threads seldom wait.
  const int workers = team.WorkersFor(4.0 * bytes, tasks);
  if (workers <= 2) return;
  team.Run(workers, 1, tasks, [=](int, int64_t, int64_t task) {
    const Range part = part_of(task);
    for (int64_t at = part.begin; at < part.end; at += kSmallPage) {
      static_cast<volatile unsigned char*>(memory)[at] = 0xff;  // As poison is.
    }
  });
}

void* Arena::TakeBytes(int64_t rows, int64_t columns, int64_t element_bytes) {
  char* start = memory_ ? memory_ + used_ : nullptr;
  const int64_t bytes = CheckedProduct(CheckedProduct(rows, columns), element_bytes);
  used_ += RoundUp(bytes + JAX_EXT_GAP_BYTES, kAlignment);
  if (start) ASAN_POISON_MEMORY_REGION(start + bytes, memory_ + used_ - (start + bytes));
  return start;
}

Scratch::Scratch(int64_t shares, int64_t share_bytes)
    : share_bytes_(RoundUp(share_bytes, kAlignment)) {
  const int64_t bytes = CheckedProduct(shares, share_bytes_);
  // AddressSanitizer would not see an overrun within `own_`.
  const bool fits = JAX_EXT_GAP_BYTES == 0 && bytes <= int64_t{sizeof(own_)};
  block_ = fits ? Block{own_, bytes} : SpareBlocks::Get().Take(bytes);
  MarkFresh(block_.memory, bytes);
}

Scratch::~Scratch() {
  if (block_.memory != own_) SpareBlocks::Get().Keep(block_);
}

}  // namespace jax_ext

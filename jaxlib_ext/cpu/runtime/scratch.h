// Working memory for kernels. A failure to allocate it throws std::bad_alloc.
#pragma once

#include <cstdint>

#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext {

// For tests: whether scratch and results start as NaN, so that an unwritten element shows.
void PoisonFreshMemory(bool enabled);

// Asks for large pages behind a large buffer that is about to be filled, where the system has them.
// Fresh memory then takes hundreds of times fewer page faults.
void PrepareResult(void* memory, int64_t bytes);

// Has several threads touch such a buffer's pages. Tasks that write different columns of the same
// rows would all meet each fresh page together, and wait while the system clears it.
void MapPages(void* memory, int64_t bytes, const Team& team);

// Hands out consecutive, aligned arrays. One without memory only measures.
class Arena {
 public:
  static constexpr int64_t kAlignment = 64;

  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  [[gnu::always_inline]] T* Take(int64_t rows, int64_t columns = 1) {
    static_assert(alignof(T) <= kAlignment);
    return static_cast<T*>(TakeBytes(rows, columns, sizeof(T)));
  }
  int64_t used() const { return used_; }

 private:
  void* TakeBytes(int64_t rows, int64_t columns, int64_t element_bytes);

  char* memory_;
  int64_t used_ = 0;
};

// Equal, uninitialised shares of one allocation. Throws std::bad_alloc.
//
// A few blocks are kept for later calls: the page faults of fresh memory can cost as much as the
// arithmetic done in it.
class Scratch {
 public:
  Scratch(int64_t shares, int64_t share_bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* Share(int64_t index) const { return block_.memory + index * share_bytes_; }

  struct Block {
    char* memory;
    int64_t bytes;
  };

 private:
  int64_t share_bytes_;
  Block block_;
  // For the smallest calls, of whose time an aligned allocation would be a good part.
  alignas(Arena::kAlignment) char own_[16 << 10];
};

// One `Workspace` for each worker. Its constructor takes an Arena and then `shape`.
template <class Workspace, class Shape>
class Workspaces {
 public:
  Workspaces(int workers, const Shape& shape) : shape_(shape), scratch_(workers, Measure(shape)) {}

  Workspace operator[](int worker) const {
    Arena arena(scratch_.Share(worker));
    return Workspace(arena, shape_);
  }

 private:
  static int64_t Measure(const Shape& shape) {
    Arena arena;
    static_cast<void>(Workspace(arena, shape));
    return arena.used();
  }

  const Shape& shape_;
  Scratch scratch_;
};

}  // namespace jax_ext

// A launch, as the handler passes it to the emulator in a file. The buffers follow, in order.
#pragma once

#include <cstdint>

namespace emulator {

constexpr int kMostBuffers = 16;

struct Launch {
  int32_t grid[3], block[3], shared_bytes;
  int32_t operands, buffers;  // The results come after the operands.
  int64_t bytes[kMostBuffers];
  char name[64];
};

}  // namespace emulator

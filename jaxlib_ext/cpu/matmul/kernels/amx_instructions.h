// The instructions of AMX, and an emulation of them that lets any processor test the kernels.
//
// AMX has eight tile registers, each of up to 16 rows of 64 bytes. A product adds to a tile of
// 32-bit sums those of a tile of a, as [row][word], with a tile of b, as [word][column].
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr int kTileRegisters = 8;
constexpr int kTileSide = 16;  // Both the most rows, and the most words in one.

// As LDTILECFG reads it. A register without rows is not configured.
struct alignas(64) TileConfiguration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfiguration) == 64);

#if defined(__AVX512F__)
// In assembly, because GCC 12's intrinsics do not say that they read memory.
struct AmxInstructions {
  static JAX_EXT_INLINE void Configure(const TileConfiguration& configuration) {
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  static JAX_EXT_INLINE void Release() { asm volatile("tilerelease"); }

  template <int Tile>
  static JAX_EXT_INLINE void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  static JAX_EXT_INLINE void LoadTile(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Tile>
  static JAX_EXT_INLINE void StoreTile(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
  }
  template <int C, int A, int B>
  static JAX_EXT_INLINE void AddPairs() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }
  // The bytes of a are signed, and those of b unsigned.
  template <int C, int A, int B>
  static JAX_EXT_INLINE void AddBytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }
};
#endif

// It follows the pseudocode in Intel's manual, and traps wherever the processor would fault.
class EmulatedAmx {
 public:
  void Configure(const TileConfiguration& configuration);
  void Release() { configuration_ = {}; }

  template <int Tile>
  void Zero() {
    Zero(Tile);
  }
  template <int Tile>
  void LoadTile(const void* from, int64_t stride) {
    LoadTile(Tile, static_cast<const char*>(from), stride);
  }
  template <int Tile>
  void StoreTile(void* to, int64_t stride) const {
    StoreTile(Tile, static_cast<char*>(to), stride);
  }
  template <int C, int A, int B>
  void AddPairs() {
    AddPairs(C, A, B);
  }
  template <int C, int A, int B>
  void AddBytes() {
    AddBytes(C, A, B);
  }

 private:
  void Zero(int tile);
  void LoadTile(int tile, const char* from, int64_t stride);
  void StoreTile(int tile, char* to, int64_t stride) const;
  void AddPairs(int c, int a, int b);
  void AddBytes(int c, int a, int b);

  int RowsOf(int tile) const;
  template <class Function>
  void EachVectorOfSums(int c, int a, int b, const Function& add);

  TileConfiguration configuration_ = {};
  uint32_t words_[kTileRegisters][kTileSide][kTileSide];
};

}  // namespace jax_ext::JAX_EXT_ISA

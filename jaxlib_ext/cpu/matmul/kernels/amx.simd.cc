#include "jaxlib_ext/cpu/matmul/kernels/amx.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kWordBytes = sizeof(float);
constexpr Native<float> kFloat;

constexpr TileConfiguration kWholeTiles = {
    1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// The registers. Those from 0 to 3 hold the sums, as [row][column].
constexpr int kUpperA = 4, kLowerA = 5, kLeftB = 6, kRightB = 7;

template <bool Bytes, int C, int A, int B, class Unit>
JAX_EXT_INLINE void Add(Unit& unit) {
  if constexpr (Bytes) {
    unit.template AddBytes<C, A, B>();
  } else {
    unit.template AddPairs<C, A, B>();
  }
}

template <bool Bytes, class Unit>
JAX_EXT_INLINE void Sum(Unit& unit, AmxOperand a, AmxOperand b, int64_t words, AmxBlock& block) {
  const bool tall = block.rows.size() > kTileSide, wide = block.columns.size() > kTileSide;
  unit.template Zero<0>();
  unit.template Zero<1>();
  unit.template Zero<2>();
  unit.template Zero<3>();
  // The product of pieces i and j has the order i + j. The smallest are added first, and those
  // that are smaller than the last piece of either operand are left out.
  for (int order = Max(a.pieces, b.pieces) - 1; order >= 0; --order) {
    for (int i = Max(0, order - b.pieces + 1); i <= order && i < a.pieces; ++i) {
      for (int64_t word = 0; word < words; word += kTileSide) {
        const float* left = a.data + i * a.piece_stride + word;
        const float* right = b.data + (order - i) * b.piece_stride + word * b.stride;
        unit.template LoadTile<kUpperA>(left, a.stride * kWordBytes);
        unit.template LoadTile<kLeftB>(right, b.stride * kWordBytes);
        Add<Bytes, 0, kUpperA, kLeftB>(unit);
        if (wide) {
          unit.template LoadTile<kRightB>(right + b.tile_stride, b.stride * kWordBytes);
          Add<Bytes, 1, kUpperA, kRightB>(unit);
        }
        if (!tall) continue;
        unit.template LoadTile<kLowerA>(left + a.tile_stride, a.stride * kWordBytes);
        Add<Bytes, 2, kLowerA, kLeftB>(unit);
        if (wide) Add<Bytes, 3, kLowerA, kRightB>(unit);
      }
    }
  }
  constexpr int64_t kStride = sizeof block.sums[0];
  unit.template StoreTile<0>(block.sums[0], kStride);
  if (wide) unit.template StoreTile<1>(block.sums[0] + kTileSide, kStride);
  if (tall) unit.template StoreTile<2>(block.sums[kTileSide], kStride);
  if (tall && wide) unit.template StoreTile<3>(block.sums[kTileSide] + kTileSide, kStride);
}

// Copies a matrix, and pads both of its sides to whole tiles.
void CopyPadded(Rows<const float> from, int64_t rows, int64_t width, Rows<float> to) {
  for (int64_t row = 0; row < RoundUp(rows, kTileSide); ++row) {
    for (int64_t at = 0; at < RoundUp(width, kTileSide); at += kLanes<float>) {
      const bool inside = row < rows && at < width;
      Store(to.data + row * to.stride + at,
            inside ? Read(kFloat, from.data + row * from.stride, at, width) : Vector<float>{});
    }
  }
}

}  // namespace

AmxOperand WholeTilesOfA(Rows<const float> a, int64_t rows, int64_t words, float* buffer) {
  if (rows % kTileSide == 0 && words % kTileSide == 0) {
    return {a.data, a.stride, kTileSide * a.stride};
  }
  const int64_t stride = RoundUp(words, kTileSide);
  CopyPadded(a, rows, words, {buffer, stride});
  return {buffer, stride, kTileSide * stride};
}

AmxOperand WholeTilesOfB(const AmxOperand& b, int64_t columns, int64_t words, float* buffer) {
  if (columns % kTileSide == 0 && words % kTileSide == 0) return b;
  const int64_t size = RoundUp(words, kTileSide) * kTileSide;
  for (int64_t tile = 0; tile * kTileSide < columns; ++tile) {
    CopyPadded({b.data + tile * b.tile_stride, b.stride}, words,
               Min(kTileSide, columns - tile * kTileSide), {buffer + tile * size, kTileSide});
  }
  return {buffer, kTileSide, size};
}

void AmxBlock::Finish(const Tiles<float>& tiles) const {
  const Range wanted = columns.Within(tiles.wanted);
  if (wanted.empty()) return;
  const int64_t offset = wanted.begin - tiles.wanted.begin, count = rows.size();
  const int64_t stride = tiles.c.row_stride, addend_stride = tiles.addend.stride;
  EachVector<float>(wanted.size(), [&](int64_t at, int64_t end) __attribute__((always_inline)) {
    const auto factors = [&](const float* all, int64_t first) {
      return all ? Read(kFloat, all + first, at, end) : Splat(1.f);
    };
    const Vector<float> scale = factors(tiles.scales, wanted.begin);
    const Vector<float> addend_scale = factors(tiles.addend_scales, offset);
    const float* own = sums[0] + (wanted.begin - columns.begin);
    float* c = tiles.c.data + rows.begin * stride + offset;
    const float* addend = tiles.addend.data;
    if (addend) addend += rows.begin * addend_stride + offset;
    for (int64_t row = 0; row < count; ++row) {
      Vector<float> sum = Read(kFloat, own + row * kAmxBlock, at, end) * scale;
      if (addend)
        sum = MultiplyAdd(Read(kFloat, addend + row * addend_stride, at, end), addend_scale, sum);
      Write(kFloat, c + row * stride, at, end, sum);
    }
  });
}

void AmxBlock::Prefetch(const Tiles<float>& tiles, int64_t depth) const {
  if (!tiles.prefetcher) return;
  const int64_t bytes = tiles.prefetch_bytes * rows.size() * depth * columns.size() /
                        (tiles.prefetch_period * tiles.width);
  WithConstant<kAmxWidth / kPreparedWidth>(
      tiles.prepared ? tiles.width / kPreparedWidth : 1,
      [&](auto streams) { tiles.prefetcher->Fetch<streams()>(bytes, tiles.prefetch_stride); });
}

template <class Function>
JAX_EXT_INLINE void Amx::WithInstructions(const Function& function) {
#if defined(__AVX512F__)  // Every processor with AMX has it.
  AmxInstructions instructions;
  if (!is_emulated_) return function(instructions);
#endif
  function(emulation_);
}

Amx::Amx() : is_emulated_(!AreEnabled(kAmxHardware)) {
  WithInstructions([](auto& unit) { unit.Configure(kWholeTiles); });
}

Amx::~Amx() {
  WithInstructions([](auto& unit) { unit.Release(); });
}

void Amx::SumPairs(const AmxOperand& a, const AmxOperand& b, int64_t words, AmxBlock& block) {
  WithInstructions([&](auto& unit) { Sum<false>(unit, a, b, words, block); });
}

void Amx::SumBytes(const AmxOperand& a, const AmxOperand& b, int64_t words, AmxBlock& block) {
  WithInstructions([&](auto& unit) { Sum<true>(unit, a, b, words, block); });
}

}  // namespace jax_ext::JAX_EXT_ISA

// Floating products on AMX, which multiplies only bfloat16.
//
// An operand with more bits is split, as it comes, into two or three bfloat16 pieces that add up to
// it. Two float32 matrices then take six products (Henry, Tang and Heinecke, arXiv 1904.06376).
//
// AMX flushes subnormals, and a tiny value's last pieces would be such. So values are scaled up
// before they are split, and the sums scaled back. That makes huge values overflow, and an infinity
// splits into NaN. So each sum that is not finite is computed again, with multiply-adds.
#include "jaxlib_ext/cpu/matmul/kernels/amx.h"
#include "jaxlib_ext/cpu/matmul/kernels/pairs.h"
#include "jaxlib_ext/cpu/simd/shuffle.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int kMostPieces = 3, kBitsInPiece = 8;
constexpr float kBoost = 0x1p24f;      // It makes the last bit of any normal float32 normal.
constexpr int64_t kBufferWords = 192;  // Of each row or column, for all its pieces together.
constexpr int kCount = kLanes<float>;

enum class Form { kFloats, kPairs, kPanels };

// The last piece is left for the pairing to truncate, which is exact for the last of three.
template <int Pieces>
struct Split {
  JAX_EXT_INLINE explicit Split(Vector<float> value) {
    if (Pieces > 1) value *= kBoost;
    JAX_EXT_UNROLL
    for (int i = 0; i + 1 < Pieces; ++i) {
      at[i] = Vector<float>((Pairs(value) + 0x8000) & kUpperHalf);
      value -= at[i];
    }
    at[Pieces - 1] = value;
  }

  Vector<float> at[Pieces];
};

// Floats that read as zeros outside their `rows` and `width`, which are not tested if `Whole`.
template <bool Whole>
struct ZeroPadded {
  JAX_EXT_INLINE Vector<float> operator()(int64_t row, int64_t at) const {
    if (Whole) return Load(data + row * stride + at);
    if (row >= rows || at >= width) return Vector<float>{};
    return Read(Native<float>{}, data + row * stride, at, width);
  }

  const float* data;
  int64_t stride, rows, width;
};

// Each of these writes the pieces of an operand to the place that `to` describes.

// a, with a row for each of its rows.
template <int Pieces, class From>
JAX_EXT_OUT_OF_LINE void SplitRows(From from, float* buffer, AmxOperand to) {
  for (int64_t row = 0; row < RoundUp(from.rows, kTileSide); ++row) {
    for (int64_t word = 0; word < to.stride; word += kCount) {
      const Split<Pieces> first(from(row, 2 * word)), second(from(row, 2 * word + kCount));
      JAX_EXT_UNROLL
      for (int i = 0; i < Pieces; ++i) {
        StorePairs(buffer + i * to.piece_stride + row * to.stride + word,
                   JoinNeighbours(first.at[i], second.at[i]));
      }
    }
  }
}

// b, or the transpose of a, with a row for each step.
template <int Pieces, class From>
JAX_EXT_OUT_OF_LINE void SplitSteps(From from, float* buffer, AmxOperand to) {
  for (int64_t column = 0; column < RoundUp(from.width, kTileSide); column += kCount) {
    float* target = buffer + column / kTileSide * to.tile_stride + column % kTileSide;
    for (int64_t step = 0; step < RoundUp(from.rows, 2 * kTileSide);
         step += 2, target += kTileSide) {
      const Split<Pieces> first(from(step, column)), second(from(step + 1, column));
      JAX_EXT_UNROLL
      for (int i = 0; i < Pieces; ++i) {
        StorePairs(target + i * to.piece_stride, JoinSteps(first.at[i], second.at[i]));
      }
    }
  }
}

// Turns tiles of b's form into those of a's. Pairing the steps first has halved these shuffles.
void TransposeTiles(const AmxOperand from, int64_t rows, float* buffer, const AmxOperand to) {
  for (int piece = 0; piece < to.pieces; ++piece) {
    for (int64_t row = 0; row < RoundUp(rows, kTileSide); row += kCount) {
      const float* source = from.data + piece * from.piece_stride +
                            row / kTileSide * from.tile_stride + row % kTileSide;
      float* target = buffer + piece * to.piece_stride + row * to.stride;
      for (int64_t word = 0; word < to.stride; word += kCount) {
        Vector<float> square[kCount];
        JAX_EXT_UNROLL
        for (int i = 0; i < kCount; ++i) square[i] = Load(source + (word + i) * from.stride);
        Transpose<float>(square);
        JAX_EXT_UNROLL
        for (int i = 0; i < kCount; ++i) Store(target + i * to.stride + word, square[i]);
      }
    }
  }
}

// Splits a matrix with a row for each step, or else one with a column for each.
void SplitFloats(ZeroPadded<false> from, bool by_steps, float* buffer, const AmxOperand& to) {
  const int64_t depth = by_steps ? from.rows : from.width,
                across = by_steps ? from.width : from.rows;
  WithConstant<kMostPieces>(to.pieces, [&](auto pieces) {
    const auto split = [&](auto source) {
      by_steps ? SplitSteps<pieces()>(source, buffer, to) : SplitRows<pieces()>(source, buffer, to);
    };
    if (depth % (2 * kTileSide) || across % kTileSide) return split(from);
    split(ZeroPadded<true>{from.data, from.stride, from.rows, from.width});
  });
}

// Pairs the steps of one prepared panel.
void PairPanel(const char* rows, int64_t depth, float* to) {
  constexpr int64_t kRowBytes = 2 * kPreparedWidth;
  int64_t step = 0;
  for (; step + 1 < depth; step += 2, to += kTileSide) {
    JAX_EXT_UNROLL
    for (int at = 0; at < kTileSide; at += kCount) {
      StorePairs(to + at, PairsOfPanel(rows + step * kRowBytes, at / kCount));
    }
  }
  for (; step < RoundUp(depth, 2 * kTileSide); step += 2, to += kTileSide) {
    for (int at = 0; at < kTileSide; at += kCount) {
      const Vector<float> last =
          step < depth ? Read(Bfloat16{}, rows + step * kRowBytes, at, kTileSide) : Vector<float>{};
      StorePairs(to + at, JoinSteps(last, Vector<float>{}));
    }
  }
}

// A step is one element of depth here, even where the driver counts in pairs.
template <Form A, Form B>
class Product {
 public:
  explicit Product(const Tiles<float>& tiles)
      : tiles_(tiles),
        a_pieces_(A == Form::kFloats ? CeilDiv(tiles.bits.a, kBitsInPiece) : 1),
        b_pieces_(B == Form::kFloats ? CeilDiv(tiles.bits.b, kBitsInPiece) : 1) {}

  void Run() {
    const int64_t depth = tiles_.depth * kStepsInWord;
    const int64_t most = 2 * kBufferWords / Max(a_pieces_, b_pieces_);
    int64_t first = 0;
    do {
      int64_t size = Min(most, depth - first);
      // Whole tiles of pairs are read in place, so a ragged end goes by itself.
      if (B == Form::kPairs && size > 2 * kTileSide) size -= size % (2 * kTileSide);
      AddSteps({first, first + size});
      tiles_.addend = {tiles_.c.data, tiles_.c.row_stride};
      tiles_.addend_scales = nullptr;
      first += size;
    } while (first < depth);
  }

 private:
  static constexpr int kStepsInWord = A == Form::kPairs ? 2 : 1;

  static int64_t PaddedWords(Range steps) { return RoundUp(CeilDiv(steps.size(), 2), kTileSide); }

  void AddSteps(Range steps) {
    const AmxOperand b = TilesOfB(steps);
    AmxBlock block;
    for (int64_t row = 0; row < tiles_.count; row += kAmxBlock) {
      block.rows = {row, Min(tiles_.count, row + kAmxBlock)};
      const AmxOperand a = TilesOfA(block.rows, steps);
      for (int64_t column = 0; column < tiles_.width; column += kAmxBlock) {
        block.columns = {column, Min(tiles_.width, column + kAmxBlock)};
        AmxOperand own = b;
        own.data += column / kTileSide * b.tile_stride;
        amx_.SumPairs(a, own, PaddedWords(steps), block);
        block.Prefetch(tiles_, steps.size() / kStepsInWord);
        if (a_pieces_ > 1 || b_pieces_ > 1) UndoBoost(block, steps);
        block.Finish(tiles_);
      }
    }
  }

  JAX_EXT_INLINE const char* Panel(int64_t step, int64_t column) const {
    return tiles_.b + (column & -kPreparedWidth) * tiles_.column_bytes + step * 2 * kPreparedWidth;
  }
  JAX_EXT_INLINE Vector<float> ReadB(int64_t step, int64_t column) const {
    if (B == Form::kPanels) {
      return Read(Bfloat16{}, Panel(step, column), column % kPreparedWidth, kPreparedWidth);
    }
    return Load(reinterpret_cast<const float*>(tiles_.b + step * tiles_.step_bytes) + column);
  }

  AmxOperand TilesOfB(Range steps) {
    const float* rows = reinterpret_cast<const float*>(tiles_.b);
    const int64_t stride = tiles_.step_bytes / sizeof(float), width = tiles_.width;
    if (B == Form::kPairs) {
      return WholeTilesOfB({rows + steps.begin / 2 * stride, stride, kTileSide}, width,
                           steps.size() / 2, b_buffer_);
    }
    const int64_t size = PaddedWords(steps) * kTileSide;
    const AmxOperand b{b_buffer_, kTileSide, size, b_pieces_, size * kAmxWidth / kTileSide};
    if (B == Form::kFloats) {
      SplitFloats({rows + steps.begin * stride, stride, steps.size(), width}, true, b_buffer_, b);
    }
    for (int64_t column = 0; B == Form::kPanels && column < width; column += kTileSide) {
      PairPanel(Panel(steps.begin, column), steps.size(), b_buffer_ + column / kTileSide * size);
    }
    return b;
  }

  AmxOperand TilesOfA(Range rows, Range steps) {
    const Strided<const float>& whole = tiles_.a;
    const float* from = whole.data + rows.begin * whole.row_stride +
                        steps.begin / kStepsInWord * whole.column_stride;
    const int64_t words = PaddedWords(steps), depth = steps.size() / kStepsInWord;
    const AmxOperand a{a_buffer_, words, kTileSide * words, a_pieces_, kAmxBlock * words};
    if (whole.column_stride == 1) {
      if (A == Form::kPairs)
        return WholeTilesOfA({from, whole.row_stride}, rows.size(), depth, a_buffer_);
      SplitFloats({from, whole.row_stride, rows.size(), depth}, false, a_buffer_, a);
      return a;
    }
    // A transposed a lies as a b does.
    alignas(64) float buffer[kAmxBlock * kBufferWords];
    AmxOperand paired{buffer, kTileSide, a.tile_stride, a.pieces, a.piece_stride};
    if (A == Form::kPairs) {
      paired = WholeTilesOfB({from, whole.column_stride, kTileSide}, rows.size(), depth, buffer);
    } else {
      SplitFloats({from, whole.column_stride, depth, rows.size()}, true, buffer, paired);
    }
    TransposeTiles(paired, rows.size(), a_buffer_, a);
    return a;
  }

  void UndoBoost(AmxBlock& block, Range steps) const {
    const float factor = 1 / ((a_pieces_ > 1 ? kBoost : 1) * (b_pieces_ > 1 ? kBoost : 1));
    const int64_t rows = block.rows.size(), width = block.columns.size();
    Pairs not_finite = {};  // A finite number less itself has no bit set.
    for (int64_t at = 0; at < width; at += kCount) {
      for (int64_t row = 0; row < rows; ++row) {
        const Vector<float> sum = Load(block.sums[row] + at) * factor;
        not_finite |= Pairs(sum - sum);
        Store(block.sums[row] + at, sum);
      }
    }
    if (SumLanes<float>(Vector<float>(not_finite)) != 0) RedoUnlessFinite(block, steps);
  }

  JAX_EXT_OUT_OF_LINE void RedoUnlessFinite(AmxBlock& block, Range steps) const {
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const float* a = tiles_.a.data + (block.rows.begin + row) * tiles_.a.row_stride;
      for (int64_t at = 0; at < block.columns.size(); at += kCount) {
        const Vector<float> first = Load(block.sums[row] + at);
        if (SumLanes<float>(first - first) == 0) continue;
        Vector<float> second = {};
        for (int64_t step = steps.begin; step < steps.end; ++step) {
          second = MultiplyAdd(Splat(a[step * tiles_.a.column_stride]),
                               ReadB(step, block.columns.begin + at), second);
        }
        Store(block.sums[row] + at, first - first == 0 ? first : second);
      }
    }
  }

  Tiles<float> tiles_;
  const int a_pieces_, b_pieces_;
  Amx amx_;
  alignas(64) float a_buffer_[kAmxBlock * kBufferWords];
  alignas(64) float b_buffer_[kAmxWidth * kBufferWords];
};

template <Form A, Form B>
constexpr Microkernel<float> OnAmx(Layout layout) {
  Microkernel<float> kernel{kAmx,
                            A == Form::kFloats ? kFloatingTypes : SetOf(Type::kBfloat16),
                            SetOf(B == Form::kFloats ? Type::kFloat32 : Type::kBfloat16),
                            layout,
                            AmxTileSizes(B == Form::kPanels ? kPreparedWidth : kCount),
                            [](const Tiles<float>& tiles) { Product<A, B>(tiles).Run(); }};
  if (A == Form::kPairs) kernel.packing = kPairPacking;
  kernel.sums_step_by_step = false;
  return kernel;
}

}  // namespace

extern constexpr auto kAmxPairs = OnAmx<Form::kPairs, Form::kPairs>(Layout::kPacked);
extern constexpr auto kAmxPadded = OnAmx<Form::kFloats, Form::kFloats>(Layout::kPadded);
extern constexpr auto kAmxPreparedPairs = OnAmx<Form::kPairs, Form::kPanels>(Layout::kPrepared);
extern constexpr auto kAmxPrepared = OnAmx<Form::kFloats, Form::kPanels>(Layout::kPrepared);

}  // namespace jax_ext::JAX_EXT_ISA

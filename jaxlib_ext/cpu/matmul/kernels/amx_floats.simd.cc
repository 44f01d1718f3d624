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
    if constexpr (B == Form::kPairs) {
      const int64_t stride = tiles_.step_bytes / sizeof(float);
      const float* first = reinterpret_cast<const float*>(tiles_.b) + steps.begin / 2 * stride;
      return WholeTilesOfB({first, stride, kTileSide}, tiles_.width, steps.size() / 2, b_buffer_);
    } else {
      const int64_t size = PaddedWords(steps) * kTileSide;
      const AmxOperand b{b_buffer_, kTileSide, size, b_pieces_, size * kAmxWidth / kTileSide};
      WithConstant<B == Form::kFloats ? kMostPieces : 1>(
          b_pieces_, [&](auto pieces) { SplitB<pieces()>(steps, b); });
      return b;
    }
  }

  template <int Pieces>
  void SplitB(Range steps, AmxOperand b) {
    const int64_t width = tiles_.width, end = steps.begin + 2 * PaddedWords(steps);
    for (int64_t column = 0; column < RoundUp(width, kTileSide); column += kCount) {
      float* to = b_buffer_ + column / kTileSide * b.tile_stride + column % kTileSide;
      const int64_t last = column < width ? steps.end : steps.begin;
      int64_t step = steps.begin;
      for (; B == Form::kPanels && step + 1 < last; step += 2, to += kTileSide) {
        StorePairs(to, PairsOfPanel(Panel(step, column), column % kPreparedWidth / kCount));
      }
      for (; step < end; step += 2, to += kTileSide) {
        const Split<Pieces> first(step < last ? ReadB(step, column) : Vector<float>{});
        const Split<Pieces> second(step + 1 < last ? ReadB(step + 1, column) : Vector<float>{});
        JAX_EXT_UNROLL
        for (int i = 0; i < Pieces; ++i) {
          StorePairs(to + i * b.piece_stride, JoinSteps(first.at[i], second.at[i]));
        }
      }
    }
  }

  AmxOperand TilesOfA(Range rows, Range steps) {
    const Strided<const float>& whole = tiles_.a;
    const float* from = whole.data + rows.begin * whole.row_stride +
                        steps.begin / kStepsInWord * whole.column_stride;
    const bool is_transposed = whole.column_stride != 1;
    if (A == Form::kPairs && !is_transposed) {
      return WholeTilesOfA({from, whole.row_stride}, rows.size(), steps.size() / 2, a_buffer_);
    }
    const int64_t words = PaddedWords(steps), depth = steps.size() / kStepsInWord;
    const AmxOperand a{a_buffer_, words, kTileSide * words, a_pieces_, kAmxBlock * words};
    WithConstant<A == Form::kFloats ? kMostPieces : 1>(a_pieces_, [&](auto pieces) {
      if (is_transposed)
        return SplitTransposedA<pieces()>({from, whole.column_stride}, rows.size(), depth, a);
      SplitA<pieces()>({from, whole.row_stride}, rows.size(), depth, a);
    });
    return a;
  }

  // Zeros outside a matrix of `count` rows of `width` elements.
  static JAX_EXT_INLINE Vector<float> ReadPadded(Rows<const float> from, int64_t count,
                                                 int64_t width, int64_t row, int64_t at) {
    if (row >= count || at >= width) return Vector<float>{};
    return Read(Native<float>{}, from.data + row * from.stride, at, width);
  }

  template <int Pieces>
  void SplitA(Rows<const float> from, int64_t rows, int64_t depth, AmxOperand a) {
    for (int64_t row = 0; row < RoundUp(rows, kTileSide); ++row) {
      for (int64_t word = 0; word < a.stride; word += kCount) {
        const Split<Pieces> first(ReadPadded(from, rows, depth, row, 2 * word));
        const Split<Pieces> second(ReadPadded(from, rows, depth, row, 2 * word + kCount));
        JAX_EXT_UNROLL
        for (int i = 0; i < Pieces; ++i) {
          StorePairs(a_buffer_ + i * a.piece_stride + row * a.stride + word,
                     JoinNeighbours(first.at[i], second.at[i]));
        }
      }
    }
  }

  // `from` has a row for each step, or for each pair. Pairing first halves the shuffles.
  template <int Pieces>
  void SplitTransposedA(Rows<const float> from, int64_t rows, int64_t depth, AmxOperand a) {
    for (int64_t row = 0; row < RoundUp(rows, kTileSide); row += kCount) {
      for (int64_t word = 0; word < a.stride; word += kCount) {
        Vector<float> squares[Pieces][kCount];
        for (int j = 0; j < kCount; ++j) {
          if constexpr (A == Form::kPairs) {
            squares[0][j] = ReadPadded(from, depth, rows, word + j, row);
          } else {
            const Split<Pieces> first(ReadPadded(from, depth, rows, 2 * (word + j), row));
            const Split<Pieces> second(ReadPadded(from, depth, rows, 2 * (word + j) + 1, row));
            for (int i = 0; i < Pieces; ++i) {
              squares[i][j] = Vector<float>(JoinSteps(first.at[i], second.at[i]));
            }
          }
        }
        for (int i = 0; i < Pieces; ++i) {
          StoreTransposed(squares[i],
                          {a_buffer_ + i * a.piece_stride + row * a.stride + word, a.stride});
        }
      }
    }
  }

  static JAX_EXT_OUT_OF_LINE void StoreTransposed(const Vector<float>* from, Rows<float> to) {
    Vector<float> square[kCount];
    JAX_EXT_UNROLL
    for (int i = 0; i < kCount; ++i) square[i] = from[i];
    Transpose<float>(square);
    JAX_EXT_UNROLL
    for (int i = 0; i < kCount; ++i) Store(to.data + i * to.stride, square[i]);
  }

  void UndoBoost(AmxBlock& block, Range steps) const {
    const float factor = 1 / ((a_pieces_ > 1 ? kBoost : 1) * (b_pieces_ > 1 ? kBoost : 1));
    const int64_t rows = block.rows.size(), width = block.columns.size();
    Pairs not_finite = {};  // A finite number less itself has no bit set.
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < width; at += kCount) {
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

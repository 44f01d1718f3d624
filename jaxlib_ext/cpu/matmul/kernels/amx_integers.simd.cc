// Products of rounded activations and 8-bit weights on AMX. Sixteen lines of a panel are a tile as
// they lie. Each run's sums are scaled as in integer_tile.h, so the bits are the same.
#include "jaxlib_ext/cpu/matmul/kernels/amx.h"
#include "jaxlib_ext/cpu/matmul/kernels/groups.h"
#include "jaxlib_ext/cpu/matmul/rounding.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kRunWords = kLongestRun / kInputsInWord;

// Adds one run's integer sums to the totals, for the panel that starts at `column` of the block.
void AddRun(const Tiles<float>& tiles, int64_t word, const AmxBlock& run, int64_t column,
            AmxBlock& totals) {
  const PreparedMatrix& matrix = *tiles.prepared;
  const int64_t input = (tiles.first_step + word) * kInputsInWord;
  const int64_t to_summary = IntegerWords(matrix.inputs) - tiles.first_step +
                             input / matrix.format.RunLength() * sizeof(RunSummary) / sizeof(float);
  Tiles<float> panel = tiles;
  panel.first_column += run.columns.begin + column;
  const Groups<kVectorsInPanel> groups(panel, input);
  Vector<float> scales[kVectorsInPanel];
  groups.LoadScales(scales);
  for (int vector = 0; vector < kVectorsInPanel; ++vector, column += kLanes<float>) {
    const Integers zero_points = groups.has_zero_points() ? groups.ZeroPoints(vector) : Splat(128);
    const float* words = tiles.a.data + run.rows.begin * tiles.a.row_stride + to_summary;
    for (int64_t row = 0; row < run.rows.size(); ++row) {
      RunSummary summary;
      std::memcpy(&summary, words + row * tiles.a.row_stride, sizeof summary);
      const Integers exact = Integers(Load(run.sums[row] + column)) + summary.negated * zero_points;
      const auto sum = __builtin_convertvector(exact, Vector<float>);
      float* total = totals.sums[row] + column;
      Store(total, MultiplyAdd(sum * scales[vector], Splat(summary.scale), Load(total)));
    }
  }
}

void MultiplyIntegers(const Tiles<float>& tiles) {
  const int64_t run_words = tiles.prepared->format.RunLength() / kInputsInWord;
  const int64_t panel_words = kPreparedWidth * tiles.column_bytes / sizeof(float);
  alignas(64) float a_buffer[kAmxBlock * kRunWords], b_buffer[kAmxBlock * kRunWords];
  Amx amx;
  AmxBlock run, totals;
  for (int64_t row = 0; row < tiles.count; row += kAmxBlock) {
    for (int64_t column = 0; column < tiles.width; column += kAmxBlock) {
      run.rows = totals.rows = {row, Min(tiles.count, row + kAmxBlock)};
      run.columns = totals.columns = {column, Min(tiles.width, column + kAmxBlock)};
      std::memset(totals.sums, 0, sizeof totals.sums);
      const float* a = tiles.a.data + row * tiles.a.row_stride;
      const float* b = reinterpret_cast<const float*>(tiles.b + column * tiles.column_bytes);
      for (int64_t word = 0; word < tiles.depth; word += run_words) {
        const int64_t words = Min(run_words, tiles.depth - word);
        const AmxOperand lines{b + word * kPreparedWidth, kPreparedWidth, panel_words};
        amx.SumBytes(
            WholeTilesOfA({a + word, tiles.a.row_stride}, run.rows.size(), words, a_buffer),
            WholeTilesOfB(lines, run.columns.size(), words, b_buffer), words, run);
        run.Prefetch(tiles, words);
        for (int64_t at = 0; at < run.columns.size(); at += kPreparedWidth) {
          AddRun(tiles, word, run, at, totals);
        }
      }
      totals.Finish(tiles);
    }
  }
}

// With few rows or short runs, most of each tile would be padding.
const Microkernel<float>* VectorsUnlessTilesFill(int64_t rows, const PreparedFormat& format) {
  if (rows > kTallestTile && format.RunLength() >= kTileSide * kInputsInWord) return nullptr;
  return &FindMicrokernel<float>(Layout::kPrepared, Type::kUint8, Type::kInt8, kAmx);
}

constexpr Microkernel<float> IntegersOnAmx() {
  Microkernel<float> kernel{kAmx,
                            SetOf(Type::kInt8),
                            SetOf(Type::kUint8),
                            Layout::kPrepared,
                            AmxTileSizes(kPreparedWidth),
                            MultiplyIntegers,
                            {kInputsInWord}};
  kernel.substitute = VectorsUnlessTilesFill;
  return kernel;
}

}  // namespace

extern constexpr auto kAmxIntegers = IntegersOnAmx();

}  // namespace jax_ext::JAX_EXT_ISA

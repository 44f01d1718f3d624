#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// With more rows than these, the speed of a tile counts for more than the passes over b.
constexpr int64_t kManyRows = 32;
// How far a tile that is alone in its block prefetches ahead of itself, in each of its streams.
constexpr int64_t kLeadBytes = 1024, kLeadOfOneStream = 8192;

// The steps of depth between a tile's requests to its prefetcher. Each one breaks into the inner
// loop, so it should be worth some lines. `for_eight_steps` is the rate, in bytes.
constexpr int64_t PeriodWorth(int64_t lines, int64_t for_eight_steps) {
  return 8 * Min(4, PrefetchPeriod(for_eight_steps, lines * kCacheLine));
}

// Rows cut into tiles of nearly equal heights. A very short tile would run slowly.
struct RowTiles {
  JAX_EXT_INLINE RowTiles(const TileSizes& sizes, int64_t rows, int64_t panel_width) {
    int64_t tallest = rows > kManyRows ? sizes.fastest_height : sizes.tallest;
    while (sizes.widest[tallest - 1] * sizes.group < panel_width) --tallest;
    // Products of one tile are the shortest, so they skip the divisions.
    count = rows <= tallest ? 1 : CeilDiv(rows, tallest);
    height = count == 1 ? rows : CeilDiv(rows, count);
    full_count = rows - count * (height - 1);
  }

  int64_t count, height;
  int64_t full_count;  // The others have one row fewer.
};

// Some of b: whole groups of columns, over some steps of depth.
struct Block {
  Range columns, steps;
};

template <class T>
class Driver {
 public:
  JAX_EXT_INLINE Driver(int64_t rows, const Strided<const T>& a, const RightOperand<T>& b,
                        const Destination<T>& to, const Prefetch& prefetch)
      : a_(a),
        b_(b),
        to_(to),
        prefetch_(prefetch),
        group_(b.kernel->sizes.group),
        row_tiles_(b.kernel->sizes, rows, b.panel_width),
        widest_(b.panel_width ? b.panel_width
                : prefetch.kind == Prefetch::Kind::kOneStream
                    ? group_
                    : b.kernel->sizes.widest[row_tiles_.height - 1] * group_),
        columns_{b.columns.begin & -group_, (b.columns.end + group_ - 1) & -group_},
        widens_(WidensInScratch(*b.kernel, rows)) {}

  JAX_EXT_INLINE void Run() {
    Block block = FirstBlockOf(columns_);
    while (!block.columns.empty()) {
      const Block next = After(block);
      Multiply(block, next);
      block = next;
    }
  }

 private:
  JAX_EXT_INLINE Block FirstBlockOf(Range left) const {
    const int64_t width = NextPanelWidth(left.size(), widest_, group_);
    const int64_t first = b_.descending ? left.end - width : left.begin;
    return {{first, first + width}, {0, Min(b_.depth, b_.depth_block)}};
  }

  // It has no columns if this block is the last.
  JAX_EXT_INLINE Block After(const Block& block) const {
    if (const int64_t first = block.steps.end; first < b_.depth) {
      return {block.columns, {first, Min(b_.depth, first + b_.depth_block)}};
    }
    return FirstBlockOf(b_.descending ? Range{columns_.begin, block.columns.begin}
                                      : Range{block.columns.end, columns_.end});
  }

  JAX_EXT_INLINE int64_t StepBytes(const Block& block) const {
    return b_.panel_width ? b_.step_bytes * block.columns.size() : b_.step_bytes;
  }
  JAX_EXT_INLINE const char* Address(const Block& block) const {
    return b_.data + block.columns.begin * b_.column_bytes + block.steps.begin * StepBytes(block);
  }

  JAX_EXT_INLINE void Multiply(const Block& block, const Block& next) {
    const Range wanted = block.columns.Within(b_.columns);
    const int64_t offset = wanted.begin - b_.columns.begin;
    Tiles<T> tiles;
    tiles.count = row_tiles_.full_count * b_.matrices;
    tiles.height = row_tiles_.height;
    tiles.depth = block.steps.size();
    tiles.width = block.columns.size();
    tiles.wanted = {wanted.begin - block.columns.begin, wanted.end - block.columns.begin};
    tiles.a = {a_.data + block.steps.begin * a_.column_stride, a_.row_stride, a_.column_stride};
    tiles.b = Address(block);
    tiles.column_bytes = b_.column_bytes;
    tiles.step_bytes = StepBytes(block);
    tiles.tile_bytes = b_.matrix_bytes;
    tiles.scales = b_.scales ? b_.scales + block.columns.begin : nullptr;
    tiles.bits = b_.bits;
    tiles.prepared = b_.prepared;
    tiles.first_column = block.columns.begin;
    tiles.first_step = block.steps.begin;
    tiles.c = {to_.c.data + offset * to_.c.column_stride, to_.c.row_stride, to_.c.column_stride};
    const bool is_first = block.steps.begin == 0;
    if (is_first && to_.update == Update::kOverwrite) {
      tiles.addend = {to_.addend.data ? to_.addend.data + offset : nullptr, to_.addend.stride};
    } else {
      tiles.addend = {tiles.c.data, tiles.c.row_stride};
    }
    tiles.addend_scales = is_first && to_.rescale ? to_.rescale + offset : nullptr;
    PlanPrefetch(tiles, next);

    if (widens_) b_.kernel->widen(tiles, b_.scratch);
    const auto multiply = (widens_ ? b_.kernel->widened : b_.kernel)->multiply;
    multiply(tiles);
    if (row_tiles_.full_count == row_tiles_.count) return;
    tiles.SkipRows(tiles.count * tiles.height);
    tiles.count = row_tiles_.count - row_tiles_.full_count;
    tiles.height = row_tiles_.height - 1;
    multiply(tiles);
  }

  JAX_EXT_INLINE void PlanPrefetch(Tiles<T>& tiles, const Block& next) {
    tiles.prefetcher = prefetch_.prefetcher;
    tiles.prefetch_stride = group_ * b_.column_bytes;
    switch (prefetch_.kind) {
      case Prefetch::Kind::kNothing:
        tiles.prefetch_period = 8;
        tiles.prefetch_bytes = 0;
        break;
      case Prefetch::Kind::kInBackground:
        KeepToArithmetic(tiles);
        break;
      case Prefetch::Kind::kAsFastAsRead:
        KeepPace(tiles, tiles.width * b_.column_bytes);
        break;
      case Prefetch::Kind::kNextBlock:
      case Prefetch::Kind::kOneStream:
        ListWhatFollows(tiles, next);
        tiles.prefetcher = &own_prefetcher_;
        KeepPace(tiles, tiles.step_bytes);
        break;
    }
  }

  // About two bytes for each cycle of arithmetic, which one core can get from memory.
  static JAX_EXT_INLINE void KeepToArithmetic(Tiles<T>& tiles) {
    const int64_t sum_bytes = tiles.height * tiles.width * sizeof(T);
    tiles.prefetch_period = PeriodWorth(3, 8 * sum_bytes / 64);
    tiles.prefetch_bytes = tiles.prefetch_period * sum_bytes / 64;
  }

  // Has the tiles, between them, ask for as much as one of them reads.
  JAX_EXT_INLINE void KeepPace(Tiles<T>& tiles, int64_t step_bytes) const {
    if (row_tiles_.count > 1) {
      const int64_t streams = b_.prepared ? tiles.width / kPreparedWidth : 1;
      tiles.prefetch_period = PeriodWorth(8, 8 * streams * step_bytes / row_tiles_.count);
      tiles.prefetch_bytes = CeilDiv(tiles.prefetch_period * step_bytes, row_tiles_.count);
      return;
    }
    // A tile that is alone waits for memory, which a few lines at a time keep evenly busy.
    const int64_t lines = prefetch_.kind == Prefetch::Kind::kOneStream ? 16 : 4;
    tiles.prefetch_period = Max(2, PrefetchPeriod(step_bytes, lines * kCacheLine));
    tiles.prefetch_bytes = tiles.prefetch_period * step_bytes;
  }

  JAX_EXT_INLINE void ListWhatFollows(const Tiles<T>& tiles, const Block& next) {
    own_prefetcher_.Clear();
    // A single tile uses each line once, so it only has to stay a little ahead of itself.
    const int64_t bytes = tiles.depth * tiles.step_bytes;
    const int64_t lead =
        prefetch_.kind == Prefetch::Kind::kOneStream ? kLeadOfOneStream : kLeadBytes;
    const bool is_alone = row_tiles_.count == 1 && bytes > lead;
    if (!next.columns.empty()) {
      const int64_t next_bytes = next.steps.size() * StepBytes(next);
      own_prefetcher_.Add(Address(next), is_alone ? lead : next_bytes);
    }
    if (is_alone) own_prefetcher_.Add(tiles.b + lead, bytes - lead);
  }

  const Strided<const T>& a_;
  const RightOperand<T>& b_;
  const Destination<T>& to_;
  const Prefetch& prefetch_;
  const int64_t group_;
  const RowTiles row_tiles_;
  const int64_t widest_;
  const Range columns_;  // Those of b, rounded out to whole groups.
  const bool widens_;
  Prefetcher own_prefetcher_;
};

}  // namespace

template <class T>
void Multiply(int64_t rows, const Strided<const T>& a, const RightOperand<T>& b,
              const Destination<T>& to, const Prefetch& prefetch) {
  if (rows == 0 || b.columns.empty()) return;
  if (const auto* other =
          b.kernel->substitute ? b.kernel->substitute(rows, b.prepared->format) : nullptr) {
    RightOperand<T> same = b;
    same.kernel = other;
    return Multiply<T>(rows, a, same, to, prefetch);
  }
  if (b.matrices == 1 || rows <= b.kernel->sizes.tallest) {
    return Driver<T>(rows, a, b, to, prefetch).Run();
  }
  // Each matrix takes several tiles, so one run of tiles cannot serve them all.
  RightOperand<T> matrix = b;
  matrix.matrices = 1;
  matrix.matrix_bytes = 0;
  Destination<T> own = to;
  for (int64_t i = 0; i < b.matrices; ++i) {
    matrix.data = b.data + i * b.matrix_bytes;
    own.c.data = to.c.data + i * rows * to.c.row_stride;
    if (to.addend.data) own.addend.data = to.addend.data + i * rows * to.addend.stride;
    Multiply<T>(rows, {a.data + i * rows * a.row_stride, a.row_stride, a.column_stride}, matrix,
                own, prefetch);
  }
}

template decltype(Multiply<float>) Multiply<float>;
template decltype(Multiply<double>) Multiply<double>;

int64_t PanelWidthFor(const TileSizes& sizes, int64_t rows) {
  return sizes.widest[RowTiles(sizes, Max(rows, 1), 0).height - 1] * sizes.group;
}

}  // namespace jax_ext::JAX_EXT_ISA

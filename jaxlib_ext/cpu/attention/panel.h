// A panel is a few query rows that are processed together, one in each lane. Its logits against a
// tile of keys are stored as [key][lane], so that softmax needs no operation across lanes.
#pragma once

#include "jaxlib_ext/cpu/attention/key_bounds.h"
#include "jaxlib_ext/cpu/matmul/multiply.h"
#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {

// Enough rows to repay the reading of a tile of keys, and the adding to its gradients. In
// decoding, enough for the usual number of heads, whose keys lie side by side.
template <class T>
constexpr int kPanelRows = Max(kPanelWidth<T>, 128 / sizeof(T));

// With its logits, a panel's operand stays in a 32 KiB first-level cache at the usual widths.
constexpr int64_t kKeyTile = 64;

// Calls function(tile) for the parts of `keys` between multiples of `size`. A fixed grid keeps
// each row's sums the same however rows are grouped into tasks.
template <class Function>
JAX_EXT_INLINE void EachTile(Range keys, int64_t size, const Function& function) {
  for (int64_t begin = keys.begin; begin < keys.end;) {
    const int64_t end = Min(keys.end, RoundUp(begin + 1, size));
    function(Range{begin, end});
    begin = end;
  }
}

// Lists some positions of some consecutive heads of a (length, heads, width) tensor.
inline void ListRows(Prefetcher& prefetcher, const AttentionProblem& p, const Tensor& tensor,
                     int64_t example, Range positions, Range heads) {
  if (!tensor || positions.empty()) return;
  const Slice slice = tensor.Select(p.batch, example);
  const int64_t head_bytes = tensor.dims[tensor.rank - 1] * SizeOf(tensor.type);
  prefetcher.Add(slice.At(positions.begin, heads.begin), positions.size(), slice.stride[0],
                 heads.size() * head_bytes);
}

inline void ListKeysAndValues(Prefetcher& prefetcher, const AttentionProblem& p, int64_t example,
                              Range keys, Range key_heads) {
  if (p.page_table) return;
  ListRows(prefetcher, p, p.key, example, keys, key_heads);
  ListRows(prefetcher, p, p.value, example, keys, key_heads);
}

// The rows of a batch element are numbered by key head, then position, then head in the group.
// Heads that share keys are thus neighbours, and share the work of reading them.
template <class T>
struct Panel {
  static constexpr int kWidth = kPanelRows<T>;

  int64_t example, rows, vectors;
  int64_t position[kWidth], head[kWidth];
  Range keys[kWidth];  // Each row sees none outside its own.
  Range visible_to_any, visible_to_all;
  int64_t offset;          // From a row's position to its place among the keys.
  int64_t origin[kWidth];  // With ALiBi, what a row's distances count from; see alibi.h.
  Slice bias, mask;
  const int32_t *key_segments, *page_table;
  int32_t segment[kWidth];
  int32_t run_segment[kWidth];  // Without the repeats of neighbouring rows.
  int segment_runs;

  void Assign(const AttentionProblem& p, int64_t batch_index, int64_t first_row, int64_t count) {
    example = batch_index;
    rows = count;
    vectors = VectorsIn<T>(count);
    bias = p.bias.Select(p.batch, example);
    mask = p.mask.Select(p.batch, example);
    const KeyBounds bounds(p, example);
    offset = bounds.offset;
    visible_to_any = {0, 0};
    visible_to_all = {0, p.keys};

    int64_t member = first_row % p.group;
    int64_t at = first_row / p.group % p.queries;
    int64_t key_head = first_row / p.group / p.queries;
    for (int row = 0; row < rows; ++row) {
      position[row] = at;
      head[row] = key_head * p.group + member;
      keys[row] = bounds.KeysOf(at);
      visible_to_any = visible_to_any.Spanning(keys[row]);
      visible_to_all = visible_to_all.Within(keys[row]);
      if (++member == p.group) {
        member = 0;
        ++at;
      }
      if (at == p.queries) {
        at = 0;
        ++key_head;
      }
    }
    page_table = reinterpret_cast<const int32_t*>(p.page_table.Select(p.batch, example).data);
    if (p.key_segments) AssignSegments(p);
    if (p.slopes) Fill(origin, kWidth, int64_t{0});
  }

  // Where a key is in the pool of pages, or -1 if its page is not.
  int64_t Slot(const AttentionProblem& p, int64_t key) const {
    const int64_t page = page_table[key / p.page_size];
    return page < 0 || page >= p.slots / p.page_size ? -1 : page * p.page_size + key % p.page_size;
  }

  // One key head's rows of a key, a value or their gradients. `starts` is for those on many pages.
  StoredRows KeyRows(const AttentionProblem& p, const Slice& slice, int64_t key_head, Range keys,
                     int64_t width, char** starts = nullptr) const {
    const int64_t first = p.page_table ? Slot(p, keys.begin) : keys.begin;
    if (!p.page_table || (first >= 0 && keys.begin % p.page_size + keys.size() <= p.page_size)) {
      return {slice.type, keys.size(), width, slice.At(first, key_head), slice.stride[0]};
    }
    for (int64_t i = 0; i < keys.size(); ++i) {
      const int64_t slot = Slot(p, keys.begin + i);
      starts[i] = slot < 0 ? nullptr : slice.At(slot, key_head);
    }
    return ListedRows(slice.type, keys.size(), width, starts);
  }

  // Each row's element of an (N) tensor, times `scale`.
  void ReadPerHead(const AttentionProblem& p, const Tensor& tensor, T scale, T* values) const {
    const Slice slice = tensor.Select(p.batch, example);
    for (int row = 0; row < kWidth; ++row)
      values[row] = row < rows ? slice.Element<T>(head[row]) * scale : 0;
  }

  // What counting from its origin adds to each of a row's logits.
  T Shift(const AttentionProblem& p, int row) const {
    if (!p.slopes || origin[row] == 0) return 0;
    return p.slopes.Select(p.batch, example).Element<T>(head[row]) * T(origin[row]);
  }

  // Each row's sink, shifted and divided by the gain as its logits are.
  void ReadSinks(const AttentionProblem& p, T* sinks) const {
    ReadPerHead(p, p.sinks, T(1 / p.gain), sinks);
    for (int row = 0; p.slopes && row < rows; ++row) sinks[row] += Shift(p, row) * T(1 / p.gain);
  }

  // The panel's rows of a (T, N, width) tensor. `starts` receives their addresses.
  StoredRows QueryRows(const AttentionProblem& p, const Tensor& tensor, int64_t width,
                       char** starts) const {
    const Slice slice = tensor.Select(p.batch, example);
    for (int row = 0; row < rows; ++row) starts[row] = slice.At(position[row], head[row]);
    return ListedRows(tensor.type, rows, width, starts);
  }

  // Its rows of a slice that broadcasts to (N, T, S): one element wide if keys share it.
  StoredRows PairRows(const Slice& slice, Range tile, char** starts) const {
    for (int row = 0; row < rows; ++row) {
      starts[row] = slice.At(head[row], position[row], tile.begin);
    }
    return ListedRows(slice.type, rows, slice.stride[2] ? tile.size() : 1, starts);
  }

  template <class Function>
  JAX_EXT_INLINE void EachVector(const Function& function) const {
    for (int64_t lane = 0; lane < vectors * kLanes<T>; lane += kLanes<T>) function(lane);
  }

 private:
  void AssignSegments(const AttentionProblem& p) {
    key_segments = reinterpret_cast<const int32_t*>(p.key_segments.Select(p.batch, example).data);
    const Slice ids = p.query_segments.Select(p.batch, example);
    segment_runs = 0;
    for (int row = 0; row < kWidth; ++row) {
      segment[row] = ids.Element<int32_t>(position[Min(row, rows - 1)]);
      if (row == 0 || segment[row] != segment[row - 1]) run_segment[segment_runs++] = segment[row];
    }
  }
};

// Calls function(first, count) for the fewest panels that cover `rows`. The strips in which they
// are multiplied get even shares of the vectors, if `evenly`. Otherwise panels lie on a fixed grid.
template <class T, class Function>
JAX_EXT_INLINE void EachPanel(int64_t rows, bool evenly, const Function& function) {
  for (int64_t first = 0; first < rows;) {
    const int64_t vectors = VectorsIn<T>(rows - first), strips = CeilDiv(vectors, kPanelVectors);
    const int64_t taken = CeilDiv(vectors * (kPanelRows<T> / kPanelWidth<T>), strips);
    const int64_t count = Min(rows - first, evenly ? taken * kLanes<T> : kPanelRows<T>);
    function(first, count);
    first += count;
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

// A panel is a few query rows that are processed together, one in each lane. Its logits against a
// tile of keys are stored as [key][lane], so that softmax needs no operation across lanes.
#pragma once

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {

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

// One key head's rows of a key, a value or their gradients.
inline StoredRows KeyRows(const Slice& slice, int64_t key_head, Range keys, int64_t width) {
  return {slice.type, keys.size(), width, slice.At(keys.begin, key_head), slice.stride[0]};
}

// The rows of a batch element are numbered by key head, then position, then head in the group.
// Heads that share keys are thus neighbours, and share the work of reading them.
template <class T>
struct Panel {
  static constexpr int kWidth = kPanelWidth<T>;

  int64_t example, rows, vectors;
  int64_t position[kWidth], head[kWidth];
  Range keys[kWidth];  // What the window and the lengths leave to each row.
  Range seen_by_any, seen_by_all;
  Slice bias, mask;

  void Assign(const AttentionProblem& p, int64_t batch_index, int64_t first_row, int64_t count) {
    example = batch_index, rows = count, vectors = VectorsIn<T>(count);
    bias = p.bias.Select(p.batch, example);
    mask = p.mask.Select(p.batch, example);
    const int64_t query_length = Number(p, p.query_lengths, p.queries);
    const Range valid{0, Min(p.keys, Number(p, p.key_lengths, p.keys))};
    const int64_t left = Clamp(Number(p, p.left_windows, p.left_window), 0, p.left_window);
    const int64_t right = Clamp(Number(p, p.right_windows, p.right_window), 0, p.right_window);
    seen_by_any = {0, 0}, seen_by_all = valid;

    int64_t member = first_row % p.group;
    int64_t at = first_row / p.group % p.queries;
    int64_t key_head = first_row / p.group / p.queries;
    for (int row = 0; row < rows; ++row) {
      position[row] = at, head[row] = key_head * p.group + member;
      keys[row] = valid.Within({at - left, at + right + 1});
      if (at >= query_length) keys[row] = {0, 0};
      seen_by_any = seen_by_any.Spanning(keys[row]);
      seen_by_all = seen_by_all.Within(keys[row]);
      if (++member == p.group) member = 0, ++at;
      if (at == p.queries) at = 0, ++key_head;
    }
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
  int64_t Number(const AttentionProblem& p, const Tensor& tensor, int64_t fallback) const {
    return tensor ? tensor.Select(p.batch, example).Element<int32_t>() : fallback;
  }
};

// Calls function(first, count) for the fewest panels that cover `rows`, with even shares of
// vectors.
template <class T, class Function>
JAX_EXT_INLINE void EachPanel(int64_t rows, const Function& function) {
  for (int64_t first = 0; first < rows;) {
    const int64_t vectors = VectorsIn<T>(rows - first);
    const int64_t count =
        Min(rows - first, CeilDiv(vectors, CeilDiv(vectors, kPanelVectors)) * kLanes<T>);
    function(first, count);
    first += count;
  }
}

}  // namespace jax_ext::JAX_EXT_ISA

#include "jaxlib_ext/cpu/rnn/sequences.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace jax_ext {

Sequences::Sequences(const RnnProblem& p, Range examples, bool first_use)
    : count(examples.size() * p.rows),
      first_use(first_use),
      p_(p),
      examples_(examples),
      order_(count),
      lengths_(count, p.steps) {
  const int64_t part_count = p.StateCount() * kParts;
  parts_.reserve(4 * part_count);
  for (const StoredPart* parts : {p.parts, p.d_parts, p.scales, p.zero_points}) {
    for (const StoredPart* part = parts; part < parts + part_count; ++part) {
      Slice& slice = parts_.emplace_back(part->tensor.Select(p.batch, examples.begin));
      if (slice.data) slice.data += part->offset * SizeOf(slice.type);
    }
  }
  weights_ = parts_.data();
  std::iota(order_.begin(), order_.end(), 0);
  if (p.lengths) {
    std::vector<int64_t> given(count);
    for (int64_t i = 0; i < count; ++i) {
      const Slice lengths = p.lengths.Select(p.batch, examples.begin + i / p.rows);
      given[i] = Clamp(lengths.Element<int32_t>(i % p.rows), 0, p.steps);
    }
    std::stable_sort(order_.begin(), order_.end(),
                     [&](auto a, auto b) { return given[a] > given[b]; });
    for (int64_t rank = 0; rank < count; ++rank) lengths_[rank] = given[order_[rank]];
  }
  longest = count ? lengths_[0] : 0;
  first_tokens_.resize(longest + 1);
  for (int64_t time = 0, running = count; time < longest; ++time) {
    while (lengths_[running - 1] <= time) --running;
    first_tokens_[time + 1] = first_tokens_[time] + running;
  }
  tokens = first_tokens_[longest];
  length = lengths_.data();
  first_token = first_tokens_.data();
  resets_ = Steps(p.resets);
}

Sequences::~Sequences() = default;

char** Sequences::NewTable() {
  // Short tables share an allocation, since a single step cannot repay one for each series.
  constexpr int64_t kLeastEntries = 64;
  if (spare_entries_ < count || tables_.empty()) {
    spare_entries_ = Max(count, kLeastEntries);
    tables_.emplace_back(new char*[spare_entries_]);
  }
  spare_entries_ -= count;
  return tables_.back().get() + spare_entries_;
}

Series Sequences::Of(const Tensor& tensor, int row_axis, int index_axis) {
  if (!tensor) return {};
  char** starts = NewTable();
  Slice slice;
  Range rows{0, 0};  // Those of `slice`. Finding one costs more than a small step does.
  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t row = order_[rank];
    if (row < rows.begin || row >= rows.end) {
      const int64_t example = row / p_.rows;
      slice = tensor.Select(p_.batch, examples_.begin + example);
      rows = {example * p_.rows, (example + 1) * p_.rows};
    }
    starts[rank] = slice.data + (row - rows.begin) * slice.stride[row_axis];
  }
  return {starts, tensor.type, slice.stride[index_axis]};
}

Series Sequences::Over(void* memory, int64_t width) {
  char** starts = NewTable();
  const int64_t stride = width * SizeOf(p_.compute);
  for (int64_t rank = 0, token = 0; rank < count; token += length[rank++]) {
    starts[rank] = static_cast<char*>(memory) + token * stride;
  }
  return {starts, p_.compute, stride};
}

void Sequences::ListTokens(const Series& series, char** addresses) const {
  for (int64_t time = 0; time < longest; ++time) {
    const int64_t running = Running({0, count}, time).end;
    for (int64_t rank = 0; rank < running; ++rank) *addresses++ = series.At(rank, time);
  }
}

void Sequences::ZeroPadding(const Series& series, int64_t share, int64_t shares,
                            int64_t width) const {
  if (!series || width == 0) return;
  for (int64_t rank = share; rank < count; rank += shares) {
    for (int64_t time = length[rank]; time < p_.steps; ++time) {
      std::memset(series.At(rank, time), 0, width * SizeOf(series.type));
    }
  }
}

}  // namespace jax_ext

// The sequences that share one set of weights, longest first, so that those still running at any
// time are a prefix. A token is one step of one sequence; tokens are numbered by time, then rank.
#pragma once

#include <memory>
#include <vector>

#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext {

// A vector for each sequence and index, which is a time or, in a state, a layer and direction.
struct Series {
  char* const* starts = nullptr;  // Null if the tensor is absent.
  Type type = Type::kFloat32;
  int64_t stride_bytes = 0, offset_bytes = 0;

  explicit operator bool() const { return starts; }
  char* At(int64_t rank, int64_t index) const {
    return starts[rank] + index * stride_bytes + offset_bytes;
  }
  Series From(int64_t column) const {
    return {starts, type, stride_bytes, offset_bytes + column * SizeOf(type)};
  }
};

class Sequences {
 public:
  // Takes all rows of a range of batch elements. `first_use` says that no earlier range has added
  // to its part of the weights' gradient.
  Sequences(const RnnProblem& problem, Range examples, bool first_use);
  ~Sequences();

  // Of a (B, T, ...) tensor, and of an (L D, B, ...) one.
  Series Steps(const Tensor& tensor) { return Of(tensor, 0, 1); }
  Series States(const Tensor& tensor) { return Of(tensor, 1, 0); }
  // Lays a series over `tokens` vectors of `width` elements of the type computed in.
  Series Over(void* memory, int64_t width);
  // Lists the address of each token's vector.
  void ListTokens(const Series& series, char** addresses) const;
  // Zeroes `width` elements of each step past the end of one share of the sequences. The shares
  // take turns, because the shortest sequences have most of the padding.
  void ZeroPadding(const Series& series, int64_t share, int64_t shares, int64_t width) const;

  // The kParts parameters of a layer and direction. Those that are absent have no data.
  const Slice* Weights(int64_t layer, int64_t direction) const {
    return weights_ + (layer * p_.directions + direction) * kParts;
  }
  const Slice* Gradients(int64_t layer, int64_t direction) const {
    return Weights(p_.layers + layer, direction);
  }

  const Slice* Scales(int64_t layer, int64_t direction) const {
    return Weights(2 * p_.layers + layer, direction);
  }
  const Slice* ZeroPoints(int64_t layer, int64_t direction) const {
    return Weights(3 * p_.layers + layer, direction);
  }

  // Whether a sequence starts afresh at a time, when run in the given direction.
  bool IsReset(int64_t rank, int64_t time, bool backward) const {
    return resets_ && time + backward < length[rank] && *resets_.At(rank, time + backward);
  }
  Range Running(Range ranks, int64_t time) const {
    return {ranks.begin, Clamp(first_token[time + 1] - first_token[time], ranks.begin, ranks.end)};
  }

  int64_t count, longest, tokens;
  const int64_t* length;       // By rank.
  const int64_t* first_token;  // By time, up to and including `longest`.
  bool first_use;

 private:
  char** NewTable();  // With an entry for each sequence.
  Series Of(const Tensor& tensor, int row_axis, int index_axis);

  const RnnProblem& p_;
  Range examples_;
  std::vector<int64_t> order_, lengths_, first_tokens_;
  std::vector<std::unique_ptr<char*[]>> tables_;
  int64_t spare_entries_ = 0;  // At the start of the last allocation.
  std::vector<Slice> parts_;
  const Slice* weights_;
  Series resets_;
};

}  // namespace jax_ext

// A dense layer on prepared weights: y = x W + bias.
//
// x and y are row-major, and W is in the panels of ffi/prepared.h. A task multiplies a block of
// rows by a block of columns over the whole depth, so no two tasks add to the same element.
#include <new>

#include "jaxlib_ext/cpu/dense/kernels.h"
#include "jaxlib_ext/cpu/matmul/pack.h"
#include "jaxlib_ext/cpu/matmul/prepared.h"
#include "jaxlib_ext/cpu/runtime/cache.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Whole tiles, for any instruction set.
constexpr int64_t kRowGrain = 24, kColumnGrain = 4 * kPreparedWidth;
constexpr int64_t kFewestRows = 48, kMostRows = 384;
// In products with one row: what it costs to read the weights.
constexpr int64_t kReading = 6;
constexpr int64_t kWriting = 8;  // The same for an output, in steps of depth.
constexpr int64_t kTasksPerWorker = 4;
constexpr int64_t kBufferFloats = kMostRows * kColumnGrain;

// The block of rows that a worker packed last, which its next task may need too.
struct alignas(64) Held {
  int64_t block = -1;
  PreparedProduct product;
};

Prefetch::Kind PrefetchFor(const DenseProblem& p) {
  if (p.rows > 1) return Prefetch::Kind::kNextBlock;
  // An integer sum needs no others to hide its latency, since each run starts afresh. With AVX2,
  // though, several streams were measured to read memory faster than one.
  if (p.format.rounds && sizeof(Vector<float>) == kCacheLine) return Prefetch::Kind::kOneStream;
  // One row in float32 does nothing but read, which the processor foresees by itself.
  return p.format.type == Type::kFloat32 ? Prefetch::Kind::kNothing : Prefetch::Kind::kNextBlock;
}

// For results in 16 bits: some columns at a time go through `buffer`, which has kBufferFloats.
void MultiplyAndRound(const PreparedProduct& product, PreparedColumns part, const StoredRows& y,
                      float* buffer) {
  const Range columns = part.columns;
  const float* const bias = part.bias;
  const int64_t widest = kBufferFloats / y.count / kColumnGrain * kColumnGrain;
  for (int64_t first = columns.begin; first < columns.end; first += widest) {
    part.columns = {first, Min(first + widest, columns.end)};
    part.c = {buffer, widest};
    part.bias = bias ? bias + (first - columns.begin) : nullptr;
    product.Multiply(part);
    Pack<float>::CopyBack({buffer, widest}, y.Block({0, y.count}, part.columns),
                          Update::kOverwrite);
  }
}

void Forward(const DenseProblem& p, const Team& team) {
  const int64_t most_down = CeilDiv(p.rows, kRowGrain),
                most_across = CeilDiv(p.outputs, kColumnGrain);
  const double work = 1.0 * p.batch.size * (p.rows + kReading) * (p.inputs + kWriting) * p.outputs;
  const int workers = team.WorkersFor(work, p.batch.size * most_down * most_across);
  // A few rows wait for memory, where each task has to start its streams again.
  const int64_t for_each = p.rows <= kReading ? kTasksPerWorker / 2 : kTasksPerWorker;
  const int64_t wanted = workers > 1 ? CeilDiv(for_each * workers, p.batch.size) : 1;
  // A block's rows stay in the core's cache while the weights stream past them.
  const int64_t row_bytes = Max(p.inputs, 1) * (p.format.rounds ? 1 : sizeof(float));
  const int64_t fitting = CoreCacheBytes() / 4 / row_bytes;
  int64_t down = CeilDiv(p.rows, Clamp(fitting, kFewestRows, kMostRows)), across = 1;
  // Each cut makes the other operand be read again, so it goes through the longer side.
  while (down * across < wanted && (down < most_down || across < most_across)) {
    const bool tall = down < most_down && p.rows / down > p.outputs / across;
    if (tall || across == most_across) {
      down = Min(2 * down, most_down);
    } else {
      across = Min(2 * across, most_across);
    }
  }

  const int64_t most_rows = RoundUp(CeilDiv(p.rows, down), kRowGrain);
  const int64_t floats =
      PreparedProduct::Scratch(p.format, Min(most_rows, p.rows), p.inputs, p.x.type);
  const int64_t buffer_floats = p.y.type == Type::kFloat32 ? 0 : kBufferFloats;
  const Scratch scratch(workers, sizeof(Held) + (buffer_floats + floats) * sizeof(float));
  for (int worker = 0; worker < workers; ++worker) new (scratch.Share(worker)) Held;

  team.Run(workers, 1, p.batch.size * down * across, [&](int worker, int64_t, int64_t task) {
    const auto select = [&](const Tensor& tensor) {
      return tensor.Select(p.batch, task / across / down);
    };
    const Range rows = Share(p.rows, down, task / across % down, kRowGrain);
    const auto own_rows = [&](const Tensor& tensor, int64_t width) {
      const int64_t stride = width * SizeOf(tensor.type);
      return StoredRows{tensor.type, rows.size(), width, select(tensor).data + rows.begin * stride,
                        stride};
    };
    if (rows.empty()) return;
    Held& held = *reinterpret_cast<Held*>(scratch.Share(worker));
    float* const buffer = reinterpret_cast<float*>(&held + 1);
    if (held.block != task / across) {
      const PreparedMatrix weights{p.format, p.inputs, select(p.panels).data, select(p.scales),
                                   reinterpret_cast<const uint8_t*>(select(p.zero_points).data)};
      held = {task / across, {own_rows(p.x, p.inputs), p.x.type, weights, buffer + buffer_floats}};
    }
    PreparedColumns part{Share(p.outputs, across, task % across, kColumnGrain)};
    if (p.bias) part.bias = reinterpret_cast<float*>(select(p.bias).data) + part.columns.begin;
    part.prefetch = PrefetchFor(p);
    const StoredRows y = own_rows(p.y, p.outputs);
    if (buffer_floats > 0) return MultiplyAndRound(held.product, part, y, buffer);
    part.c = {reinterpret_cast<float*>(y.first) + part.columns.begin, p.outputs};
    held.product.Multiply(part);
  });
}

}  // namespace

JAX_EXT_DEFINE_FLOAT_KERNEL(DenseForward, Forward)

}  // namespace jax_ext::JAX_EXT_ISA

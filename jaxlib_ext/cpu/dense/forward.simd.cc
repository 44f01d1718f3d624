// A dense layer on prepared weights: y = x W + bias.
//
// x and y are row-major, and W is in the panels of ffi/prepared.h. A task multiplies a block of
// rows by a block of columns over the whole depth, so no two tasks add to the same element.
#include <new>

#include "jaxlib_ext/cpu/dense/kernels.h"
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

// The block of rows that a worker packed last, which its next task may need too.
struct alignas(64) Held {
  int64_t block = -1;
  PreparedProduct product;
};

void Forward(const DenseProblem& p, const Team& team) {
  const int64_t most_down = CeilDiv(p.rows, kRowGrain),
                most_across = CeilDiv(p.outputs, kColumnGrain);
  const double work = 1.0 * p.batch.size * (p.rows + kReading) * (p.inputs + kWriting) * p.outputs;
  const int workers = team.WorkersFor(work, p.batch.size * most_down * most_across);
  const int64_t wanted = workers > 1 ? CeilDiv(kTasksPerWorker * workers, p.batch.size) : 1;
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

  // One row in float32 does nothing but read, which the processor foresees by itself.
  const bool prefetches = p.rows > 1 || p.format.type != Type::kFloat32;
  const int64_t most_rows = RoundUp(CeilDiv(p.rows, down), kRowGrain);
  const int64_t floats =
      PreparedProduct::Scratch(p.format, Min(most_rows, p.rows), p.inputs, p.x.type);
  const Scratch scratch(workers, sizeof(Held) + floats * sizeof(float));
  for (int worker = 0; worker < workers; ++worker) new (scratch.Share(worker)) Held;

  team.Run(workers, 1, p.batch.size * down * across, [&](int worker, int64_t, int64_t task) {
    const auto select = [&](const Tensor& tensor) {
      return tensor.Select(p.batch, task / across / down);
    };
    const auto floats = [&](const Tensor& tensor) {
      return reinterpret_cast<float*>(select(tensor).data);
    };
    const Range rows = Share(p.rows, down, task / across % down, kRowGrain);
    const Range columns = Share(p.outputs, across, task % across, kColumnGrain);
    Held& held = *reinterpret_cast<Held*>(scratch.Share(worker));
    if (held.block != task / across) {
      const int64_t stride = p.inputs * SizeOf(p.x.type);
      const StoredRows x{p.x.type, rows.size(), p.inputs, select(p.x).data + rows.begin * stride,
                         stride};
      const PreparedMatrix weights{p.format, p.inputs, select(p.panels).data, select(p.scales),
                                   reinterpret_cast<const uint8_t*>(select(p.zero_points).data)};
      held = {task / across, {x, p.x.type, weights, reinterpret_cast<float*>(&held + 1)}};
    }
    held.product.Multiply({columns,
                           {floats(p.y) + rows.begin * p.outputs + columns.begin, p.outputs},
                           p.bias ? floats(p.bias) + columns.begin : nullptr,
                           prefetches});
  });
}

}  // namespace

JAX_EXT_DEFINE_FLOAT_KERNEL(DenseForward, Forward)

}  // namespace jax_ext::JAX_EXT_ISA

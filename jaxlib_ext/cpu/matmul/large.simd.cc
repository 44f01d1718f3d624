// A task owns a block of the result, which stays in the second-level cache. For one slab of depth
// at a time, it packs b as panels, copies a to padded rows, and adds their product to the block.
#include "jaxlib_ext/cpu/matmul/large.h"

#include "jaxlib_ext/cpu/matmul/panels.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

constexpr int64_t kRowGrain = 48, kMaxRows = 384, kMaxRowBytes = 1280, kSlabDepth = 128;
constexpr int64_t kTasksPerWorker = 4;

struct Blocking {
  int64_t rows, columns;  // The most in a block.

  int64_t Down(const LargeProduct& product) const { return CeilDiv(product.c.count, rows); }
  int64_t Across(const LargeProduct& product) const { return CeilDiv(product.c.width, columns); }
  int64_t Tasks(const LargeProduct* products, int count) const {
    int64_t tasks = 0;
    for (int i = 0; i < count; ++i) tasks += Down(products[i]) * Across(products[i]);
    return tasks;
  }
};

template <class T>
class Block {
 public:
  Block(Arena& arena, const Blocking& blocking)
      : a_(arena.Take<T>(Skewed<T>(blocking.rows), Skewed<T>(kSlabDepth))),
        b_(arena.Take<T>(kSlabDepth, blocking.columns)),
        c_(arena.Take<T>(blocking.rows, Skewed<T>(blocking.columns))) {}

  void Run(const LargeProduct& product, const PanelFormat<T>& format, Range rows,
           Range columns) const {
    const int64_t depth = product.b.count, slabs = Max(1, CeilDiv(format.Words(depth), kSlabDepth));
    const Rows<T> sums{c_, Skewed<T>(columns.size())};
    for (int64_t slab = 0; slab < slabs; ++slab) {
      const Range steps = Share(depth, slabs, slab, format.packing->steps_in_word);
      const Panels<T> b(format, b_, steps.size(), columns.size());
      b.Fill(product.b.Block(steps, columns), {0, b.count()});
      const StoredRows a =
          product.transpose_a ? product.a.Block(steps, rows) : product.a.Block(rows, steps);
      const int64_t stride = Skewed<T>(product.transpose_a ? a.width : format.Words(a.width));
      (product.transpose_a ? format.packing->pack_steps : format.packing->pack_a)(a, {a_, stride});
      b.MultiplyInto(
          rows.size(),
          product.transpose_a ? Strided<const T>{a_, 1, stride} : Strided<const T>{a_, stride},
          {{sums.data, sums.stride}, slab == 0 ? Update::kOverwrite : Update::kAdd});
    }
    Pack<T>::CopyBack({sums.data, sums.stride}, product.c.Block(rows, columns), product.update);
  }

 private:
  T *a_, *b_, *c_;
};

}  // namespace

template <class T>
void MultiplyLarge(const LargeProduct* products, int count, const Team& team, Type precision) {
  const PanelFormat<T> format(kMaxRows, precision, precision);
  double work = 0;
  for (int i = 0; i < count; ++i) {
    work += static_cast<double>(products[i].c.count) * products[i].c.width * products[i].b.count;
  }
  Blocking blocking{kRowGrain, kMaxRowBytes / sizeof(T)};
  const int workers = team.WorkersFor(work, blocking.Tasks(products, count));
  const int64_t enough = workers > 1 ? kTasksPerWorker * workers : 0;
  blocking.rows = kMaxRows;
  while (blocking.rows > kRowGrain && blocking.Tasks(products, count) < enough) blocking.rows /= 2;

  const Workspaces<Block<T>, Blocking> blocks(workers, blocking);
  team.Run(workers, 1, blocking.Tasks(products, count), [&](int worker, int64_t, int64_t task) {
    const LargeProduct* product = products;
    while (task >= blocking.Tasks(product, 1)) task -= blocking.Tasks(product++, 1);
    const int64_t across = blocking.Across(*product);
    blocks[worker].Run(*product, format,
                       Share(product->c.count, blocking.Down(*product), task / across, kTileRows),
                       Share(product->c.width, across, task % across, kLanes<T>));
  });
}

template void MultiplyLarge<float>(const LargeProduct*, int, const Team&, Type);
template void MultiplyLarge<double>(const LargeProduct*, int, const Team&, Type);

}  // namespace jax_ext::JAX_EXT_ISA

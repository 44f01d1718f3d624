// A matrix b that is used many times, packed as panels that a microkernel reads straight through.
// A panel is a few columns at every step of depth, row-major. The panels lie one after another.
#pragma once

#include "jaxlib_ext/cpu/matmul/multiply.h"
#include "jaxlib_ext/cpu/matmul/pack.h"
#include "jaxlib_ext/cpu/runtime/cache.h"

namespace jax_ext::JAX_EXT_ISA {

// Deeper blocks would leave the second-level cache, and their sums would be less accurate.
constexpr int64_t kMaxDepth = 768;
constexpr int64_t DepthBlock(int64_t depth) {
  return depth <= kMaxDepth ? depth : CeilDiv(depth, CeilDiv(depth, kMaxDepth));
}

// The size of b, in cores' caches, beyond which products with several rows gain by prefetching it
// again and again. Narrow vectors read so slowly that the processor keeps up from the shared cache.
constexpr double kCachesToPrefetch = sizeof(Vector<float>) < kCacheLine ? 16 : 0.5;

// The microkernel and the panels' width that suit products with about `rows` rows.
template <class T>
struct PanelFormat {
  static constexpr int64_t kWidest = 8 * kLanes<T>;

  // Each type is the narrowest that holds an operand's values, or that they may be rounded to.
  explicit PanelFormat(int64_t rows, Type a_type = kTypeOf<T>, Type b_type = kTypeOf<T>)
      : kernel(&FindMicrokernel<T>(Layout::kPacked, b_type, a_type)),
        packing(&kernel->packing),
        bits{BitsOf(a_type), BitsOf(b_type)} {
    // A b of one piece is cheap enough to ready for AMX in every product.
    if (!PacksA() && b_type == Type::kBfloat16) kernel = &PaddedKernel<T>();
    width = Min(PanelWidthFor(kernel->sizes, rows), kWidest);
  }

  // If not, a is plain rows of T.
  bool PacksA() const { return packing->steps_in_word > 1; }
  int64_t Words(int64_t depth) const {
    return PacksA() ? CeilDiv(depth, packing->steps_in_word) : depth;
  }

  const Microkernel<T>* kernel;
  const Packing<T>* packing;
  SignificantBits bits;
  int64_t width;
};

template <class T>
class Panels {
 public:
  // A view of up to depth * Padded<T>(width) elements.
  Panels(const PanelFormat<T>& format, T* data, int64_t depth, int64_t width)
      : packing_(format.packing),
        data_(data),
        depth_(depth),
        b_{format.kernel,
           reinterpret_cast<char*>(data),
           format.Words(depth),
           {0, Padded<T>(width)}} {
    b_.bits = format.bits;
    b_.column_bytes = b_.depth * sizeof(T);
    b_.step_bytes = sizeof(T);
    b_.panel_width = format.width;
    b_.depth_block = DepthBlock(b_.depth);
  }

  int64_t depth() const { return depth_; }
  int64_t count() const { return CeilDiv(b_.columns.end, b_.panel_width); }

  Range Columns(int64_t panel) const { return {panel == 0 ? 0 : EndOf(panel - 1), EndOf(panel)}; }
  Rows<T> Panel(Range columns) const { return {data_ + columns.begin * b_.depth, columns.size()}; }

  // Fills the panels in `which` from a matrix with a row for each step of depth.
  void Fill(StoredRows from, Range which) const {
    // A few rows at a time: the processor prefetches only so many streams.
    constexpr int64_t kStreams = 16;
    for (int64_t first = 0; first < depth_; first += kStreams) {
      const Range rows{first, Min(depth_, first + kStreams)};
      for (int64_t panel = which.begin; panel < which.end; ++panel) {
        const Range columns = Columns(panel);
        const Rows<T> to = Panel(columns);
        packing_->pack_steps(from.Block(rows, columns.Within({0, from.width})),
                             {to.data + first / packing_->steps_in_word * to.stride, to.stride});
      }
    }
  }

  // Fills one panel from a matrix with a row for each of its columns.
  void FillTransposed(StoredRows from, Range columns) const {
    packing_->pack_b(from, Panel(columns), 1);
  }

  // Gives plain rows of a the form that MultiplyInto takes. If the format packs them, `scratch`
  // needs Skewed<T>(depth()) elements for each.
  Strided<const T> Left(int64_t rows, Rows<const T> a, T* scratch) const {
    if (packing_->steps_in_word == 1) return {a.data, a.stride};
    const Rows<T> packed{scratch, Skewed<T>(b_.depth)};
    packing_->pack_a(AsStored(a, rows, depth_), packed);
    return {packed.data, packed.stride};
  }

  // c = a times this, or c += that.
  void MultiplyInto(int64_t rows, const Strided<const T>& a, const Destination<T>& to) const {
    // Hints cost more than they save if a tile must give several in each step.
    const int64_t step_bytes = b_.panel_width * sizeof(T);
    const bool few_hints = rows > 3 && step_bytes < 2 * kCacheLine * CeilDiv(rows, kTileRows);
    const bool prefetches =
        few_hints && b_.columns.end * b_.column_bytes > kCachesToPrefetch * CoreCacheBytes();
    Multiply<T>(rows, a, b_, to, prefetches ? Prefetch::NextBlock() : Prefetch{});
  }

 private:
  // All but the last two panels have the full width.
  int64_t EndOf(int64_t panel) const {
    const int64_t before = panel * b_.panel_width;
    return before + NextPanelWidth(b_.columns.end - before, b_.panel_width, kLanes<T>);
  }

  const Packing<T>* packing_;
  T* data_;
  int64_t depth_;
  RightOperand<T> b_;
};

}  // namespace jax_ext::JAX_EXT_ISA

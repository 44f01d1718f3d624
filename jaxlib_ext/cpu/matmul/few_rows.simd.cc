#include "jaxlib_ext/cpu/matmul/few_rows.h"

#include "jaxlib_ext/cpu/simd/shuffle.h"
#include "jaxlib_ext/cpu/simd/storage.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Calls function(format, height, first, ahead) for groups of 4, 2 and 1 rows. The height is a
// constant.
template <class T, class Function>
JAX_EXT_INLINE void EachGroup(int64_t rows, const StoredRows& b, Lookahead* ahead,
                              const Function& function) {
  WithFormat<T>(b.type, [&](auto format) {
    for (int64_t first = 0; first < rows;) {
      WithConstant<(kLanes<T> >= 4 ? 3 : 2)>(
          rows - first >= 4 ? 3 : Min(rows - first, 2), [&](auto order) {
            constexpr int kHeight = 1 << (order() - 1);
            Lookahead following(b.first, b.stride_bytes, b.width * SizeOf(b.type));
            following.SkipRows(kLanes<T> / kHeight);
            function(format, std::integral_constant<int, kHeight>{}, first,
                     ahead && first == 0 ? *ahead : following);
            first += kHeight;
          });
    }
  });
}

// Height rows of `a` against as many rows of b as make one vector of results.
template <int Height, class Format, class T>
void DotProducts(Format format, Rows<const T> a, const StoredRows& b, T* c, int64_t c_row_stride,
                 int64_t c_column_stride, Lookahead& lookahead) {
  Lookahead ahead = lookahead;  // A copy stays in registers.
  constexpr int kOthers = kLanes<T> / Height;
  const int64_t count = b.count, width = b.width;
  for (int64_t first = 0; first < count; first += kOthers) {
    const char* others[kOthers];
    JAX_EXT_UNROLL
    for (int j = 0; j < kOthers; ++j)
      others[j] = b.first + Min(first + j, count - 1) * b.stride_bytes;
    Vector<T> sums[kLanes<T>];
    JAX_EXT_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) sums[i] = Vector<T>{};
    EachVector<T>(width, [&](int64_t at, int64_t end) __attribute__((always_inline)) {
      ahead.Advance<kOthers * sizeof(typename Format::Raw)>();
      JAX_EXT_UNROLL
      for (int j = 0; j < kOthers; ++j) {
        const Vector<T> other = Read(format, others[j], at, end);
        JAX_EXT_UNROLL
        for (int i = 0; i < Height; ++i) {
          Vector<T>& sum = sums[j * Height + i];
          sum = MultiplyAdd(Load(a.data + i * a.stride + at), other, sum);
        }
      }
    });
    T totals[kLanes<T>];
    Store(totals, SumEach<T>(sums));
    for (int64_t j = 0; j < Min(kOthers, count - first); ++j) {
      JAX_EXT_UNROLL
      for (int i = 0; i < Height; ++i) {
        c[i * c_row_stride + (first + j) * c_column_stride] = totals[j * Height + i];
      }
    }
  }
  lookahead = ahead;
}

// Height rows of c, in Width vectors from `column` on, of which the last stops at `end`.
template <int Height, int Width, class Format, class T>
JAX_EXT_INLINE void AddWeightedRows(Format format, Scalars<T> a, const StoredRows& b, Rows<T> c,
                                    int64_t column, int64_t end, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  Vector<T> sums[Height * Width];
  JAX_EXT_UNROLL
  for (int i = 0; i < Height * Width; ++i) sums[i] = Vector<T>{};
  const char* row = b.first;
  for (int64_t left = b.count; left > 0; --left, row += b.stride_bytes, a.data += a.column_stride) {
    ahead.Advance<Width * sizeof(typename Format::Raw)>();
    JAX_EXT_UNROLL
    for (int j = 0; j < Width; ++j) {
      const Vector<T> value = Read(format, row, column + j * kLanes<T>, end);
      JAX_EXT_UNROLL
      for (int i = 0; i < Height; ++i) {
        sums[i * Width + j] =
            MultiplyAdd(Splat(a.data[i * a.row_stride]), value, sums[i * Width + j]);
      }
    }
  }
  JAX_EXT_UNROLL
  for (int i = 0; i < Height * Width; ++i) {
    T* total = c.data + i / Width * c.stride + column + i % Width * kLanes<T>;
    Store(total, Load(total) + sums[i]);
  }
  lookahead = ahead;
}

// From `column` on, in the widest strips that fit.
template <int Height, int Width, class Format, class T>
void AddStrips(Format format, Scalars<T> a, const StoredRows& b, Rows<T> c, int64_t column,
               Lookahead& ahead) {
  for (constexpr int64_t kStrip = Width * kLanes<T>; column + kStrip <= b.width; column += kStrip) {
    AddWeightedRows<Height, Width>(format, a, b, c, column, column + kStrip, ahead);
  }
  if (column == b.width) return;
  if constexpr (Width > 1) {
    AddStrips<Height, Width / 2>(format, a, b, c, column, ahead);
  } else {
    AddWeightedRows<Height, 1>(format, a, b, c, column, b.width, ahead);
  }
}

}  // namespace

template <class T>
void FewRows<T>::MultiplyTransposed(int64_t rows, Rows<const T> a, const StoredRows& b, T* c,
                                    int64_t c_row_stride, int64_t c_column_stride,
                                    Lookahead* ahead) {
  EachGroup<T>(rows, b, ahead, [&](auto format, auto height, int64_t first, Lookahead& next) {
    DotProducts<height()>(format, Rows<const T>{a.data + first * a.stride, a.stride}, b,
                          c + first * c_row_stride, c_row_stride, c_column_stride, next);
  });
}

template <class T>
void FewRows<T>::MultiplyAdd(int64_t rows, const Scalars<T>& a, const StoredRows& b, Rows<T> c,
                             Lookahead* ahead) {
  EachGroup<T>(rows, b, ahead, [&](auto format, auto height, int64_t first, Lookahead& next) {
    constexpr int kWidth = Min(8, kRegisters / 2 / height());
    AddStrips<height(), kWidth>(
        format, Scalars<T>{a.data + first * a.row_stride, a.row_stride, a.column_stride}, b,
        Rows<T>{c.data + first * c.stride, c.stride}, 0, next);
  });
}

template struct FewRows<float>;
template struct FewRows<double>;

}  // namespace jax_ext::JAX_EXT_ISA

// Elementary functions of vectors. NaN in gives NaN out.
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr double kLog2E = 1.4426950408889634;

JAX_EXT_INLINE float Log(float x) { return __builtin_logf(x); }
JAX_EXT_INLINE double Log(double x) { return __builtin_log(x); }

// The coefficients of (2^x - 1) / x for |x| <= 1/2, lowest power first.
template <class T>
struct Exp2Series;
template <>
struct Exp2Series<float> {  // A minimax fit, with a relative error of 7.5e-9.
  static constexpr int kCount = 6;
  float terms[kCount] = {0.6931471824645996f,   0.24022649228572845f,   0.05550358444452286f,
                         0.009618442505598068f, 0.0013390366220846772f, 0.00015337580407503992f};
};
template <>
struct Exp2Series<double> {  // Taylor's, with a relative error of 1.2e-17.
  static constexpr int kCount = 13;
  double terms[kCount] = {0.6931471805599453};
  constexpr Exp2Series() {
    for (int i = 1; i < kCount; ++i) terms[i] = terms[i - 1] * terms[0] / (i + 1);
  }
};

// A minimax fit with a relative error of 1.1e-7, which is less than the rounding of a softmax's
// logits causes. With one more term dropped, it would be 2.8e-6.
struct SoftmaxSeries {
  static constexpr int kCount = 5;
  float terms[kCount] = {0.6931470036506653f, 0.24022242426872253f, 0.05550733581185341f,
                         0.009671512991189957f, 0.001326472731307149f};
};

template <class Series, class V>
JAX_EXT_INLINE V Evaluate(V x) {
  constexpr Series kSeries{};
  V sum = Splat(kSeries.terms[Series::kCount - 1]);
  JAX_EXT_UNROLL
  for (int i = Series::kCount - 2; i >= 0; --i) sum = MultiplyAdd(sum, x, Splat(kSeries.terms[i]));
  return sum;
}

// 2^x = power * (1 + fraction * slope), where power is a whole power of two.
template <class T, class Series = Exp2Series<T>>
struct Exp2Parts {
  Vector<T> power, fraction, slope;

  // x must not exceed the largest exponent. Below the normal range, power is 0.
  JAX_EXT_INLINE explicit Exp2Parts(Vector<T> x) {
    constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
    constexpr T kExponentBias = std::numeric_limits<T>::max_exponent - 1;
    // Adding this rounds x to a whole number and leaves its biased exponent in the lowest bits.
    constexpr T kRounder = T(3ull << (kMantissaBits - 1)) + kExponentBias;
    x = Larger(Splat(-kExponentBias), x);
    const Vector<T> rounded = x + kRounder;
    power = BitCast<Vector<T>>(BitCast<Bits<T>>(rounded) << kMantissaBits);
    fraction = x - (rounded - kRounder);
    slope = Evaluate<Series>(fraction);
  }

  JAX_EXT_INLINE Vector<T> Value() const {
    return power * MultiplyAdd(fraction, slope, Splat<T>(1));
  }
};

// 2^x for x <= 0, as accurately as a softmax needs it. It is exactly 1 at 0.
template <class T>
JAX_EXT_INLINE Vector<T> SoftmaxExp2(Vector<T> x) {
  if constexpr (sizeof(T) == 8) {
    return Exp2Parts<T>(x).Value();
  } else {
#if defined(__AVX512F__)
    // These two instructions do the rounding and the scaling, and take -infinity as it is.
    const Floats fraction =
        _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    const Floats value = MultiplyAdd(fraction, Evaluate<SoftmaxSeries>(fraction), Splat(1.f));
    return _mm512_maskz_scalef_ps(0xffff, value, x - fraction);
#else
    return Exp2Parts<T, SoftmaxSeries>(x).Value();
#endif
  }
}

// 2^x for any x. It saturates just short of overflow, where its reciprocal is flushed to 0.
template <class T>
JAX_EXT_INLINE Exp2Parts<T> SaturatingExp2(Vector<T> x) {
  return Exp2Parts<T>(Smaller(Splat<T>(std::numeric_limits<T>::max_exponent - 1), x));
}

template <class T>
JAX_EXT_INLINE Vector<T> Sigmoid(Vector<T> x) {
  const Exp2Parts<T> e = SaturatingExp2<T>(x * T(-kLog2E));
  return 1 / MultiplyAdd(e.power * e.fraction, e.slope, e.power + 1);
}

// By way of exp(2x) - 1, which keeps its digits near 0.
template <class T>
JAX_EXT_INLINE Vector<T> Tanh(Vector<T> x) {
  const Exp2Parts<T> e = SaturatingExp2<T>(x * T(2 * kLog2E));
  const Vector<T> rise = MultiplyAdd(e.power * e.fraction, e.slope, e.power - 1);
  return rise / (rise + 2);
}

}  // namespace jax_ext::JAX_EXT_ISA

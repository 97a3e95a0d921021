// One vector type, sized for the instruction set, and the little mathematics the kernels need.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

namespace specjax {

// kLanes floats make a vector. A product keeps kRows × 2·kPairs vectors of sums in registers.
// Tests set SPECJAX_LANES to run another instruction set's shapes on the CPU that they have.
#if !defined(SPECJAX_LANES)
#if defined(__AVX512F__)
#define SPECJAX_LANES 16
#elif defined(__AVX2__)
#define SPECJAX_LANES 8
#else  // NEON, or SSE on an old x86.
#define SPECJAX_LANES 4
#endif
#endif
constexpr int kLanes = SPECJAX_LANES;
constexpr int kPairs = kLanes == 4 ? 2 : 1;
constexpr int kRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 5;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

#define SPECJAX_INLINE inline __attribute__((always_inline))
#define SPECJAX_UNROLL _Pragma("GCC unroll 16")

template <typename Vector = Floats>
SPECJAX_INLINE Vector Load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// The first n lanes, for rows whose width is no multiple of kLanes. The others are zero.
SPECJAX_INLINE Floats Load(const float* from, int64_t n) {
  if (n >= kLanes) return Load(from);
  Floats v = {};
  for (int64_t i = 0; i < n; ++i) v[i] = from[i];
  return v;
}

SPECJAX_INLINE void Store(float* to, Floats v, int64_t n = kLanes) {
  if (n >= kLanes) {
    std::memcpy(to, &v, sizeof v);
  } else {
    for (int64_t i = 0; i < n; ++i) to[i] = v[i];
  }
}

SPECJAX_INLINE Floats Splat(float x) { return x - Floats{}; }
SPECJAX_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

// Each lane changes places with its neighbour across bit kBit.
template <int kBit, int... kLane>
SPECJAX_INLINE Floats Swap(Floats v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kBit)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kBit)...});
#endif
}

template <int kBit = 1, typename Join>
SPECJAX_INLINE float Reduce(Floats v, Join join) {
  if constexpr (kBit == kLanes) {
    return v[0];
  } else {
    return Reduce<2 * kBit>(join(v, Swap<kBit>(v, std::make_integer_sequence<int, kLanes>())), join);
  }
}

SPECJAX_INLINE float Sum(Floats v) {
  return Reduce(v, [](Floats a, Floats b) { return a + b; });
}

SPECJAX_INLINE float Highest(Floats v) {
  return Reduce(v, [](Floats a, Floats b) { return Max(a, b); });
}

// e^x = 2^n · e^r with |r| ≤ ln(2)/2, where the Taylor series to r^7 is as exact as a float.
SPECJAX_INLINE Floats Exp(Floats x) {
  const Floats bounded = -Max(-Max(x, Splat(-87)), Splat(-88));
  const Floats shifter = Splat(0x1.8p23f);  // Adding it rounds to an integer, in the low bits.
  const Floats shifted = bounded * 1.44269504f + shifter, n = shifted - shifter;
  const Floats r = bounded - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // ln 2, in two parts.
  Floats series = Splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + c;
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

inline void RmsNorm(const float* x, const float* gain, float epsilon, int64_t n, float* out) {
  Floats squares = {};
  for (int64_t i = 0; i < n; i += kLanes) squares += Load(x + i, n - i) * Load(x + i, n - i);
  const float scale = 1 / std::sqrt(Sum(squares) / n + epsilon);
  for (int64_t i = 0; i < n; ++i) out[i] = x[i] * scale * gain[i];
}

}  // namespace specjax

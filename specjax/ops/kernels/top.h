// The few largest of each row's logits, and the logarithm of the sum of all their exponentials.
#pragma once

#include <limits>

#include "simd.h"
#include "threads.h"

namespace specjax {

struct Top {
  int64_t batch, tokens, width, keep;
  const float* x;        // [batch, tokens, width]
  const int32_t* count;  // [batch]: later tokens are skipped, and give zeros.
  float* values;         // [batch, tokens, keep]: the largest first, and of equals the earliest.
  int32_t* indices;      // [batch, tokens, keep]
  float* totals;         // [batch, tokens], or null.
};

inline void TopOfRow(const Top& op, int64_t row) {
  constexpr float kNothing = -std::numeric_limits<float>::infinity();
  constexpr int64_t kStretch = 8 * kLanes;
  const float* x = op.x + row * op.width;
  float* values = op.values + row * op.keep;
  int32_t* indices = op.indices + row * op.keep;
  int64_t kept = 0;
  for (int64_t begin = 0; begin < op.width; begin += kStretch) {
    const int64_t end = std::min(begin + kStretch, op.width);
    if (kept == op.keep && end - begin == kStretch) {  // Few stretches hold a new entry.
      Floats peaks = Splat(kNothing);
      for (int64_t i = begin; i < end; i += kLanes) peaks = Max(Load(x + i), peaks);
      if (Sum(peaks > values[kept - 1] ? Splat(1) : Floats{}) == 0) continue;
    }
    for (int64_t i = begin; i < end; ++i) {
      if (kept == op.keep && !(x[i] > values[kept - 1])) continue;
      int64_t place = kept == op.keep ? kept - 1 : kept++;
      for (; place > 0 && x[i] > values[place - 1]; --place)
        values[place] = values[place - 1], indices[place] = indices[place - 1];
      values[place] = x[i], indices[place] = i;
    }
  }
  if (!op.totals) return;
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= op.width; i += kLanes) sums += Exp(Load(x + i) - values[0]);
  float total = Sum(sums);
  for (; i < op.width; ++i) total += std::exp(x[i] - values[0]);
  op.totals[row] = values[0] + std::log(total);
}

inline void Run(const Top& op, const Pool& pool) {
  const int64_t rows = op.batch * op.tokens;
  std::fill_n(op.values, rows * op.keep, 0.f);
  std::fill_n(op.indices, rows * op.keep, 0);
  if (op.totals) std::fill_n(op.totals, rows, 0.f);
  ParallelFor(pool, rows, rows * op.width, [&](int64_t row) {
    if (row % op.tokens < op.count[row / op.tokens]) TopOfRow(op, row);
  });
}

}  // namespace specjax

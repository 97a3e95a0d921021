// Head norms, rotary positions, the cache write and attention, reading only filled slots.
//
// Slots are summed in order and in lanes fixed by their index, so a token's result does not
// depend on how many tokens came in the same call. The head width is a multiple of kLanes.
#pragma once

#include <limits>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace specjax {

struct Attention {
  int64_t batch, tokens, heads, kv_heads, dim, slots;  // With no query heads, it only writes.
  int64_t window;                                      // 0 for none.
  const float* qkv;                                    // [batch, tokens, heads + 2·kv_heads, dim]
  const int32_t *start, *count;  // [batch]: new token t < count goes to slot start + t.
  const int32_t* positions;      // [batch, tokens]; a cached token's position is its slot.
  const bool* mask;              // [batch, tokens, tokens]: which new tokens each one sees.
  const float *cos, *sin;        // [batch, tokens, dim / 2]
  const float *query_gain, *key_gain;  // [dim], or null for no norm.
  float epsilon;
  float *keys, *values;  // [batch, kv_heads, slots, dim]
  float* out;            // [batch, tokens, heads, dim]

  const float* projection(int64_t token, int64_t head) const {
    return qkv + (token * (heads + 2 * kv_heads) + head) * dim;
  }
};

inline void NormAndRotate(const Attention& op, int64_t token, const float* x, const float* gain,
                          float* out) {
  gain ? RmsNorm(x, gain, op.epsilon, op.dim, out) : (void)std::copy_n(x, op.dim, out);
  const int64_t half = op.dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t n = half - i;
    const Floats cos = Load(op.cos + token * half + i, n), sin = Load(op.sin + token * half + i, n);
    const Floats a = Load(out + i, n), b = Load(out + half + i, n);
    Store(out + i, a * cos - b * sin, n);
    Store(out + half + i, b * cos + a * sin, n);
  }
}

// The query's products with kLanes consecutive keys.
SPECJAX_INLINE Floats Scores(const float* query, const float* keys, int64_t dim) {
  Floats sums[kLanes] = {};
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Floats q = Load(query + i);
    SPECJAX_UNROLL
    for (int s = 0; s < kLanes; ++s) sums[s] += q * Load(keys + s * dim + i);
  }
  return SumEach(sums);
}

// out[column …] = scale · Σ_s weights[s] · values[s][column …], kWidth vectors at a time.
template <int kWidth = 8>
void MixValues(const float* weights, const float* values, int64_t n, int64_t dim, float scale,
               float* out, int64_t column = 0) {
  for (; column + kWidth * kLanes <= dim; column += kWidth * kLanes) {
    Floats sums[kWidth] = {};
    for (int64_t s = 0; s < n; ++s) {
      SPECJAX_UNROLL
      for (int v = 0; v < kWidth; ++v)
        sums[v] += weights[s] * Load(values + s * dim + column + v * kLanes);
    }
    SPECJAX_UNROLL
    for (int v = 0; v < kWidth; ++v) Store(out + column + v * kLanes, sums[v] * scale);
  }
  if constexpr (kWidth > 1) MixValues<kWidth / 2>(weights, values, n, dim, scale, out, column);
}

inline void AttendHead(const Attention& op, int64_t token, int64_t head) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  const int64_t b = token / op.tokens, start = op.start[b];
  const int32_t* positions = op.positions + b * op.tokens;
  const int64_t oldest = op.window ? op.positions[token] - op.window + 1 : 0;
  const auto sees = [&](int64_t t) {
    return op.mask[token * op.tokens + t] && positions[t] >= oldest;
  };
  int64_t end = start + op.count[b];
  while (end > start && !sees(end - start - 1)) --end;
  const int64_t first = std::clamp<int64_t>(oldest, 0, start), begin = first / kLanes * kLanes;
  if (first == end) return;

  thread_local std::vector<float> scratch;
  scratch.resize(op.dim + op.slots);
  float *query = scratch.data(), *scores = query + op.dim;
  NormAndRotate(op, token, op.projection(token, head), op.query_gain, query);
  const int64_t cache = (b * op.kv_heads + head / (op.heads / op.kv_heads)) * op.slots * op.dim;
  const float scale = 1 / std::sqrt(float(op.dim));
  for (int64_t s = begin; s < end; s += kLanes)
    Store(scores + s, Scores(query, op.keys + cache + s * op.dim, op.dim) * scale);
  std::fill(scores + begin, scores + first, kHidden);
  for (int64_t s = start; s < end || s % kLanes; ++s)
    if (s >= end || !sees(s - start)) scores[s] = kHidden;

  Floats peaks = Splat(kHidden), totals = {};
  for (int64_t s = begin; s < end; s += kLanes) peaks = Max(peaks, Load(scores + s));
  float peak = kHidden;
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, peaks[i]);
  for (int64_t s = begin; s < end; s += kLanes) {
    const Floats weights = Exp(Load(scores + s) - peak);
    Store(scores + s, weights);
    totals += weights;
  }
  MixValues(scores + first, op.values + cache + first * op.dim, end - first, op.dim,
            1 / Sum(totals), op.out + (token * op.heads + head) * op.dim);
}

inline void Run(const Attention& op, const Pool& pool) {
  std::fill_n(op.out, op.batch * op.tokens * op.heads * op.dim, 0.f);
  std::vector<std::pair<int64_t, int64_t>> queries;  // (token, head), a cache's readers together.
  int64_t products = 0;
  const int64_t group = op.heads / op.kv_heads;
  for (int64_t b = 0; b < op.batch; ++b) {
    for (int64_t g = 0; g < op.kv_heads; ++g) {
      for (int64_t t = 0; t < op.count[b]; ++t) {
        const int64_t token = b * op.tokens + t, slot = op.start[b] + t;
        const int64_t offset = ((b * op.kv_heads + g) * op.slots + slot) * op.dim;
        NormAndRotate(op, token, op.projection(token, op.heads + g), op.key_gain, op.keys + offset);
        std::copy_n(op.projection(token, op.heads + op.kv_heads + g), op.dim, op.values + offset);
        for (int64_t h = 0; h < group; ++h) queries.emplace_back(token, g * group + h);
        products += 2 * group * (slot + 1) * op.dim;
      }
    }
  }
  ParallelFor(pool, queries.size(), products,
              [&](int64_t i) { AttendHead(op, queries[i].first, queries[i].second); });
}

}  // namespace specjax

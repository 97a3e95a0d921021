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

// Where a cache [pages, kv_heads, size, dim] keeps each slot. The size is a multiple of kLanes.
struct Pages {
  const int32_t* table;  // [batch, per_row], or null if page b is all of row b.
  int64_t per_row, kv_heads, size, dim;

  int64_t offset(int64_t b, int64_t g, int64_t slot) const {
    if (!table) return ((b * kv_heads + g) * size + slot) * dim;
    const uint32_t page = uint32_t(slot) / uint32_t(size);
    return ((table[b * per_row + page] * kv_heads + g) * size + slot - page * size) * dim;
  }
  int64_t end_of_page(int64_t slot) const { return slot - uint32_t(slot) % uint32_t(size) + size; }
};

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
  Pages pages;
  float *keys, *values;  // [pages, kv_heads, page size, dim]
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

// Queries of one cache share its keys and values while those are in the first-level cache.
constexpr int kQueries = kLanes == 16 ? 6 : 3;

struct Query {
  int64_t token, head;
  int64_t first, end;  // It sees no slot outside these.
  float* weights;      // By slot: scores, and then their exponentials.
  float scale;         // What makes those sum to 1.
};

// Up to kQueries readers of cache `g` in row `b`, numbered token by token and then head by head.
struct Readers {
  int64_t b, g, from, to;
};

// Each query's output, from `column` on: its weights times the values, kWidth vectors at a time.
template <int kCount = kQueries, int kWidth = 4>
void MixValues(const Attention& op, const Query* queries, int count, const Readers& readers,
               int64_t first, int64_t end, int64_t column = 0) {
  if constexpr (kCount > 1) {
    if (count < kCount) return MixValues<kCount - 1>(op, queries, count, readers, first, end);
  }
  for (; column + kWidth * kLanes <= op.dim; column += kWidth * kLanes) {
    Floats sums[kCount][kWidth] = {};
    for (int64_t s = first; s < end;) {
      const float* values = op.values + op.pages.offset(readers.b, readers.g, s) + column;
      const int64_t stop = std::min(end, op.pages.end_of_page(s));
      for (; s < stop; ++s, values += op.dim) {
        SPECJAX_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          const Floats value = Load(values + v * kLanes);
          SPECJAX_UNROLL
          for (int q = 0; q < kCount; ++q) sums[q][v] += queries[q].weights[s] * value;
        }
      }
    }
    SPECJAX_UNROLL
    for (int q = 0; q < kCount; ++q) {
      float* out = op.out + (queries[q].token * op.heads + queries[q].head) * op.dim + column;
      SPECJAX_UNROLL
      for (int v = 0; v < kWidth; ++v) Store(out + v * kLanes, sums[q][v] * queries[q].scale);
    }
  }
  if constexpr (kWidth > 1) MixValues<kCount, 1>(op, queries, count, readers, first, end, column);
}

inline int64_t Oldest(const Attention& op, int64_t token) {
  return op.window ? op.positions[token] - op.window + 1 : 0;
}

// Whether a new token sees new token `t` of its row.
inline bool Sees(const Attention& op, int64_t token, int64_t t) {
  return op.mask[token * op.tokens + t] &&
         op.positions[token / op.tokens * op.tokens + t] >= Oldest(op, token);
}

// Turns the scores from `begin` to `end`, whole vectors, into weights. Hidden slots get exactly 0.
inline void Softmax(const Attention& op, Query& query, int64_t begin, int64_t end) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  const int64_t start = op.start[query.token / op.tokens];
  float* scores = query.weights;
  std::fill(scores + begin, scores + query.first, kHidden);
  for (int64_t s = start; s < query.end; ++s)
    if (!Sees(op, query.token, s - start)) scores[s] = kHidden;
  std::fill(scores + query.end, scores + end, kHidden);

  Floats peaks = Splat(std::numeric_limits<float>::lowest()), totals = {};
  for (int64_t s = begin; s < end; s += kLanes) peaks = Max(peaks, Load(scores + s));
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = std::max(peak, peaks[i]);
  for (int64_t s = begin; s < end; s += kLanes) {
    const Floats weights = Exp(Load(scores + s) - peak);
    Store(scores + s, weights);
    totals += weights;
  }
  query.scale = query.first < query.end ? 1 / Sum(totals) : 0;
}

inline void Attend(const Attention& op, const Readers& readers) {
  const int64_t group = op.heads / op.kv_heads, start = op.start[readers.b];
  const int count = readers.to - readers.from;
  thread_local std::vector<float> scratch;
  scratch.resize(kQueries * (op.dim + op.slots));
  float* const rotated = scratch.data();
  Query queries[kQueries];
  int64_t first = op.slots, end = 0;
  for (int q = 0; q < count; ++q) {
    const int64_t token = readers.b * op.tokens + (readers.from + q) / group;
    const int64_t head = readers.g * group + (readers.from + q) % group;
    int64_t seen = op.count[readers.b];
    while (seen > 0 && !Sees(op, token, seen - 1)) --seen;
    queries[q] = {token, head, std::clamp<int64_t>(Oldest(op, token), 0, start), start + seen,
                  rotated + kQueries * op.dim + q * op.slots};
    first = std::min(first, queries[q].first), end = std::max(end, queries[q].end);
    NormAndRotate(op, token, op.projection(token, head), op.query_gain, rotated + q * op.dim);
  }
  const int64_t begin = first / kLanes * kLanes, padded = (end + kLanes - 1) / kLanes * kLanes;
  const float scale = 1 / std::sqrt(float(op.dim));
  for (int64_t s = begin; s < end; s += kLanes) {
    const int64_t here = op.pages.offset(readers.b, readers.g, s);
    const int64_t next = op.pages.offset(readers.b, readers.g, std::min(s + kLanes, end - 1));
    const float *keys = op.keys + here, *values = op.values + here;
    for (int q = 0; q < count; ++q) {
      for (int64_t i = 16 * q; readers.from == 0 && i < kLanes * op.dim; i += 16 * count) {
        __builtin_prefetch(op.keys + next + i);
        __builtin_prefetch(values + i, 0, 2);
      }
      Store(queries[q].weights + s, Scores(rotated + q * op.dim, keys, op.dim) * scale);
    }
  }
  for (int q = 0; q < count; ++q) Softmax(op, queries[q], begin, padded);
  MixValues(op, queries, count, readers, first, end);
}

inline void Run(const Attention& op, const Pool& pool) {
  std::fill_n(op.out, op.batch * op.tokens * op.heads * op.dim, 0.f);
  std::vector<Readers> tiles;
  int64_t products = 0;
  // Head by head, so that rows which share a prefix find it in the second-level cache.
  for (int64_t g = 0; g < op.kv_heads; ++g) {
    for (int64_t b = 0; b < op.batch; ++b) {
      for (int64_t t = 0; t < op.count[b]; ++t) {
        const int64_t token = b * op.tokens + t, slot = op.start[b] + t;
        const int64_t offset = op.pages.offset(b, g, slot);
        NormAndRotate(op, token, op.projection(token, op.heads + g), op.key_gain, op.keys + offset);
        std::copy_n(op.projection(token, op.heads + op.kv_heads + g), op.dim, op.values + offset);
      }
      const int64_t readers = op.count[b] * (op.heads / op.kv_heads);
      for (int64_t from = 0; from < readers; from += kQueries)
        tiles.push_back({b, g, from, std::min(readers, from + kQueries)});
      products += 2 * readers * (op.start[b] + op.count[b]) * op.dim;
    }
  }
  ParallelFor(pool, tiles.size(), products, [&](int64_t i) { Attend(op, tiles[i]); });
}

}  // namespace specjax

// Head norms, rotary positions, the cache write and attention, reading only filled slots.
//
// Slots are taken in chunks, each with a softmax of its own, and the chunks are then merged
// (arXiv 2205.14135). So threads can share one long row, and a chunk is read from memory once for
// all its queries. Chunks begin at fixed slots and every sum runs in order, so a token's result does
// not depend on how many tokens came in the same call. Nor does it in a tree, where a node's
// ancestors are summed as if they stood in the slots that a chain would give them.
#pragma once

#include <limits>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace specjax {

// Heads and pages are whole strips long. Keys are kept transposed, as [strip of slots][dim][kStrip].
constexpr int kStrip = 16, kChunk = 8 * kStrip;
constexpr int64_t kMostReaders = 4 * kRows;
constexpr int kMostNodes = 64;  // A larger tree is summed where it stands.

// Where a cache [pages, kv_heads, size, dim] keeps each slot.
struct Pages {
  const int32_t* table;  // [batch, per_row], or null if page b is all of row b.
  int64_t per_row, kv_heads, size, dim;

  int64_t value(int64_t b, int64_t g, int64_t slot) const {
    if (!table) return ((b * kv_heads + g) * size + slot) * dim;
    const uint32_t page = uint32_t(slot) / uint32_t(size);
    return ((table[b * per_row + page] * kv_heads + g) * size + slot - page * size) * dim;
  }
  // Its first channel. The others follow, kStrip apart.
  int64_t key(int64_t b, int64_t g, int64_t slot) const {
    return value(b, g, slot - slot % kStrip) + slot % kStrip;
  }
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

inline int64_t Oldest(const Attention& op, int64_t token) {
  return op.window ? op.positions[token] - op.window + 1 : 0;
}

// Whether a new token sees new token `t` of its row.
inline bool Sees(const Attention& op, int64_t token, int64_t t) {
  return op.mask[token * op.tokens + t] &&
         op.positions[token / op.tokens * op.tokens + t] >= Oldest(op, token);
}

using Strip = float[kStrip];

// Both of attention's products: out[r] = Σ_k a[k / kStrip][r][k % kStrip] · (row k of b).
struct Strips {
  const Strip* a;
  int64_t rows;           // Of `a` and `out`.
  const float* const* b;  // Where each kStrip of its rows begin...
  int64_t offset, pitch;  // ...less this, and how far apart they are.
  int64_t length;         // Of the sum.
  Strip* out;
  const float* const* ahead;  // For each of `b`, kStrip lines to ask for meanwhile...
  int64_t ahead_offset;       // ...less this.
};

template <int kCount = kRows>
void MultiplyStrips(const Strips& op, int64_t first, int count, int ahead_from, int pace) {
  if constexpr (kCount > 1) {
    if (count < kCount) return MultiplyStrips<kCount - 1>(op, first, count, ahead_from, pace);
  }
  constexpr int kVectors = kStrip / kLanes;
  Floats sums[kCount][kVectors] = {};
  for (int64_t step = 0; step * kStrip < op.length; ++step) {
    const float *a = op.a[step * op.rows + first], *b = op.b[step] + op.offset;
    const float* const end = a + std::min<int64_t>(kStrip, op.length - step * kStrip);
    const float* ahead = op.ahead[step] + op.ahead_offset + ahead_from;
#pragma GCC unroll 1
    do {
      __builtin_prefetch(ahead, 0, 2);
      SPECJAX_UNROLL
      for (int r = 0; r < kCount; ++r) {
        SPECJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r * kStrip] * Load(b + v * kLanes);
      }
      b += op.pitch, ahead += pace;
    } while (++a < end);
  }
  SPECJAX_UNROLL
  for (int r = 0; r < kCount; ++r) {
    SPECJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(op.out[first + r] + v * kLanes, sums[r][v]);
  }
}

inline void Multiply(const Strips& op) {
  const int tiles = (op.rows + kRows - 1) / kRows;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int end = int(op.rows) * (tile + 1) / tiles;
    MultiplyStrips(op, first, end - first, kStrip * kStrip * tile / tiles, kStrip / tiles);
    first = end;
  }
}

// Some queries of cache `g` in row `b`, numbered token by token and then head by head.
class Readers {
 public:
  Readers(const Attention& op, int64_t b, int64_t g, int64_t from, int64_t count)
      : op_(op), b_(b), g_(g), from_(from), count_(count), first_(op.slots) {
    for (int64_t q = 0; q < count; ++q) {
      int64_t seen = op.count[b];
      while (seen > 0 && !Sees(op, token(q), seen - 1)) --seen;
      const bool* mask = op.mask + token(q) * op.tokens;
      is_tree_ |= op.count[b] <= kMostNodes && std::count(mask, mask + seen, false) > 0;
      int64_t first = oldest(q);  // In packed sequences it sees none of those before its own.
      while (op.start[b] == 0 && op.count[b] > kMostNodes && first < seen && !Sees(op, token(q), first)) ++first;
      first_ = std::min(first_, first), end_ = std::max(end_, op.start[b] + seen);
    }
    first_ -= first_ % kChunk;
  }

  int64_t chunks() const { return std::max<int64_t>(end_ - first_ + kChunk - 1, 0) / kChunk; }
  int64_t products() const { return 2 * count_ * (end_ - first_) * op_.dim; }
  int64_t scratch_strips() const { return (1 + chunks()) * part_strips(); }
  void Give(Strip* scratch) { scratch_ = scratch; }

  void Rotate() const {
    thread_local std::vector<float> query;
    query.resize(op_.dim);
    const float scale = 1 / std::sqrt(float(op_.dim));
    for (int64_t q = 0; q < count_; ++q) {
      NormAndRotate(op_, token(q), op_.projection(token(q), head(q)), op_.query_gain, query.data());
      for (int64_t i = 0; i < op_.dim; i += kLanes)
        Store(scratch_[i / kStrip * count_ + q] + i % kStrip, Load(&query[i]) * scale);
    }
  }

  void Attend(int64_t chunk) const {
    const int64_t begin = first_ + chunk * kChunk;
    // An ancestor that belongs to this chunk may stand in the next.
    const bool has_nodes = is_tree_ && begin + kChunk > op_.start[b_];
    const int64_t slots = has_nodes ? end_ - begin : std::min<int64_t>(kChunk, end_ - begin);
    constexpr int kStrips = (kChunk + kMostNodes) / kStrip;
    const int64_t strips = (slots + kStrip - 1) / kStrip, dim = op_.dim;
    alignas(64) Strip weights[kStrips * kMostReaders];
    // Keys are multiplied while the values arrive, and values while the next chunk's keys do.
    const float *values[kStrips], *next_keys[kStrips];
    thread_local std::vector<const float*> pointers;
    pointers.resize(2 * dim / kStrip);
    const float **keys = pointers.data(), **coming = keys + dim / kStrip;
    for (int64_t s = 0; s < strips; ++s) {
      const int64_t here = op_.pages.value(b_, g_, begin + s * kStrip);
      const int64_t next = std::min(begin + kChunk + s * kStrip, end_ - 1);
      values[s] = op_.values + here, next_keys[s] = op_.keys + op_.pages.key(b_, g_, next);
      for (int64_t i = 0; i < dim / kStrip; ++i)
        keys[i] = op_.keys + here + i * kStrip * kStrip, coming[i] = values[s] + i * kStrip * kStrip;
      Multiply(Strips{scratch_, count_, keys, 0, kStrip, dim, weights + s * count_, coming, 0});
    }
    for (int64_t q = 0; q < count_; ++q) {
      Hide(q, begin, begin + strips * kStrip, weights + q);
      Move moves[kMostNodes];
      const int count = has_nodes ? AsChain(q, begin, weights + q, moves) : 0;
      Exponentiate(weights + q, strips, statistics(chunk, q));
      for (int i = count; i-- > 0;) std::swap(*moves[i].first, *moves[i].second);
    }
    for (int64_t i = 0; i < dim; i += kStrip) {
      Strip* const out = part(chunk) + i / kStrip * count_;
      Multiply(Strips{weights, count_, values, i, dim, slots, out, next_keys, i * kStrip});
    }
  }

  void Merge() const {
    for (int64_t q = 0; q < count_; ++q) {
      float peak = kLowest, total = 0;
      for (int64_t c = 0; c < chunks(); ++c) peak = std::max(peak, statistics(c, q)[0]);
      float* const out = op_.out + (token(q) * op_.heads + head(q)) * op_.dim;
      std::fill_n(out, op_.dim, 0.f);
      for (int64_t c = 0; c < chunks(); ++c) {
        const Floats share = Exp(Splat(statistics(c, q)[0] - peak));
        total += share[0] * statistics(c, q)[1];
        for (int64_t i = 0; i < op_.dim; i += kLanes)
          Store(out + i, Load(out + i) + share * Load(part(c)[i / kStrip * count_ + q] + i % kStrip));
      }
      const float scale = total == 0 ? 0 : 1 / total;
      for (int64_t i = 0; i < op_.dim; i += kLanes) Store(out + i, Load(out + i) * scale);
    }
  }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  int group() const { return op_.heads / op_.kv_heads; }
  int64_t token(int64_t q) const { return b_ * op_.tokens + int(from_ + q) / group(); }
  int64_t head(int64_t q) const { return g_ * group() + int(from_ + q) % group(); }
  int64_t oldest(int64_t q) const {
    return op_.window ? std::clamp<int64_t>(Oldest(op_, token(q)), 0, op_.start[b_]) : 0;
  }

  // The scratch holds the queries [dim / kStrip][count], and then each chunk's part: its mixed
  // values in that shape, and for each query the highest score and the sum of the weights.
  int64_t part_strips() const { return op_.dim / kStrip * count_ + (2 * count_ - 1) / kStrip + 1; }
  Strip* part(int64_t chunk) const { return scratch_ + (1 + chunk) * part_strips(); }
  float* statistics(int64_t chunk, int64_t q) const {
    return reinterpret_cast<float*>(part(chunk) + op_.dim / kStrip * count_) + 2 * q;
  }

  // Of the scores from slot `begin` to `end`, those that query `q` does not see become −∞.
  void Hide(int64_t q, int64_t begin, int64_t end, Strip* scores) const {
    const auto hide = [&](uint64_t slot) {
      scores[(slot - begin) / kStrip * count_][slot % kStrip] = -INFINITY;
    };
    for (int64_t s = begin, stop = std::min(end, oldest(q)); s < stop; ++s) hide(s);
    const int64_t start = op_.start[b_];
    if (end <= start) return;
    for (int64_t s = std::max(begin, start), own = token(q); s < end; ++s)
      if (s >= end_ || !Sees(op_, own, s - start)) hide(s);
  }

  using Move = std::pair<float*, float*>;

  // Moves the scores of the nodes that query `q` sees to their slots in a chain, and hides those
  // that then leave the chunk. Gives the number of `moves`, each of which is a swap.
  int AsChain(int64_t q, int64_t begin, Strip* scores, Move* moves) const {
    const auto score = [&](uint64_t slot) {
      return &scores[(slot - begin) / kStrip * count_][slot % kStrip];
    };
    const int64_t start = op_.start[b_];
    const bool* mask = op_.mask + token(q) * op_.tokens;
    int count = 0;
    for (int64_t slot = start, place = start; slot < end_; place += mask[slot++ - start]) {
      if (!mask[slot - start] || slot < begin) continue;
      if (place < begin || place >= begin + kChunk) {
        *score(slot) = -INFINITY;
      } else {
        moves[count++] = {score(slot), score(place)};
        std::swap(*score(slot), *score(place));
      }
    }
    return count;
  }

  void Exponentiate(Strip* scores, int64_t strips, float* statistics) const {
    Floats peaks = Splat(kLowest), totals = {};
    for (int64_t s = 0; s < strips; ++s)
      for (int i = 0; i < kStrip; i += kLanes) peaks = Max(peaks, Load(scores[s * count_] + i));
    const float peak = Highest(peaks);
    for (int64_t s = 0; s < strips; ++s) {
      for (int i = 0; i < kStrip; i += kLanes) {
        const Floats weights = Exp(Load(scores[s * count_] + i) - peak);
        Store(scores[s * count_] + i, weights);
        totals += weights;
      }
    }
    statistics[0] = peak, statistics[1] = Sum(totals);
  }

  const Attention& op_;
  int64_t b_, g_, from_, count_;
  int64_t first_, end_ = 0;  // None of them sees a slot outside these.
  bool is_tree_ = false;
  Strip* scratch_ = nullptr;
};

inline void WriteCache(const Attention& op, int64_t b, int64_t g) {
  thread_local std::vector<float> key;
  key.resize(op.dim);
  for (int64_t t = 0; t < op.count[b]; ++t) {
    const int64_t token = b * op.tokens + t, slot = op.start[b] + t;
    NormAndRotate(op, token, op.projection(token, op.heads + g), op.key_gain, key.data());
    float* const column = op.keys + op.pages.key(b, g, slot);
    for (int64_t i = 0; i < op.dim; ++i) column[i * kStrip] = key[i];
    std::copy_n(op.projection(token, op.heads + op.kv_heads + g), op.dim,
                op.values + op.pages.value(b, g, slot));
  }
}

// Readers whose parts are in memory together.
inline void RunWave(std::vector<Readers>& wave, const Pool& pool) {
  std::vector<std::pair<const Readers*, int64_t>> chunks;
  int64_t strips = 0, products = 0;
  for (const Readers& own : wave) strips += own.scratch_strips(), products += own.products();
  Strip* scratch = reinterpret_cast<Strip*>(Scratch(strips * sizeof(Strip)));
  for (Readers& own : wave) {
    own.Give(scratch), scratch += own.scratch_strips();
    for (int64_t chunk = 0; chunk < own.chunks(); ++chunk) chunks.push_back({&own, chunk});
  }
  const int64_t values = strips * kStrip;
  ParallelFor(pool, wave.size(), values, [&](int64_t i) { wave[i].Rotate(); });
  ParallelFor(pool, chunks.size(), products,
              [&](int64_t i) { chunks[i].first->Attend(chunks[i].second); });
  ParallelFor(pool, wave.size(), 4 * values, [&](int64_t i) { wave[i].Merge(); });
  wave.clear();
}

inline void Run(const Attention& op, const Pool& pool) {
  const int64_t width = op.heads * op.dim;
  int64_t tokens = 0, strips = 0;
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t count = std::max(op.count[b], 0);
    std::fill_n(op.out + (b * op.tokens + count) * width, (op.tokens - count) * width, 0.f);
    tokens += count;
  }
  ParallelFor(pool, op.kv_heads * op.batch, 32 * tokens * op.kv_heads * op.dim,
              [&](int64_t i) { WriteCache(op, i % op.batch, i / op.batch); });
  constexpr int64_t kStripsPerThread = 4096;  // 256 KiB, which a second-level cache holds.
  std::vector<Readers> wave;
  // Head by head, so that rows which share a prefix find it in the second-level cache.
  for (int64_t g = 0; g < op.kv_heads; ++g) {
    for (int64_t b = 0; b < op.batch; ++b) {
      const int64_t readers = op.count[b] * (op.heads / op.kv_heads);
      for (int64_t from = 0; from < readers; from += kMostReaders) {
        wave.emplace_back(op, b, g, from, std::min(kMostReaders, readers - from));
        strips += wave.back().scratch_strips();
        if (strips > kStripsPerThread * pool.threads) RunWave(wave, pool), strips = 0;
      }
    }
  }
  RunWave(wave, pool);
}

}  // namespace specjax

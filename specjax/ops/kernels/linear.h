// y = residual + gate(norm(x) · Wᵀ + bias), reading each weight from memory once for all rows.
//
// Output j is paired with output half + j, and kPanel pairs make a panel, stored input by input:
// weights[panel][input][pair]. A bf16 pair is one word, widened in registers by a shift and a mask.
// For a gated product the two halves are SwiGLU's gate and value.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <vector>

#include "simd.h"
#include "threads.h"

namespace specjax {

constexpr int kPanel = kLanes * kPairs;

struct Linear {
  int64_t batch, tokens, inputs, outputs;  // `outputs` counts rows of W, gated or not.
  const float* x;                          // [batch, tokens, inputs]
  const int32_t* count;                    // [batch]: later tokens are skipped, and give zeros.
  const char* weights;
  bool bf16, gated;
  const float* gain;  // [inputs], or null for no RMS norm.
  float epsilon;
  const float* bias;      // [outputs] or null
  const float* residual;  // Shaped like y, or null.
  float* y;               // [batch, tokens, width()]

  int64_t half() const { return (outputs + 1) / 2; }
  int64_t width() const { return gated ? half() : outputs; }
  int64_t panels() const { return (half() + kPanel - 1) / kPanel; }
  int64_t panel_bytes() const { return inputs * kPanel * (bf16 ? 4 : 8); }
};

struct Row {
  const float* x;
  int64_t offset;  // Of its outputs in y.
};

// Memory to ask for while a tile computes: `step` bytes further with each input.
struct Prefetch {
  const char* from;
  int64_t step;
};

using Sums = Floats[kPairs][2];

template <bool kBf16, int kCount>
void MultiplyTile(const Row* rows, const char* w, int64_t inputs, Prefetch ahead, Sums* out) {
  Sums sums[kCount] = {};
  const float* x[kCount];
  for (int r = 0; r < kCount; ++r) x[r] = rows[r].x;
#pragma GCC unroll 2
  for (int64_t i = 0; i < inputs; ++i, ahead.from += ahead.step) {
    __builtin_prefetch(ahead.from);
    SPECJAX_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      Floats low, high;
      if constexpr (kBf16) {
        const Words pair = Load<Words>(w);
        low = (Floats)(pair << 16), high = (Floats)(pair & 0xffff0000u);
      } else {
        low = Load(w), high = Load(w + sizeof(Floats));
      }
      w += (kBf16 ? 1 : 2) * sizeof(Floats);
      SPECJAX_UNROLL
      for (int r = 0; r < kCount; ++r) {
        sums[r][p][0] += low * x[r][i];
        sums[r][p][1] += high * x[r][i];
      }
    }
  }
  SPECJAX_UNROLL
  for (int r = 0; r < kCount; ++r) {
    SPECJAX_UNROLL
    for (int p = 0; p < kPairs; ++p) out[r][p][0] = sums[r][p][0], out[r][p][1] = sums[r][p][1];
  }
}

// Picks the tile compiled for `count` rows.
template <bool kBf16, int kCount = kRows, typename... Arguments>
void Multiply(int count, Arguments... arguments) {
  if (count == kCount) return MultiplyTile<kBf16, kCount>(arguments...);
  if constexpr (kCount > 1) Multiply<kBf16, kCount - 1>(count, arguments...);
}

inline void WriteOutputs(const Linear& op, const Row& row, int64_t panel, const Sums& sums) {
  const auto write = [&](int64_t column, Floats value, int64_t n) {
    if (op.residual) value += Load(op.residual + row.offset + column, n);
    Store(op.y + row.offset + column, value, n);
  };
  for (int p = 0; p < kPairs; ++p) {
    const int64_t first = panel * kPanel + p * kLanes, second = op.half() + first;
    const int64_t firsts = op.half() - first, seconds = op.outputs - second;
    Floats low = sums[p][0], high = sums[p][1];
    if (op.bias) low += Load(op.bias + first, firsts), high += Load(op.bias + second, seconds);
    if (op.gated) {
      write(first, low / (1 + Exp(-low)) * high, firsts);
    } else {
      write(first, low, firsts);
      write(second, high, seconds);
    }
  }
}

inline void MultiplyPanel(const Linear& op, const Row* rows, int count, int64_t panel) {
  constexpr int64_t kPrefetchBytes = 4096;
  const int64_t bytes = op.panel_bytes();
  const char* w = op.weights + panel * bytes;
  const int tiles = (count + kRows - 1) / kRows;
  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = count * tile / tiles, n = count * (tile + 1) / tiles - begin;
    // Later tiles find the panel in the cache, so together they fetch the next one.
    const Prefetch ahead = {w + (tiles == 1 ? kPrefetchBytes : bytes + bytes * tile / tiles),
                            bytes / op.inputs / tiles};
    Sums sums[kRows];
    op.bf16 ? Multiply<true>(n, rows + begin, w, op.inputs, ahead, sums)
            : Multiply<false>(n, rows + begin, w, op.inputs, ahead, sums);
    for (int r = 0; r < n; ++r) WriteOutputs(op, rows[begin + r], panel, sums[r]);
  }
}

inline void Run(const Linear& op, const Pool& pool) {
  std::vector<Row> rows;
  for (int64_t index = 0; index < op.batch * op.tokens; ++index) {
    if (index % op.tokens < op.count[index / op.tokens]) {
      rows.push_back({op.x + index * op.inputs, index * op.width()});
    } else {
      std::fill_n(op.y + index * op.width(), op.width(), 0.f);
    }
  }
  const int64_t count = rows.size();
  const std::unique_ptr<float[]> normed(op.gain ? new float[count * op.inputs] : nullptr);
  for (int64_t r = 0; op.gain && r < count; ++r) {
    RmsNorm(rows[r].x, op.gain, op.epsilon, op.inputs, &normed[r * op.inputs]);
    rows[r].x = &normed[r * op.inputs];
  }
  // Many rows go in groups that stay in the second-level cache while the weights stream past.
  constexpr int64_t kGroup = 8 * kRows;
  const int64_t groups = (count + kGroup - 1) / kGroup, panels = op.panels();
  ParallelFor(pool, groups * panels, count * op.inputs * op.outputs, [&](int64_t item) {
    const int64_t group = item / panels, begin = count * group / groups;
    MultiplyPanel(op, &rows[begin], count * (group + 1) / groups - begin, item % panels);
  });
}

}  // namespace specjax

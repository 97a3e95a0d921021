// y = residual + gate(norm(x) · Wᵀ + bias), reading each weight from memory once for all rows.
//
// Output j is paired with output half + j, and kPanel pairs make a panel. For a gated product the
// two halves are SwiGLU's gate and value. Inputs go in blocks of kBlock, padded with zeros, and each
// block is dealt out among kPlanes planes, two inputs to each:
//
//     weights[plane][panel][block][2 inputs × kPanel pairs]
//
// A thread thus reads kPlanes streams at once, which a core fetches faster than it does one.
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <vector>

#include "simd.h"
#include "threads.h"

namespace specjax {

constexpr int kPanel = kLanes * kPairs, kPlanes = 8, kBlock = 2 * kPlanes;

struct Linear {
  int64_t batch, tokens, inputs, outputs;  // `outputs` counts rows of W, gated or not.
  const float* x;                          // [batch, tokens, inputs]
  const int32_t* count;                    // [batch]: later tokens are skipped, and give zeros.
  const char* weights;
  int bytes;  // Of a weight: 4 for float32, 2 for bf16 and 1 for int8.
  bool gated;
  const float* scales;  // [outputs]: what int8 weights are multiplied by. Else null.
  const float* gain;  // [inputs], or null for no RMS norm.
  float epsilon;
  const float* bias;      // [outputs] or null
  const float* residual;  // Shaped like y, or null.
  float* y;               // [batch, tokens, width()]

  int64_t half() const { return (outputs + 1) / 2; }
  int64_t width() const { return gated ? half() : outputs; }
  int64_t panels() const { return (half() + kPanel - 1) / kPanel; }
  int64_t blocks() const { return (inputs + kBlock - 1) / kBlock; }
  int64_t panel_bytes() const { return blocks() * 4 * kPanel * bytes; }  // In one plane.
  int64_t plane_bytes() const { return panels() * panel_bytes(); }
};

// Up to kRows rows against one panel.
struct Tile {
  const float* x;  // [block][row][kBlock]
  const char* weights;
  int64_t blocks, plane_bytes;
  const char* ahead;  // Memory to ask for meanwhile, in every plane...
  int64_t pace;       // ...and this many bytes further with each block.
};

using Sums = Floats[kPairs][2];

// Of the four vectors at `w`, number 2 · input + half. A word holds one weight, two or four.
template <int kBytes>
SPECJAX_INLINE Floats Widen(const char* w, int index) {
  const Words word = Load<Words>(w + index * kBytes / 4 * sizeof(Words));
  if constexpr (kBytes == 4) return (Floats)word;
  if constexpr (kBytes == 2) return (Floats)(index % 2 ? word & 0xffff0000u : word << 16);
  return __builtin_convertvector((Ints)(word << (24 - 8 * index)) >> 24, Floats);
}

template <int kBytes, int kCount>
void MultiplyTile(Tile tile, Sums* out) {
  constexpr int kVisit = 4 * kPanel * kBytes;  // Bytes of a block in one plane.
  Sums sums[kCount] = {};
  for (int64_t block = 0; block < tile.blocks; ++block) {
    const char *w = tile.weights + block * kVisit, *ahead = tile.ahead + block * tile.pace;
    const float* x = tile.x + block * kCount * kBlock;
#pragma GCC unroll 1
    for (int plane = 0; plane < kPlanes; ++plane, x += 2) {
      SPECJAX_UNROLL
      for (int line = 0; line < kVisit; line += 64) __builtin_prefetch(ahead + line);
      SPECJAX_UNROLL
      for (int input = 0; input < 2; ++input) {
        SPECJAX_UNROLL
        for (int p = 0; p < kPairs; ++p) {
          const Floats low = Widen<kBytes>(w + p * kVisit / kPairs, 2 * input);
          const Floats high = Widen<kBytes>(w + p * kVisit / kPairs, 2 * input + 1);
          SPECJAX_UNROLL
          for (int r = 0; r < kCount; ++r) {
            sums[r][p][0] += low * x[r * kBlock + input];
            sums[r][p][1] += high * x[r * kBlock + input];
          }
        }
      }
      w += tile.plane_bytes, ahead += tile.plane_bytes;
    }
  }
  SPECJAX_UNROLL
  for (int r = 0; r < kCount; ++r) {
    SPECJAX_UNROLL
    for (int p = 0; p < kPairs; ++p) out[r][p][0] = sums[r][p][0], out[r][p][1] = sums[r][p][1];
  }
}

// Picks the tile compiled for `count` rows.
template <int kCount = kRows>
void Multiply(int bytes, int count, const Tile& tile, Sums* out) {
  if constexpr (kCount > 1) {
    if (count < kCount) return Multiply<kCount - 1>(bytes, count, tile, out);
  }
  if (bytes == 4) MultiplyTile<4, kCount>(tile, out);
  if (bytes == 2) MultiplyTile<2, kCount>(tile, out);
  if (bytes == 1) MultiplyTile<1, kCount>(tile, out);
}

inline void WriteOutputs(const Linear& op, int64_t row, int64_t panel, const Sums& sums) {
  const auto write = [&](int64_t column, Floats value, int64_t n) {
    if (op.residual) value += Load(op.residual + row * op.width() + column, n);
    Store(op.y + row * op.width() + column, value, n);
  };
  for (int p = 0; p < kPairs; ++p) {
    const int64_t first = panel * kPanel + p * kLanes, second = op.half() + first;
    const int64_t firsts = op.half() - first, seconds = op.outputs - second;
    Floats low = sums[p][0], high = sums[p][1];
    if (op.scales) low *= Load(op.scales + first, firsts), high *= Load(op.scales + second, seconds);
    if (op.bias) low += Load(op.bias + first, firsts), high += Load(op.bias + second, seconds);
    if (op.gated) {
      write(first, low / (1 + Exp(-low)) * high, firsts);
    } else {
      write(first, low, firsts);
      write(second, high, seconds);
    }
  }
}

// The live rows, normalised and laid out in tiles of nearly equal size.
class Rows {
 public:
  explicit Rows(const Linear& op) : op_(op) {
    for (int64_t row = 0; row < op.batch * op.tokens; ++row) {
      if (row % op.tokens < op.count[row / op.tokens]) {
        live_.push_back(row);
      } else {
        std::fill_n(op.y + row * op.width(), op.width(), 0.f);
      }
    }
    x_.reset(new float[count() * padded()]);
  }

  int64_t count() const { return live_.size(); }
  int64_t tiles() const { return (count() + kRows - 1) / kRows; }

  void Gather(int64_t tile) {
    thread_local std::vector<float> scratch;
    scratch.assign(padded(), 0.f);
    const int64_t first = begin(tile), size = begin(tile + 1) - first;
    for (int64_t r = 0; r < size; ++r) {
      const float* x = op_.x + live_[first + r] * op_.inputs;
      op_.gain ? RmsNorm(x, op_.gain, op_.epsilon, op_.inputs, scratch.data())
               : (void)std::copy_n(x, op_.inputs, scratch.data());
      float* to = &x_[first * padded() + r * kBlock];
      for (int64_t i = 0; i < padded(); i += kBlock)
        std::memcpy(to + i * size, &scratch[i], kBlock * sizeof(float));
    }
  }

  void MultiplyPanel(int64_t first_tile, int64_t tiles, int64_t panel) const {
    constexpr int64_t kAhead = 768;  // Bytes, in each plane.
    const int64_t bytes = op_.panel_bytes(), blocks = op_.blocks();
    const char* w = op_.weights + panel * bytes;
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t first = begin(first_tile + t), size = begin(first_tile + t + 1) - first;
      // Later tiles find the panel in the cache, so together they fetch the next one.
      const char* ahead = w + (tiles == 1 ? kAhead : bytes + bytes * t / tiles);
      const Tile tile = {&x_[first * padded()], w,     blocks,
                         op_.plane_bytes(),     ahead, bytes / blocks / tiles};
      Sums sums[kRows];
      Multiply(op_.bytes, size, tile, sums);
      for (int r = 0; r < size; ++r) WriteOutputs(op_, live_[first + r], panel, sums[r]);
    }
  }

 private:
  int64_t padded() const { return op_.blocks() * kBlock; }
  int64_t begin(int64_t tile) const { return count() * tile / tiles(); }

  const Linear& op_;
  std::vector<int64_t> live_;
  std::unique_ptr<float[]> x_;
};

inline void Run(const Linear& op, const Pool& pool) {
  Rows rows(op);
  const int64_t tiles = rows.tiles(), values = rows.count() * op.inputs;
  ParallelFor(pool, tiles, 4 * values, [&](int64_t tile) { rows.Gather(tile); });
  // Many tiles go in groups that stay in the second-level cache while the weights stream past.
  constexpr int64_t kGroup = 8;
  const int64_t groups = (tiles + kGroup - 1) / kGroup, panels = op.panels();
  ParallelFor(pool, groups * panels, values * op.outputs, [&](int64_t item) {
    const int64_t group = item / panels, first = tiles * group / groups;
    rows.MultiplyPanel(first, tiles * (group + 1) / groups - first, item % panels);
  });
}

}  // namespace specjax

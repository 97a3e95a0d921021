// What the kernels for every kind of matrix share: y = residual + gate(norm(x) · Wᵀ + bias).
//
// Output j is paired with output half + j, and kPanel pairs make a panel. For a gated product the
// two halves are SwiGLU's gate and value. Inputs go in blocks, padded with zeros, and each block is
// dealt out among kPlanes planes:
//
//     weights[plane][panel][block][the plane's inputs × kPanel pairs]
//
// A thread thus reads kPlanes streams at once, which a core fetches faster than it does one.
#pragma once

#include "simd.h"

namespace specjax {

constexpr int kPanel = kLanes * kPairs;
constexpr int kPlanes = kLanes == 16 ? 8 : 4;  // The best on Ice Lake, and on Zen 3.

// As `Coding` in ops/quantized.py.
enum Coding : int32_t { kFloats, kSymmetric, kTwoLevel };

struct Linear {
  int64_t batch, tokens, inputs, outputs;  // `outputs` counts rows of W, gated or not.
  const float* x;                          // [batch, tokens, inputs]
  const int32_t* count;                    // [batch]: later tokens are skipped, and give zeros.
  const char* weights;
  Coding coding;
  int bits;              // Of a weight.
  int group;             // Inputs that share a scale, or 0 if there are no scales.
  const Floats* scales;  // [panel][...], as floats.h and integers.h say.
  bool gated;
  const float* gain;  // [inputs], or null for no RMS norm.
  float epsilon;
  const float* bias;      // [outputs] or null
  const float* residual;  // Shaped like y, or null.
  float* y;               // [batch, tokens, width()]

  int64_t half() const { return (outputs + 1) / 2; }
  int64_t width() const { return gated ? half() : outputs; }
  int64_t panels() const { return (half() + kPanel - 1) / kPanel; }
  int64_t block() const { return coding == kFloats ? 2 * kPlanes : 32; }
  int64_t blocks() const { return (inputs + block() - 1) / block(); }
  int64_t visit_bytes() const { return block() / kPlanes * 2 * kPanel * bits / 8; }
  int64_t plane_bytes() const { return panels() * blocks() * visit_bytes(); }
  int64_t scale_vectors() const {  // Of a panel.
    const int64_t groups = group ? (inputs + group - 1) / group : 0;
    return kPairs * (coding == kTwoLevel ? groups + inputs / 64 : 2 * groups);
  }
};

// Up to kRows rows against one panel.
struct Tile {
  const char* x;  // [block][row]
  const char* weights;
  const Floats* scales;
  Coding coding;
  int group;
  int64_t blocks, plane_bytes;
  const char* ahead;  // Memory to ask for meanwhile, in every plane...
  int64_t pace;       // ...and this many bytes further with each block.
};

using Sums = Floats[kPairs][2];

}  // namespace specjax

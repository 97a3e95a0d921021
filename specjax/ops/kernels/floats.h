// Products with float32, bf16 and FP8 (E4M3) matrices, which are widened in registers.
//
// Each plane has two inputs of a block. FP8's scales are [panel][group][pair][half].
#pragma once

#include "product.h"

namespace specjax {

template <int kBits>
struct FloatTiles {
  struct Block {
    float x[2 * kPlanes];
  };

  static void Prepare(const float* x, Block& block) { std::memcpy(block.x, x, sizeof block); }

  // Of the four vectors at `w`, number 2 · input + half. A word holds one weight, two or four.
  static SPECJAX_INLINE Floats Widen(const char* w, int index) {
    const Words word = Load<Words>(w + index * kBits / 32 * sizeof(Words));
    if constexpr (kBits == 32) return (Floats)word;
    if constexpr (kBits == 16) return (Floats)(index % 2 ? word & 0xffff0000u : word << 16);
    // XLA flushes subnormal floats, so a subnormal weight is read as a normal one and put right.
    const Words top = word << (24 - 8 * index);
    const Floats normal = (Floats)((top >> 4 & 0x07f00000u) + (120u << 23));
    const Floats subnormal = 2 * normal - 0x1p-6f;
    return (Floats)((Words)(normal < subnormal ? normal : subnormal) | (top & 0x80000000u));
  }

  template <int kCount>
  __attribute__((noinline)) static void Multiply(Tile tile, Sums* out) {
    constexpr int kVisit = kPanel * kBits / 2;  // Bytes of a block in one plane.
    Sums sums[kCount] = {};
    for (int64_t block = 0; block < tile.blocks; ++block) {
      const char *w = tile.weights + block * kVisit, *ahead = tile.ahead + block * tile.pace;
      const float* x = reinterpret_cast<const Block*>(tile.x)[block * kCount].x;
      const Floats* scales =
          kBits == 8 ? tile.scales + int(block) * 2 * kPlanes / tile.group * 2 * kPairs : nullptr;
#pragma GCC unroll 1
      for (int plane = 0; plane < kPlanes; ++plane, x += 2) {
        SPECJAX_UNROLL
        for (int line = 0; line < kVisit; line += 64) __builtin_prefetch(ahead + line);
        SPECJAX_UNROLL
        for (int input = 0; input < 2; ++input) {
          SPECJAX_UNROLL
          for (int p = 0; p < kPairs; ++p) {
            Floats low = Widen(w + p * kVisit / kPairs, 2 * input);
            Floats high = Widen(w + p * kVisit / kPairs, 2 * input + 1);
            if (kBits == 8) low *= Load(scales + 2 * p), high *= Load(scales + 2 * p + 1);
            SPECJAX_UNROLL
            for (int r = 0; r < kCount; ++r) {
              sums[r][p][0] += low * x[r * 2 * kPlanes + input];
              sums[r][p][1] += high * x[r * 2 * kPlanes + input];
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
};

}  // namespace specjax

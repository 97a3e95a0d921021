// Products with matrices of integer codes, where a weight is scale · code − offset.
//
// As in llama.cpp, each block of 32 inputs is rounded to int8 with a scale of its own, and the dot
// products are of integers. A code is one nibble or two, because an unsigned nibble times a signed
// byte can be summed over a block in 16 bits. A word holds four inputs: the low nibbles for one
// output of a pair, and the high ones for the other.
//
//     weights[plane][panel][block][nibble, the highest first][the plane's words][pair]
//     kSymmetric: scales[panel][block][pair][half], and the offset is half the codes' range
//     kTwoLevel:  scales[panel][256 inputs]: [pair][scale, offset][half], then [group][pair], with
//                 four signed bytes in a word that multiply those four
#pragma once

#if defined(__SSSE3__)
#include <immintrin.h>
#endif

#include "product.h"

namespace specjax {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

#if SPECJAX_LANES == 16 && defined(__AVX512BW__)
#define SPECJAX_X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif SPECJAX_LANES == 8 && defined(__AVX2__)
#define SPECJAX_X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#elif SPECJAX_LANES == 4 && defined(__SSSE3__)
#define SPECJAX_X86(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
#endif

// In each lane, the dot product of four nibbles with four signed bytes, summed over calls.
class Dots {
 public:
#if SPECJAX_LANES == 16 && defined(__AVX512VNNI__)
  SPECJAX_INLINE void Add(Words nibbles, Words bytes) {
    sums_ = (Ints)_mm512_dpbusd_epi32((__m512i)sums_, (__m512i)nibbles, (__m512i)bytes);
  }
  SPECJAX_INLINE Ints Times(int16_t factor) const { return sums_ * int32_t{factor}; }

 private:
  Ints sums_ = {};
#else
#if defined(SPECJAX_X86)
  SPECJAX_INLINE void Add(Words nibbles, Words bytes) {
    sums_ += (Shorts)SPECJAX_X86(maddubs_epi16, nibbles, bytes);
    asm volatile("" : "+v"(sums_));  // Or GCC puts the additions off, and runs out of registers.
  }
  SPECJAX_INLINE Ints Times(int16_t factor) const {
    return (Ints)SPECJAX_X86(madd_epi16, sums_, factor + Shorts{});
  }
#else
  SPECJAX_INLINE void Add(Words nibbles, Words bytes) {
    const Shorts n = (Shorts)nibbles, even = (Shorts)((bytes & 0x00ff00ffu) << 8) >> 8;
    sums_ += (n & 0xff) * even + (n >> 8) * ((Shorts)bytes >> 8);
  }
  SPECJAX_INLINE Ints Times(int16_t factor) const {
    return (((Ints)((Words)sums_ << 16) >> 16) + ((Ints)sums_ >> 16)) * int32_t{factor};
  }
#endif

 private:
  Shorts sums_ = {};
#endif
};

template <int kBits, int kGroup>
struct IntegerTiles {
  static constexpr int kGroups = 32 / kGroup, kNibbles = kBits / 4, kWords = 8 / kPlanes;
  static constexpr int kVisit = kNibbles * kWords * kPairs * sizeof(Words);

  struct Block {
    int8_t x[32];
    float step, sums[kGroups];  // An input is step · x. The sums are of the inputs, so rounded.
  };

  static void Prepare(const float* x, Block& block) {
    Floats peaks = {}, sums[kGroups] = {};
    for (int i = 0; i < 32; i += kLanes) peaks = Max(peaks, Max(Load(x + i), -Load(x + i)));
    block.step = std::max(Highest(peaks), 1e-30f) / 127;
    for (int i = 0; i < 32; i += kLanes) {
      // Some builds would fuse a product with the sum, and round ties the other way.
      const Floats rounded = Load(x + i) / block.step + 0x1.8p23f - 0x1.8p23f;
      const Bytes bytes = __builtin_convertvector(__builtin_convertvector(rounded, Ints), Bytes);
      std::memcpy(block.x + i, &bytes, sizeof bytes);
      sums[i / kGroup] += rounded;
    }
    for (int g = 0; g < kGroups; ++g) block.sums[g] = Sum(sums[g]) * block.step;
  }

  static SPECJAX_INLINE void Scales(const Tile& tile, int group, int p, int half, Floats& scale,
                                    Floats& offset) {
    if (tile.coding == kSymmetric) {
      scale = Load(tile.scales + (group * kPairs + p) * 2 + half);
      offset = scale * float(1 << (kBits - 1));
      return;
    }
    constexpr uint32_t kShared = 256 / kGroup;
    const Floats* shared = tile.scales + group / kShared * (4 + kShared) * kPairs;
    const Words word = Load<Words>(shared + (4 + group % kShared) * kPairs + p);
    const auto factor = [&](int index) {
      const Floats own = __builtin_convertvector((Ints)(word << (24 - 8 * index)) >> 24, Floats);
      return own * Load(shared + 4 * p + index);
    };
    scale = factor(half), offset = factor(2 + half);
  }

  template <int kCount>
  static SPECJAX_INLINE void AddGroup(const Tile& tile, int block, int g, Sums* sums) {
    const Block* rows = reinterpret_cast<const Block*>(tile.x) + block * kCount;
    SPECJAX_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      Ints totals[kCount][2] = {};
      SPECJAX_UNROLL
      for (int n = 0; n < kNibbles; ++n) {
        Dots dots[kCount][2];
        const int first = g * kPlanes / kGroups;
        const char* w = tile.weights + first * tile.plane_bytes + int64_t{block} * kVisit;
        const char* ahead = tile.ahead + first * tile.plane_bytes + block * tile.pace + 64 * n;
        const int8_t* x = rows->x + g * kGroup;
        const auto visit = [&]() __attribute__((always_inline)) {
          if (p == 0) __builtin_prefetch(ahead);
          SPECJAX_UNROLL
          for (int word = 0; word < kWords; ++word, x += 4) {
            const Words both = Load<Words>(w + ((n * kWords + word) * kPairs + p) * sizeof(Words));
            const Words low = both & 0x0f0f0f0fu, high = both >> 4 & 0x0f0f0f0fu;
            SPECJAX_UNROLL
            for (int r = 0; r < kCount; ++r) {
              const Words bytes = Load<uint32_t>(x + r * sizeof(Block)) + Words{};
              dots[r][0].Add(low, bytes), dots[r][1].Add(high, bytes);
            }
          }
          w += tile.plane_bytes, ahead += tile.plane_bytes;
        };
        if constexpr (kNibbles == 1) {
          SPECJAX_UNROLL
          for (int plane = 0; plane < kPlanes; ++plane) visit();
        } else {  // Unrolled, two nibbles are slower.
#pragma GCC unroll 1
          for (int plane = 0; plane < kPlanes / kGroups; ++plane) visit();
        }
        SPECJAX_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const int16_t place = n + 1 < kNibbles ? 16 : 1;
          totals[r][0] += dots[r][0].Times(place), totals[r][1] += dots[r][1].Times(place);
        }
      }
      SPECJAX_UNROLL
      for (int half = 0; half < 2; ++half) {
        Floats scale, offset;
        Scales(tile, block * kGroups + g, p, half, scale, offset);
        SPECJAX_UNROLL
        for (int r = 0; r < kCount; ++r) {
          sums[r][p][half] += __builtin_convertvector(totals[r][half], Floats) * rows[r].step * scale;
          sums[r][p][half] -= offset * rows[r].sums[g];
        }
      }
    }
  }

  template <int kCount>
  __attribute__((noinline)) static void Multiply(Tile tile, Sums* out) {
    std::memset(out, 0, kCount * sizeof(Sums));
    for (int block = 0; block < tile.blocks; ++block)
      for (int g = 0; g < kGroups; ++g) AddGroup<kCount>(tile, block, g, out);
  }
};

}  // namespace specjax

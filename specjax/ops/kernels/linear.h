// A matrix product that reads each weight from memory once for all rows.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <vector>

#include "floats.h"
#include "integers.h"
#include "threads.h"

namespace specjax {

// Picks the tile compiled for `count` rows.
template <typename Tiles, int kCount = kRows>
void Multiply(int count, const Tile& tile, Sums* out) {
  if constexpr (kCount > 1) {
    if (count < kCount) return Multiply<Tiles, kCount - 1>(count, tile, out);
  }
  Tiles::template Multiply<kCount>(tile, out);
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
template <typename Tiles>
class Rows {
 public:
  explicit Rows(const Linear& op)
      : op_(op), blocks_(op.blocks()), visit_bytes_(op.visit_bytes()),
        plane_bytes_(op.plane_bytes()), scale_vectors_(op.scale_vectors()) {
    live_.reserve(op.batch * op.tokens);
    for (int64_t b = 0; b < op.batch; ++b) {
      const int64_t count = std::clamp<int64_t>(op.count[b], 0, op.tokens);
      for (int64_t t = 0; t < count; ++t) live_.push_back(b * op.tokens + t);
      std::fill_n(op.y + (b * op.tokens + count) * op.width(), (op.tokens - count) * op.width(), 0.f);
    }
    for (int64_t tile = 0, tiles = (count() + kRows - 1) / kRows; tile < tiles; ++tile)
      edges_.push_back(count() * (tile + 1) / tiles);
    x_ = reinterpret_cast<Block*>(Scratch(count() * blocks_ * sizeof(Block)));
  }

  int64_t count() const { return live_.size(); }
  int64_t tiles() const { return edges_.size() - 1; }

  void Gather(int64_t tile) {
    thread_local std::vector<float> scratch;
    const int64_t first = edges_[tile], size = edges_[tile + 1] - first, block = op_.block();
    scratch.resize(blocks_ * block);
    float* const row = scratch.data();
    std::fill(row + op_.inputs, row + scratch.size(), 0.f);
    for (int64_t r = 0; r < size; ++r) {
      const float* x = op_.x + live_[first + r] * op_.inputs;
      op_.gain ? RmsNorm(x, op_.gain, op_.epsilon, op_.inputs, row)
               : (void)std::copy_n(x, op_.inputs, row);
      for (int64_t i = 0; i < blocks_; ++i)
        Tiles::Prepare(row + i * block, x_[first * blocks_ + i * size + r]);
    }
  }

  void MultiplyPanel(int64_t first_tile, int tiles, int64_t panel) const {
    constexpr int64_t kAhead = kLanes == 16 ? 768 : 1024;  // Bytes, in each plane.
    const int64_t bytes = blocks_ * visit_bytes_, pace = int(visit_bytes_) / tiles;
    const char* w = op_.weights + panel * bytes;
    for (int t = 0; t < tiles; ++t) {
      const int64_t first = edges_[first_tile + t], size = edges_[first_tile + t + 1] - first;
      // Later tiles find the panel in the cache, so together they fetch the next one.
      const char* ahead = w + (tiles == 1 ? kAhead : bytes + t * pace * blocks_);
      const Tile tile = {reinterpret_cast<const char*>(x_ + first * blocks_), w,
                         op_.scales + panel * scale_vectors_, op_.coding, op_.group, blocks_,
                         plane_bytes_, ahead, pace};
      Sums sums[kRows];
      Multiply<Tiles>(size, tile, sums);
      for (int r = 0; r < size; ++r) WriteOutputs(op_, live_[first + r], panel, sums[r]);
    }
  }

 private:
  using Block = typename Tiles::Block;

  const Linear& op_;
  const int64_t blocks_, visit_bytes_, plane_bytes_, scale_vectors_;
  std::vector<int64_t> live_, edges_ = {0};
  Block* x_;
};

template <typename Tiles>
void RunWith(const Linear& op, const Pool& pool) {
  Rows<Tiles> rows(op);
  const int64_t tiles = rows.tiles(), values = rows.count() * op.inputs;
  ParallelFor(pool, tiles, 4 * values, [&](int64_t tile) { rows.Gather(tile); });
  // Many tiles go in groups that stay in the second-level cache while the weights stream past.
  constexpr int64_t kGroup = 8, kRun = 2;  // A thread claims a run of panels at a time.
  const int groups = (tiles + kGroup - 1) / kGroup, panels = op.panels();
  const int runs = (panels + kRun - 1) / kRun;
  ParallelFor(pool, groups * runs, values * op.outputs, [&](int item) {
    const int group = item / runs, first = int(tiles) * group / groups;
    const int size = int(tiles) * (group + 1) / groups - first, begin = item % runs * kRun;
    for (int panel = begin; panel < std::min<int>(begin + kRun, panels); ++panel)
      rows.MultiplyPanel(first, size, panel);
  });
}

inline void Run(const Linear& op, const Pool& pool) {
  if (op.coding == kFloats) {
    if (op.bits == 32) return RunWith<FloatTiles<32>>(op, pool);
    return op.bits == 16 ? RunWith<FloatTiles<16>>(op, pool) : RunWith<FloatTiles<8>>(op, pool);
  }
  if (op.bits == 4) return RunWith<IntegerTiles<4, 32>>(op, pool);
  op.group == 32 ? RunWith<IntegerTiles<8, 32>>(op, pool) : RunWith<IntegerTiles<8, 16>>(op, pool);
}

}  // namespace specjax

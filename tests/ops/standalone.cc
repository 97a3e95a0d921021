// Runs the kernels on fixed inputs of odd shapes, on two threads and without XLA, and prints the
// results. Every buffer has its exact size, so that a sanitiser sees any access past one.
#include <cstdio>

#include "attention.h"
#include "linear.h"
#include "top.h"

using namespace specjax;

// Values that bf16 holds exactly, by their place alone.
float Value(uint32_t place) { return int((place * 2654435761u) >> 24) / 128.f - 1; }

std::vector<float> Values(int64_t size, uint32_t seed) {
  std::vector<float> values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = Value(i * i + seed);
  return values;
}

void Print(const std::vector<float>& values) {
  for (float value : values) std::printf("%.9g\n", value);
}

int main() {
  const Pool pool = {2, [](void (*task)()) { std::thread(task).detach(); }};
  const int32_t count[] = {19, 1}, start[] = {45, 0};
  for (bool gated : {false, true}) {
    const int64_t inputs = 77, outputs = gated ? 106 : 105;
    Linear op = {2, 19, inputs, outputs};
    op.bits = 16, op.gated = gated, op.count = count, op.epsilon = 1e-5;
    std::vector<uint16_t> weights(kPlanes * op.plane_bytes() / 2);
    for (int64_t row = 0; row < outputs; ++row) {
      for (int64_t i = 0, pair = row % op.half(); i < inputs; ++i) {
        const Words bits = (Words)Splat(Value((row * inputs + i) * (i + 3)));
        const int64_t visit = (i / 2 % kPlanes * op.panels() + pair / kPanel) * op.blocks() + i / op.block();
        const int64_t vector = (visit * kPairs + pair % kPanel / kLanes) * 2 + i % 2;
        weights[(vector * kLanes + pair % kLanes) * 2 + row / op.half()] = bits[0] >> 16;
      }
    }
    const auto x = Values(38 * inputs, 1), gain = Values(inputs, 2), bias = Values(outputs, 3);
    auto y = Values(38 * op.width(), 4), residual = y;
    op.x = x.data(), op.weights = (const char*)weights.data(), op.gain = gain.data();
    op.bias = bias.data(), op.residual = residual.data(), op.y = y.data();
    Run(op, pool);
    Print(y);
  }
  for (int bits : {4, 8}) {  // Codes and scales are all alike, so that any layout gives the same.
    Linear op = {2, 19, 77, 105};
    op.coding = kSymmetric, op.bits = bits, op.group = 32, op.count = count;
    const std::vector<char> codes(kPlanes * op.plane_bytes(), 0xdd);
    const std::vector<Floats> scales(op.panels() * op.scale_vectors(), Splat(1.f / 512));
    const auto x = Values(38 * 77, 1);
    std::vector<float> y(38 * op.width());
    op.x = x.data(), op.weights = codes.data(), op.scales = scales.data(), op.y = y.data();
    Run(op, pool);
    Print(y);
  }
  for (int64_t window : {0, 10}) {
    const int64_t heads = 4, kv_heads = 2, dim = 48, slots = 64;
    const int32_t table[] = {5, 0, 7, 2, 3, 6, 1, 4};
    const Pages whole = {nullptr, 1, kv_heads, slots, dim}, paged = {table, 4, kv_heads, 16, dim};
    std::vector<int32_t> positions(38);
    bool mask[38 * 19];
    for (int t = 0; t < 38; ++t) {
      positions[t] = start[t / 19] + t % 19;
      for (int other = 0; other < 19; ++other) mask[t * 19 + other] = other <= t % 19;
    }
    const auto qkv = Values(38 * 8 * dim, 5), cos = Values(19 * dim, 6), sin = Values(19 * dim, 7);
    const auto gain = Values(dim, 8);
    auto keys = Values(4 * slots * dim, 9), values = Values(4 * slots * dim, 10);
    auto out = Values(38 * heads * dim, 11);
    Run({2, 19, heads, kv_heads, dim, slots, window, qkv.data(), start, count, positions.data(),
         mask, cos.data(), sin.data(), gain.data(), gain.data(), 1e-6, window ? whole : paged,
         keys.data(), values.data(), out.data()},
        pool);
    Print(keys);
    Print(out);
  }
  for (int64_t width : {3, 301}) {
    const auto x = Values(38 * width, 12);
    std::vector<float> values(38 * 3), totals(38);
    std::vector<int32_t> indices(38 * 3);
    Run(Top{2, 19, width, 3, x.data(), count, values.data(), indices.data(), totals.data()}, pool);
    Print(totals);
    Print({indices.begin(), indices.end()});
  }
}

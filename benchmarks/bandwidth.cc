// Prints the GB/s at which all cores read memory, with the best of several access patterns.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

struct alignas(64) Line {
  uint64_t words[8];
};
constexpr int64_t kLines = (512 << 20) / sizeof(Line);
volatile uint64_t sink;

void Read(const Line* lines, int64_t count, int streams) {
  uint64_t sum = 0;
  for (int64_t i = 0, each = count / streams; i < each; ++i) {
    for (int s = 0; s < streams; ++s) {
      __builtin_prefetch(lines + s * each + i + 64 / streams);
      sum += lines[s * each + i].words[0];  // The whole line comes from memory.
    }
  }
  sink = sum;
}

int main(int, char** arguments) {
  const int64_t threads = std::atoi(arguments[1]), share = kLines / threads;
  const std::vector<Line> lines(kLines, Line{{1}});
  double best = 0;
  for (int trial = 0; trial < 40; ++trial) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int t = 0; t < threads; ++t)
      readers.emplace_back(Read, &lines[t * share], share, 1 << trial % 5);
    for (std::thread& reader : readers) reader.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    best = std::max(best, threads * share * sizeof(Line) / taken.count() / 1e9);
  }
  std::printf("%.1f\n", best);
}

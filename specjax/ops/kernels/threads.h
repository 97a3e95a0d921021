// A parallel loop on borrowed threads, for jobs that last tens of microseconds.
//
// The caller works too and waits only for items that a helper has begun, so a helper that is
// late, or that loses its core to another process, costs little.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace specjax {

struct Pool {
  int threads;
  std::function<void(void (*)())> schedule;
};

inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Memory that the calling thread keeps from one kernel to the next. It begins on a cache line.
inline char* Scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) <= bytes) lines.resize(bytes / sizeof(Line) + 1);
  return reinterpret_cast<char*>(lines.data());
}

// Each worker starts on a range of its own, so that it reads memory in one long stream, and then
// takes what is left of the others'.
class Job {
 public:
  Job(int64_t items, int workers, std::function<void(int64_t)> work)
      : items_(items), ranges_(workers), work_(std::move(work)) {
    for (int i = 0; i < workers; ++i) {
      ranges_[i].next = items * i / workers;
      ranges_[i].end = items * (i + 1) / workers;
    }
  }

  void Work(size_t worker) {
    if (worker >= ranges_.size()) return;
    int64_t done = 0;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(worker + i) % ranges_.size()];
      for (int64_t item; (item = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;) {
        work_(item);
        ++done;
      }
    }
    done_.fetch_add(done, std::memory_order_release);
  }

  void Help() { Work(joined_.fetch_add(1, std::memory_order_relaxed)); }

  void Wait() const {
    for (int spins = 0; done_.load(std::memory_order_acquire) < items_; ++spins)
      spins < 2000 ? Pause() : std::this_thread::yield();
  }

 private:
  struct alignas(128) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t items_;
  std::vector<Range> ranges_;
  const std::function<void(int64_t)> work_;
  std::atomic<int64_t> done_{0};
  std::atomic<size_t> joined_{1};  // Worker 0 is the caller.
};

// The newest job. Waking a thread takes as long as a small product does, so a helper that has
// finished watches the board briefly before it gives its thread back to the pool.
struct Board {
  std::shared_ptr<Job> job;
  std::atomic<uint64_t> posts{0};
  std::atomic<int> helpers{0};
};
inline Board& board = *new Board;  // Never destroyed: a helper may outlive main().
constexpr std::chrono::microseconds kLinger{60};

inline void Helper() {
  using Clock = std::chrono::steady_clock;
  uint64_t seen = 0;
  for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline; Pause()) {
    const uint64_t posts = board.posts.load(std::memory_order_acquire);
    if (posts == seen) continue;
    seen = posts;
    std::atomic_load(&board.job)->Help();
    deadline = Clock::now() + kLinger;
  }
  --board.helpers;
}

// Calls work(0) … work(items - 1). `products` is the job's size in multiply-adds.
inline void ParallelFor(const Pool& pool, int64_t items, int64_t products,
                        std::function<void(int64_t)> work) {
  constexpr int64_t kProductsPerWorker = 1 << 15;
  const int workers = std::min({int64_t{pool.threads}, items, products / kProductsPerWorker});
  if (workers <= 1) {
    for (int64_t item = 0; item < items; ++item) work(item);
    return;
  }
  const auto job = std::make_shared<Job>(items, workers, std::move(work));
  std::atomic_store(&board.job, job);
  board.posts.fetch_add(1, std::memory_order_release);
  for (int missing = workers - 1 - board.helpers; missing > 0; --missing) {
    ++board.helpers;
    pool.schedule(Helper);
  }
  job->Work(0);
  job->Wait();
}

}  // namespace specjax

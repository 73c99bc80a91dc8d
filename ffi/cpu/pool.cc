#include "cpu/pool.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

namespace jax_spec {
namespace {

// Long enough to bridge the host's work between two steps.
constexpr std::chrono::microseconds kSpinTime{1000};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// One thread's share of the tasks. Its owner takes from the front and others steal from the back.
class alignas(128) Share {
 public:
  void assign(uint32_t begin, uint32_t end) {
    range_.store({begin, end}, std::memory_order_release);
  }

  int64_t take(bool steal) {
    for (Range range = range_.load(); range.begin < range.end;) {
      const Range rest{range.begin + !steal, range.end - steal};
      if (range_.compare_exchange_weak(range, rest)) return steal ? rest.end : range.begin;
    }
    return -1;
  }

 private:
  struct alignas(8) Range {
    uint32_t begin, end;
  };
  std::atomic<Range> range_{Range{0, 0}};
};

// Memory would idle between regions, which is a fifth of a small model's step. But each pass
// streams its weights in the same order, so a waiting thread fetches its share of the next ones.
class Forecast {
 public:
  void observe(Stream stream) {
    if (successors_.size() > 1 << 16) successors_.clear();
    successors_[last_] = stream;
    const Stream next = successors_[last_ = stream.begin];
    begin_.store(next.begin, std::memory_order_relaxed);
    end_.store(next.end, std::memory_order_relaxed);
  }

  // A stale or torn forecast is harmless, since a prefetch cannot fault.
  void fetch_some(int rank, int threads) const {
    constexpr uintptr_t kAtOnce = 512, kMost = 1 << 20;
    thread_local uintptr_t start = 0, fetched = 0;
    const uintptr_t begin = begin_.load(std::memory_order_relaxed);
    const uintptr_t share = (end_.load(std::memory_order_relaxed) - begin) / threads;
    if (start != begin + rank * share) start = begin + rank * share, fetched = 0;
    if (fetched >= std::min(share, kMost)) return relax();
    for (const uintptr_t end = fetched + kAtOnce; fetched < end; fetched += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + fetched), 0, 2);
    }
  }

 private:
  std::unordered_map<uintptr_t, Stream> successors_;
  uintptr_t last_ = 0;
  alignas(128) std::atomic<uintptr_t> begin_{0};
  std::atomic<uintptr_t> end_{0};
};

class Pool {
 public:
  // Made inside a handler, so that the workers inherit its flush-to-zero mode and round alike.
  explicit Pool(int threads) : shares_(threads) {
    for (int rank = 1; rank < threads; ++rank) std::thread([this, rank] { serve(rank); }).detach();
  }

  // The caller works too and waits only for claimed tasks, so a sleeping worker delays nothing.
  bool try_run(int64_t count, void (*task)(const void*, int64_t), const void* context,
               Stream stream) {
    std::unique_lock lock(busy_, std::try_to_lock);
    if (!lock) return false;
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    const int64_t threads = shares_.size();
    for (int64_t rank = 0; rank < threads; ++rank) {
      shares_[rank].assign(count * rank / threads, count * (rank + 1) / threads);
    }
    ++job_;
    job_.notify_all();
    if (stream.begin) forecast_.observe(stream);
    work(0);
    while (!spin_until(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
    return true;
  }

 private:
  // Spins until `done`, giving way to any thread that waits for this core. False if time ran out.
  template <class Done>
  bool spin_until(int rank, Done done) const {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 256; ++i) {
        if (done()) return true;
        forecast_.fetch_some(rank, shares_.size());
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  void serve(int rank) {
    for (uint32_t last = 0;; work(rank)) {
      if (!spin_until(rank, [&] { return job_.load() != last; })) job_.wait(last);
      last = job_.load();
    }
  }

  // A claimed task keeps its job alive, so `task_` is read only after a claim.
  void work(int rank) {
    int64_t finished = 0;
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(rank + offset) % shares_.size()];
      for (int64_t i; (i = share.take(offset > 0)) >= 0; ++finished) task_(context_, i);
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  std::mutex busy_;
  std::vector<Share> shares_;
  Forecast forecast_;
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<uint32_t> job_{0};
  alignas(128) std::atomic<int64_t> unfinished_{0};
};

// Threads beyond a container's quota would spin it away.
int usable_cores() {
  int64_t cores = std::thread::hardware_concurrency(), quota, period;
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) cores = CPU_COUNT(&set);
#endif
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)
    cores = std::min(cores, quota / period);
  return cores;
}

}  // namespace

int thread_count() {
  static const char* setting = std::getenv("JAX_SPEC_THREADS");
  static const int count = std::max(1, setting ? std::atoi(setting) : usable_cores());
  return count;
}

void expect_to_fill([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(start) + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (uintptr_t(start) + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context,
               Stream stream) {
  static Pool& pool = *new Pool(thread_count());  // never destroyed: its threads outlive main()
  // While another device or Engine has the pool, the cores are busy anyway.
  if (count > 1 && pool.try_run(count, task, context, stream)) return;
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

}  // namespace jax_spec

// A decoding step is hundreds of products of a few microseconds each, about what it takes to wake
// a thread. So workers spin for a moment after each job, and only then sleep.
#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "jquant.h"

namespace jquant {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(500);

std::atomic<int> wanted_threads{1};
thread_local jq_team borrowed_team = nullptr;
thread_local int borrowed_threads = 1;
thread_local bool in_task = false;

void run_one(void (*task)(const void*, int64_t), const void* context, int64_t index) {
  in_task = true;
  task(context, index);
  in_task = false;
}

// Spins until `ready`, for a microsecond or two; then lets any waiting thread have the core.
template <class Ready>
bool spin_briefly(Ready ready) {
  for (int i = 0; i < 64; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  // Returns false, having done nothing, if another caller has the pool.
  bool try_run(int64_t count, void (*task)(const void*, int64_t), const void* context,
               const Reads& reads) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return false;
    hire();
    task_ = task, context_ = context, count_ = count;
    next_ = reads.count ? &forecast_.after(reads) : nullptr;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    work([] {});
    while (!spin_briefly([&] { return unfinished_ == 0; })) {
    }
    return true;
  }

 private:
  void hire() {
    try {
      for (; threads_ < wanted_threads; ++threads_) {
        std::thread([this, rank = threads_] { serve(rank); }).detach();
      }
    } catch (const std::system_error&) {
      wanted_threads = threads_;  // The process may start no more.
    }
  }

  // A job cannot end while a claimed task is unfinished, so its fields are stable after a claim.
  template <class OnClaim>
  void work(OnClaim on_claim) {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      on_claim();
      run_one(task_, context_, count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void serve(int rank) {
    auto ready = [&] { return unclaimed_ > 0 && rank < wanted_threads; };
    Fetcher fetcher;
    for (;;) {
      while (!ready() && fetcher.step()) {
      }
      auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly(ready)) {
        if (std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock<std::mutex> lock(bed_);
        ++sleepers_;
        // Woken too late for one job, it still spins for the next.
        if (!ready()) alarm_.wait(lock);
        --sleepers_;
        if (rank < wanted_threads) bedtime = std::chrono::steady_clock::now() + kSpinTime;
      }
      work([&] {
        if (next_) fetcher.start(*next_, rank - 1, threads_ - 1);
      });
    }
  }

  std::mutex owner_, bed_;
  std::condition_variable alarm_;
  Forecast forecast_;
  int threads_ = 1;
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  const Reads* next_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

// Never destroyed, as its workers outlive main. A forked child has none, and starts afresh.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

void run_borrowed(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) run_one(task, context, i);
  };
  borrowed_team([](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work, borrowed_threads, 0);
}

}  // namespace

int thread_count() {
  if (in_task) return 1;
  return borrowed_team ? borrowed_threads : wanted_threads.load();
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context,
               const Reads& reads) {
  if (count > 1 && thread_count() > 1) {
    if (borrowed_team) return run_borrowed(count, task, context);
    if (pool().try_run(count, task, context, reads)) return;
  }
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

}  // namespace jquant

void jq_use_threads(int count) { jquant::wanted_threads = count < 1 ? 1 : count; }

void jq_borrow_threads(jq_team team, int count) {
  jquant::borrowed_team = team;
  jquant::borrowed_threads = count < 1 ? 1 : count;
}

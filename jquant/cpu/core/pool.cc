// A decoding step is hundreds of products of a few microseconds each, about what it takes to wake
// a thread. So workers spin for a moment after each job, and only then sleep.
#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "jquant.h"

namespace jquant {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kMostThreads = 1024;

std::atomic<int> wanted_threads{1};
thread_local jq_team borrowed_team = nullptr;
thread_local int borrowed_threads = 1;
thread_local bool in_task = false;

void run_one(Task task, const void* context, int64_t index) {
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

// One thread's part of a job. A worker waits on its own seat, so a small job disturbs only the
// threads that it needs. A thread takes the same part of each job, whose data its cache may hold.
struct Seat {
  struct Part {
    Task task;
    const void* context;
    int64_t end;  // Of its tasks.
    int helped;   // With its own tasks done, the thread helps this many seats.
  };

  // A job cannot end while a claimed task is unfinished, so `part` is stable after a claim.
  // Returns that part's `helped`, or zero if there was no task.
  int work() {
    int helped = 0;
    for (int64_t left = unclaimed; left > 0; left = unclaimed) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      helped = part.helped;
      run_one(part.task, part.context, part.end - left);
      --unfinished;
    }
    return helped;
  }

  alignas(64) std::atomic<int64_t> unclaimed{0};
  std::atomic<int64_t> unfinished{0};
  std::atomic<bool> asleep{false};
  Part part;
  alignas(64) std::atomic<const void*> next_job{nullptr};
  std::atomic<int64_t> fetched{0};
  alignas(64) std::mutex bed;
  std::condition_variable alarm;
  std::unique_ptr<Forecast> forecast;
};

thread_local Seat* own_seat = nullptr;

class Pool {
 public:
  // Returns false, having done nothing, if another caller has the pool.
  bool try_run(int64_t count, Task task, const void* context) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return false;
    const int used = hire(smaller(count, wanted_threads));
    post(used, count, task, context);
    own_seat = seats_;
    for (int rank = 0; rank < used; ++rank) seats_[rank].work();
    own_seat = nullptr;
    for (int rank = 0; rank < used; ++rank) {
      const auto done = [&] { return seats_[rank].unfinished == 0; };
      while (!done() && (seats_[0].forecast->step() || !spin_briefly(done))) {
      }
    }
    return true;
  }

  int64_t head_start(const void* job) const {
    return seats_[1].next_job == job ? seats_[1].fetched.load() : 0;
  }

 private:
  // Returns how many of so many threads there are.
  int hire(int count) {
    try {
      for (; threads_ < count; ++threads_) {
        seats_[threads_].forecast = std::make_unique<Forecast>();
        if (threads_) std::thread([this, rank = threads_] { serve(rank); }).detach();
      }
    } catch (const std::system_error&) {
      wanted_threads = threads_;  // The process may start no more.
    }
    return smaller(threads_, count);
  }

  void post(int used, int64_t count, Task task, const void* context) {
    for (int rank = 0; rank < used; ++rank) {
      Seat& seat = seats_[rank];
      seat.part = {task, context, count * (rank + 1) / used, count > used ? used : 0};
      const int64_t tasks = seat.part.end - count * rank / used;
      seat.unfinished.store(tasks, std::memory_order_relaxed);
      seat.unclaimed.store(tasks, std::memory_order_release);
    }
    for (Seat* seat = seats_ + 1; seat < seats_ + used; ++seat) {
      if (!seat->asleep) continue;
      std::lock_guard<std::mutex> lock(seat->bed);
      seat->alarm.notify_one();
    }
  }

  [[noreturn]] void serve(int rank) {
    for (own_seat = seats_ + rank;;) {
      wait(*own_seat);
      const int helped = own_seat->work();
      for (int i = 1; i < helped; ++i) seats_[(rank + i) % helped].work();
    }
  }

  static void wait(Seat& seat) {
    const auto ready = [&] { return seat.unclaimed > 0; };
    Forecast& forecast = *seat.forecast;
    seat.next_job.store(forecast.next_job(), std::memory_order_relaxed);
    do {
      seat.fetched.store(forecast.fetched(), std::memory_order_relaxed);
    } while (!ready() && forecast.step());

    auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_briefly(ready)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock<std::mutex> lock(seat.bed);
      seat.asleep = true;
      // It may sleep through a job that was posted just now, whose caller then does this part too.
      // Woken too late for one job, it still spins for the next.
      if (!ready()) seat.alarm.wait(lock);
      seat.asleep = false;
      bedtime = std::chrono::steady_clock::now() + kSpinTime;
    }
  }

  std::mutex owner_;
  int threads_ = 0;
  Seat seats_[kMostThreads];
};

// Never destroyed, as its workers outlive main. A forked child has none, and starts afresh.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

void run_borrowed(int64_t count, Task task, const void* context) {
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

void will_read(const Reads& reads) {
  if (own_seat) own_seat->forecast->note(reads);
}

int64_t head_start(const void* job) { return borrowed_team ? 0 : pool().head_start(job); }

void run_tasks(int64_t count, Task task, const void* context) {
  if (count > 1 && thread_count() > 1) {
    if (borrowed_team) return run_borrowed(count, task, context);
    if (pool().try_run(count, task, context)) return;
  }
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

}  // namespace jquant

void jq_use_threads(int count) {
  jquant::wanted_threads = std::clamp(count, 1, jquant::kMostThreads);
}

void jq_borrow_threads(jq_team team, int count) {
  jquant::borrowed_team = team;
  jquant::borrowed_threads = count < 1 ? 1 : count;
}

// The threads that share a product.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#include "forecast.h"

namespace jquant {

// Inside a task it is 1.
int thread_count();

// Runs `task(context, i)` for each i below `count`, and returns when all are done. The caller
// takes tasks too, so it never waits for a thread to wake. Tasks must not throw. `reads` lists the
// weights that the tasks stream from memory, if any.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context,
               const Reads& reads);

template <class Task>
void parallel_for(int64_t count, const Task& task, const Reads& reads = {}) {
  auto call = [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); };
  run_tasks(count, call, &task, reads);
}

// Gives each thread whole ranges of up to `step` items. What a task allocates then never passes
// between cores, and any parallel_for inside it runs in place.
template <class Task>
void for_each_range(int64_t count, int64_t step, const Task& task, const Reads& reads = {}) {
  std::atomic<bool> exhausted{false};
  const auto run = [&](int64_t i) {
    try {
      task(Range{i * step, smaller(i * step + step, count)});
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  };
  parallel_for(ceil_div(count, step), run, reads);
  if (exhausted) throw std::bad_alloc();
}

}  // namespace jquant

// The threads that share a product.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#include "forecast.h"

namespace jquant {

// Inside a task it is 1.
int thread_count();

using Task = void (*)(const void* context, int64_t index);

// Runs the task for each index below `count`, and returns when all are done. The caller starts
// with the first, and then takes any that is left, so it never waits for a thread to wake. Tasks
// must not throw.
void run_tasks(int64_t count, Task task, const void* context);

// A task tells of the weights that it is about to stream from memory.
void will_read(const Reads& reads);

// The bytes of this job that a worker has fetched already, while the caller was busy.
int64_t head_start(const void* job);

template <class Function>
void parallel_for(int64_t count, const Function& task) {
  auto call = [](const void* f, int64_t i) { (*static_cast<const Function*>(f))(i); };
  run_tasks(count, call, &task);
}

// Gives each thread whole ranges of up to `step` items. What a task allocates then never passes
// between cores, and any parallel_for inside it runs in place.
template <class Function>
void for_each_range(int64_t count, int64_t step, const Function& task) {
  std::atomic<bool> exhausted{false};
  const auto run = [&](int64_t i) {
    try {
      task(Range{i * step, smaller(i * step + step, count)});
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  };
  parallel_for(ceil_div(count, step), run);
  if (exhausted) throw std::bad_alloc();
}

}  // namespace jquant

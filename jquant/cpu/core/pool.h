// The threads that share a product.
#pragma once

#include <cstdint>

#include "forecast.h"

namespace jquant {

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

}  // namespace jquant

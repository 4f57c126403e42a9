// Decoding is limited by memory, which would stand idle between products while one thread runs
// XLA's small ops. A model calls its products in the same order at every step, so the workers use
// that time to fetch the start of the weights that came next the last time.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace jquant {

// The buffers that a product reads. They may have been freed: a prefetch never faults.
struct Reads {
  static constexpr int kMost = 9;
  jq_buffer buffers[kMost];
  int count = 0;

  void add(jq_buffer buffer) {
    if (count < kMost) buffers[count++] = buffer;
  }
};

// Remembers which product followed which. Not thread-safe.
class Forecast {
 public:
  const Reads& after(const Reads& now) {
    const uint64_t hash = reinterpret_cast<uintptr_t>(now.buffers[0].data) * 0x9E3779B97F4A7C15u;
    uint64_t slot = hash >> (64 - kSlotBits);
    for (int tries = 0; tries < 4 && keys_[slot] && keys_[slot] != hash; ++tries) {
      slot = (slot + 1) % (1 << kSlotBits);
    }
    if (keys_[slot] != hash) keys_[slot] = hash, next_[slot] = {};
    next_[last_] = now;
    last_ = slot;
    return next_[slot];
  }

 private:
  static constexpr int kSlotBits = 10;
  uint64_t keys_[1 << kSlotBits] = {}, last_ = 0;
  Reads next_[1 << kSlotBits] = {};
};

// One worker's share of the fetching. It moves through all the buffers in proportion, as the
// kernels will.
class Fetcher {
 public:
  void start(const Reads& reads, int worker, int workers) {
    int64_t total = 0;
    for (int i = 0; i < reads.count; ++i) total += reads.buffers[i].bytes;
    reads_ = reads, step_ = worker, stride_ = workers, steps_ = total / kStepBytes;
  }

  // Fetches a little more, or returns false if there is no more to fetch.
  bool step() {
    if (step_ >= steps_ || step_ / stride_ * kStepBytes >= kMostBytes) return false;
    for (int i = 0; i < reads_.count; ++i) {
      const int64_t share = reads_.buffers[i].bytes / steps_;
      for (int64_t at = step_ * share; at < (step_ + 1) * share; at += 64) {
        prefetch(reads_.buffers[i].data, at);
      }
    }
    step_ += stride_;
    return true;
  }

 private:
  // The most should fit a core's L2 cache.
  static constexpr int64_t kStepBytes = 8 << 10, kMostBytes = 768 << 10;
  Reads reads_;
  int64_t step_ = 0, stride_ = 1, steps_ = 0;
};

}  // namespace jquant

// Decoding is limited by memory, which would stand idle between products while one thread runs
// XLA's small ops. A model calls its products in the same order at every step, so each thread uses
// that time to fetch what it read next the last time. It fetches only for itself, as another core's
// cache can be further away than memory.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace jquant {

// Some columns of a matrix, in bytes.
struct Strip {
  const char* data;
  int64_t width, stride, rows;
};

// What a thread reads in one job, which `job` names. It may have been freed: prefetches never
// fault.
struct Reads {
  static constexpr int kMost = 8;
  const void* job = nullptr;
  Strip strips[kMost];
  int count = 0;

  void add(Strip strip) {
    if (count < kMost) strips[count++] = strip;
  }
};

// One thread's memory of which job followed which, and its progress in fetching the next.
class Forecast {
 public:
  void note(const Reads& now) {
    if (now.job == last_->job) return;  // A task taken over from another thread.
    last_->next = now;
    last_ = &entry_of(now.job);
    strip_ = row_ = column_ = fetched_ = 0;
  }

  const void* next_job() const { return last_->next.job; }
  int64_t fetched() const { return fetched_; }

  // Fetches a little more, or returns false if there is no more to fetch.
  bool step() {
    for (const int64_t goal = fetched_ + kStepBytes; fetched_ < goal; fetched_ += 64) {
      if (strip_ == last_->next.count || fetched_ >= kMostBytes) return false;
      const Strip& strip = last_->next.strips[strip_];
      prefetch(strip.data, row_ * strip.stride + column_);
      if ((column_ += 64) < strip.width) continue;
      column_ = 0;
      if (++row_ == strip.rows) row_ = 0, ++strip_;
    }
    return true;
  }

 private:
  struct Entry {
    const void* job = nullptr;
    Reads next;
  };

  Entry& entry_of(const void* job) {
    uint64_t slot = reinterpret_cast<uintptr_t>(job) * 0x9E3779B97F4A7C15u >> (64 - kSlotBits);
    for (int tries = 0; tries < 4 && entries_[slot].job && entries_[slot].job != job; ++tries) {
      slot = (slot + 1) % (1 << kSlotBits);
    }
    if (entries_[slot].job != job) entries_[slot] = {job, {}};
    return entries_[slot];
  }

  // The most should fit a core's L2 cache.
  static constexpr int64_t kStepBytes = 4 << 10, kMostBytes = 768 << 10;
  static constexpr int kSlotBits = 10;
  Entry entries_[1 << kSlotBits] = {}, *last_ = entries_;
  int64_t strip_ = 0, row_ = 0, column_ = 0, fetched_ = 0;
};

}  // namespace jquant

// The processor's tick counter where it is steady, and the monotonic clock elsewhere.
#pragma once

#include <atomic>
#include <cstdint>

namespace torch_ext::clock {

// A tick count and the monotonic clock, read together.
struct Reading {
  uint64_t ticks;
  int64_t ns;
};

namespace detail {
extern std::atomic<bool> use_counter;
uint64_t slow_ticks();

inline uint64_t counter() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
  uint64_t value;
  asm volatile("mrs %0, cntvct_el0" : "=r"(value));
  return value;
#else
  return 0;
#endif
}
}  // namespace detail

inline bool uses_counter() {
  return detail::use_counter.load(std::memory_order_relaxed);
}

// A caller may keep the answer of uses_counter() for the length of a capture.
inline uint64_t ticks(bool from_counter = uses_counter()) {
  if (from_counter) [[likely]] {
    return detail::counter();
  }
  return detail::slow_ticks();
}

Reading read();
int64_t unix_ns();

// Measured from `since` to now, or over the life of the process if that is too short to tell.
double ns_per_tick(Reading since);

// The fewest ticks by which two readings still differ once they are rounded to whole nanoseconds.
uint8_t ticks_told_apart(double ns_per_tick);

const char* source();

// For tests: each reading is `step_ns` after the last, on a counter that ticks every `tick_ns`. A step of 0
// gives the real clock back.
void use_fake(uint64_t step_ns, double tick_ns);

}  // namespace torch_ext::clock

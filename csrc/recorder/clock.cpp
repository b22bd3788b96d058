#include "recorder/clock.h"

#include <chrono>
#include <cstdlib>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace torch_ext::clock {
namespace {

bool counter_is_steady() {
  const char* chosen = std::getenv("TORCH_EXT_CLOCK");
  if (chosen && std::string_view(chosen) == "monotonic") return false;
#if defined(__x86_64__)
  constexpr unsigned kPowerLeaf = 0x80000007, kInvariantBit = 1 << 8;
  unsigned a, b, c, d;
  return __get_cpuid(kPowerLeaf, &a, &b, &c, &d) && (d & kInvariantBit);
#elif defined(__aarch64__)
  return true;
#else
  return false;
#endif
}

template <typename Clock>
int64_t now() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

std::atomic<uint64_t> fake_step{0}, fake_now{0};

}  // namespace

std::atomic<bool> detail::use_counter{counter_is_steady()};

namespace {
const Reading first_reading = read();
}

uint64_t detail::slow_ticks() {
  const uint64_t step = fake_step.load(std::memory_order_relaxed);
  return step ? fake_now += step : now<std::chrono::steady_clock>();
}

Reading read() {
  if (!detail::use_counter) return {ticks(), 0};
  // The tightest of a few tries, since the thread may be preempted between the two clocks.
  Reading best{};
  uint64_t narrowest = UINT64_MAX;
  for (int attempt = 0; attempt < 4; ++attempt) {
    const uint64_t before = ticks();
    const int64_t ns = now<std::chrono::steady_clock>();
    const uint64_t width = ticks() - before;
    if (width < narrowest) {
      narrowest = width;
      best = {before + width / 2, ns};
    }
  }
  return best;
}

int64_t unix_ns() {
  return fake_step ? 0 : now<std::chrono::system_clock>();
}

double ns_per_tick(Reading since) {
  if (!detail::use_counter) return 1;
  constexpr int64_t kLongEnoughNs = 10'000'000, kShortestNs = 200'000;
  Reading last = read();
  if (last.ns - since.ns < kLongEnoughNs) since = first_reading;
  while (last.ns - since.ns < kShortestNs) last = read();
  return static_cast<double>(last.ns - since.ns) / static_cast<double>(last.ticks - since.ticks);
}

const char* source() {
  return fake_step ? "fake" : detail::use_counter ? "counter" : "monotonic";
}

void use_fake(uint64_t step_ns) {
  fake_step = step_ns;
  detail::use_counter = step_ns == 0 && counter_is_steady();
}

}  // namespace torch_ext::clock

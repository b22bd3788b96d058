#include "recorder/clock.h"

#include <algorithm>
#include <chrono>
#include <cmath>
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
std::atomic<double> fake_tick_ns{1};

}  // namespace

std::atomic<bool> detail::use_counter{counter_is_steady()};
static const Reading first_reading = read();

uint64_t detail::slow_ticks() {
  const uint64_t step = fake_step.load(std::memory_order_relaxed);
  if (step) return static_cast<uint64_t>((fake_now += step) / fake_tick_ns);
  return now<std::chrono::steady_clock>();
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
  if (!detail::use_counter) return fake_step ? fake_tick_ns.load() : 1;
  constexpr int64_t kLongEnoughNs = 10'000'000, kShortestNs = 200'000;
  Reading last = read();
  if (last.ns - since.ns < kLongEnoughNs) since = first_reading;
  while (last.ns - since.ns < kShortestNs) last = read();
  return static_cast<double>(last.ns - since.ns) / static_cast<double>(last.ticks - since.ticks);
}

uint8_t ticks_told_apart(double ns_per_tick) {
  constexpr double kMarginNs = 1.01;  // the rate is measured again at the stop
  return static_cast<uint8_t>(std::clamp(std::ceil(kMarginNs / ns_per_tick), 1.0, 255.0));
}

const char* source() {
  return fake_step ? "fake" : detail::use_counter ? "counter" : "monotonic";
}

void use_fake(uint64_t step_ns, double tick_ns) {
  fake_tick_ns = tick_ns;
  fake_step = step_ns;
  detail::use_counter = step_ns == 0 && counter_is_steady();
}

}  // namespace torch_ext::clock

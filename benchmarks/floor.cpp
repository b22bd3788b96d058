// An empty RecordFunction callback: what torch itself charges any profiler.
// A second one only reads the tick counter twice, which any profiler that times ops must do too.

#include <ATen/record_function.h>

#include "recorder/clock.h"

static at::CallbackHandle handle;
static volatile uint64_t last_reading;

template <bool kReadsClock>
static at::RecordFunctionCallback callback() {
  const auto begin = [](const at::RecordFunction&) {
    if (kReadsClock) last_reading = torch_ext::clock::detail::counter();
    return std::unique_ptr<at::ObserverContext>();
  };
  const auto end = [](const at::RecordFunction&, at::ObserverContext*) {
    if (kReadsClock) last_reading = torch_ext::clock::detail::counter();
  };
  return at::RecordFunctionCallback(begin, end);
}

extern "C" void floor_start(bool needs_inputs, bool reads_clock) {
  handle =
      at::addGlobalCallback((reads_clock ? callback<true>() : callback<false>()).needsInputs(needs_inputs));
}

extern "C" void floor_stop() {
  at::removeCallback(handle);
}

// An empty RecordFunction callback: what torch itself charges any profiler.

#include <ATen/record_function.h>

static at::CallbackHandle handle;

extern "C" void floor_start(bool needs_inputs) {
  const auto begin = [](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); };
  const auto end = [](const at::RecordFunction&, at::ObserverContext*) {};
  handle = at::addGlobalCallback(at::RecordFunctionCallback(begin, end).needsInputs(needs_inputs));
}

extern "C" void floor_stop() {
  at::removeCallback(handle);
}

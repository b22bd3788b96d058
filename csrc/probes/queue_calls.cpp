// Fills the table of Metal's calls from the system. This needs neither Objective-C++ nor Apple's SDK.

#include "probes/completions.h"

#if defined(__APPLE__)
#include <dispatch/dispatch.h>
#include <dlfcn.h>
#include <time.h>

#include <stdexcept>

namespace torch_ext {
namespace {

template <typename Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// torch has loaded the Objective-C runtime, so we need not link it.
const auto send_message = find<void()>("objc_msgSend");
const auto register_selector = find<void*(const char*)>("sel_registerName");
const auto push_pool = find<void*()>("objc_autoreleasePoolPush");
const auto pop_pool = find<void(void*)>("objc_autoreleasePoolPop");

void* selector(const char* name) {
  if (!send_message || !register_selector) throw std::runtime_error("the Objective-C runtime is not loaded");
  return register_selector(name);
}

// objc_msgSend must be called with the very signature of the method.
template <typename Result, typename... Arguments>
Result send(void* object, void* method, Arguments... arguments) {
  return reinterpret_cast<Result (*)(void*, void*, Arguments...)>(send_message)(object, method, arguments...);
}

// A commit autoreleases objects, and the op's thread may have no pool that is ever drained.
void run_on(void* queue, void* context, void (*work)(void*)) {
  void* const pool = push_pool && pop_pool ? push_pool() : nullptr;
  dispatch_sync_f(static_cast<dispatch_queue_t>(queue), context, work);
  if (pool) pop_pool(pool);
}

void* buffer_in(void* wrapper) {
  static void* const root = selector("rootCommandBuffer");
  return send<void*>(wrapper, root);
}

void add_handler(void* buffer, CompletionHandler handler, uint32_t ticket) {
  static void* const add = selector("addCompletedHandler:");
  send<void>(buffer, add, ^(void* completed) {
    handler(completed, ticket);
  });
}

std::optional<GpuTimes> times_of(void* buffer) {
  constexpr unsigned long kCompleted = 4;  // of MTLCommandBufferStatus
  static void* const status = selector("status");
  static void* const start = selector("GPUStartTime");
  static void* const end = selector("GPUEndTime");
  if (send<unsigned long>(buffer, status) != kCompleted) return std::nullopt;
  return GpuTimes{send<double>(buffer, start), send<double>(buffer, end)};
}

constexpr QueueCalls kSystemCalls = {
    .run_on = run_on,
    .label_of = [](void* queue) { return dispatch_queue_get_label(static_cast<dispatch_queue_t>(queue)); },
    .buffer_in = buffer_in,
    .add_handler = add_handler,
    .times_of = times_of,
    .now_ns = []() -> int64_t { return clock_gettime_nsec_np(CLOCK_UPTIME_RAW); },  // mach_absolute_time's
};

}  // namespace

std::atomic<const QueueCalls*> queue_calls{&kSystemCalls};

}  // namespace torch_ext
#else
std::atomic<const torch_ext::QueueCalls*> torch_ext::queue_calls{nullptr};
#endif

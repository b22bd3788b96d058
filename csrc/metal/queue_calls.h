// The calls that reach Metal's serial queue and its command buffers. A Mac has them in libdispatch and the
// Objective-C runtime. The emulator gives its own, so that the code that makes them is the same on both.
#pragma once

#include <cstdint>
#include <optional>

namespace torch_ext {

// When the GPU ran a command buffer, in seconds. Both may be 0 for a buffer that held no work.
struct GpuTimes {
  double start, end;
};

using CompletionHandler = void (*)(void* buffer, uint32_t ticket);

struct QueueCalls {
  // dispatch_sync_f. It ends the process if this thread is on that queue already.
  void (*run_on)(void* queue, void* context, void (*work)(void* context));
  // dispatch_queue_get_label. A null queue stands for the one that this thread is on.
  const char* (*label_of)(void* queue);
  // torch's hook gives a wrapper, which gets a new command buffer at each commit. This is the present one.
  void* (*buffer_in)(void* wrapper);
  // addCompletedHandler. It ends the process if the buffer has been committed. The handler may run on any
  // thread, and the buffer lives until it has returned.
  void (*add_handler)(void* buffer, CompletionHandler handler, uint32_t ticket);
  // Nothing if the GPU has not finished the buffer, or the buffer has failed.
  std::optional<GpuTimes> (*times_of)(void* buffer);
  // Reads the clock that those times are on.
  int64_t (*now_ns)();
};

}  // namespace torch_ext

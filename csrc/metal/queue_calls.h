// The calls that reach the serial queue on which Metal's work is encoded. A Mac has them in libdispatch, and
// the emulator gives its own, so that the code that makes them is the same on both.
#pragma once

namespace torch_ext {

struct QueueCalls {
  // dispatch_sync_f. It ends the process if this thread is on that queue already.
  void (*run_on)(void* queue, void* context, void (*work)(void* context));
  // dispatch_queue_get_label. A null queue stands for the one that this thread is on.
  const char* (*label_of)(void* queue);
};

}  // namespace torch_ext

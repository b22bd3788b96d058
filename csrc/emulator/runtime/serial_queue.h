// Stands in for the serial queue of a Metal stream. It keeps nobody out, but it aborts where Metal does.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <cstdio>
#include <cstdlib>

#include "metal/queue_calls.h"

namespace torch_ext::emulator {

inline char serial_queue[] = "metal gpu stream";  // the queue is only its label
inline thread_local bool is_on_queue = false;

inline void run_on_queue(c10::function_ref<void()> work) {
  if (is_on_queue) {
    std::fputs("Emulated mps device: dispatch_sync called on queue already owned by current thread\n",
               stderr);
    std::abort();
  }
  is_on_queue = true;
  const auto leave = c10::make_scope_exit([] { is_on_queue = false; });
  work();
}

inline const QueueCalls kQueueCalls = {
    .run_on = [](void*, void* context, void (*work)(void*)) { run_on_queue([=] { work(context); }); },
    .label_of = [](void* queue) -> const char* { return queue || is_on_queue ? serial_queue : ""; },
};

}  // namespace torch_ext::emulator

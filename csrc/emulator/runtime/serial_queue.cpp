#include "emulator/runtime/serial_queue.h"

#include <c10/util/ScopeExit.h>

#include <cstdio>
#include <cstdlib>

namespace torch_ext::emulator {
namespace {

char label[] = "metal gpu stream";
thread_local bool on_queue = false;

}  // namespace

const QueueCalls kQueueCalls = {
    .run_on = [](void*, void* context, void (*work)(void*)) { run_on_queue([=] { work(context); }); },
    .label_of = [](void* queue) -> const char* { return queue || on_queue ? label : ""; },
};

void* serial_queue() {
  return label;
}

void run_on_queue(c10::function_ref<void()> work) {
  if (on_queue) {
    std::fputs("Emulated mps device: dispatch_sync called on queue already owned by current thread\n",
               stderr);
    std::abort();
  }
  on_queue = true;
  const auto leave = c10::make_scope_exit([] { on_queue = false; });
  work();
}

bool is_on_queue() {
  return on_queue;
}

}  // namespace torch_ext::emulator

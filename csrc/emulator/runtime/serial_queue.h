// Stands in for the serial queue of a Metal stream. It keeps nobody out, but it aborts where Metal does.
#pragma once

#include <c10/util/FunctionRef.h>

#include "metal/queue_calls.h"

namespace torch_ext::emulator {

extern const QueueCalls kQueueCalls;

void* serial_queue();
void run_on_queue(c10::function_ref<void()> work);
bool is_on_queue();

}  // namespace torch_ext::emulator

// Events, by the ids that the hooks hand out. Ids start at 1.
#pragma once

#include "emulator/runtime/streams.h"

namespace torch_ext::emulator {

uint32_t acquire_event(bool timed);
void release_event(uint32_t id);
void record_event(uint32_t id, StreamId stream);
void wait_for_event(uint32_t id, StreamId stream);
void synchronize_event(uint32_t id);
bool query_event(uint32_t id);
double milliseconds_between(uint32_t start_id, uint32_t end_id);

}  // namespace torch_ext::emulator

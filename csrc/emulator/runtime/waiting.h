// The host's waits for the device, which deliver copies and raise the errors of kernels.
#pragma once

#include <atomic>
#include <string>

#include "emulator/runtime/streams.h"

namespace torch_ext::emulator {

// A Metal kernel cannot throw. It leaves its error with its stream, and the next wait for that stream clears
// the error as it raises it.
void defer_error(std::string message);

// As an event waits: it raises no kernel's error.
void wait_for_work(const Progress& work);
void wait_for_stream(StreamId stream = current_stream);
void wait_for_all_streams();

// torch.mps.synchronize() and its like.
void synchronize_device();
void synchronize_stream(StreamId stream);
// With copies in flight the first answer is no and the second is yes, so that a loop that polls ends.
bool query_stream(StreamId stream);

// For tests: the calls of synchronize_device, and those of them that ran outside the serial queue.
inline std::atomic<uint64_t> synchronizations{0}, synchronizations_off_queue{0};

}  // namespace torch_ext::emulator

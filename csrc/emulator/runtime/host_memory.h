// The host's side of memory: pinned blocks, and the switch that lets a CPU kernel allocate on the device.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_ext::emulator {

extern c10::Allocator* const pinned_allocator;
bool is_pinned(const void* data);

// Gives device memory that is labelled as the CPU's, so that CPU kernels accept it.
extern c10::Allocator* const disguised_device_allocator;

// While true, what this thread asks of the CPU's allocator comes from the device. A kernel's results are
// thus checked against the limit before they exist, and are never counted as CPU memory.
inline thread_local bool allocating_on_device = false;
// Makes torch obey that flag, and says whether it could. If not, each result is copied to the device.
bool redirect_cpu_allocator();

}  // namespace torch_ext::emulator

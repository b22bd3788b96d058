// The host's side of memory: pinned blocks, and the switch that lets a CPU kernel allocate on the device.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_ext::emulator {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

// Gives device memory that is labelled as the CPU's, so that CPU kernels accept it.
c10::Allocator* disguised_device_allocator();

bool can_redirect_cpu_allocator();
void redirect_cpu_allocator();

// While true, what this thread asks of the CPU's allocator comes from the device. A kernel's results are
// thus checked against the limit before they exist, and are never counted as CPU memory.
// Returns the previous setting.
bool set_allocating_on_device(bool on);

}  // namespace torch_ext::emulator

// The device's memory: host memory, behind a cache and a limit.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_ext::emulator {

inline c10::Device the_device() {
  return {c10::DeviceType::MPS, 0};
}

struct RecentWrites;

c10::Allocator* device_allocator();
bool is_device_memory(const c10::DataPtr& data);
// Null unless `data` is a block of the device.
RecentWrites* recent_writes_to(const c10::DataPtr& data);
// Frees `data` if it is a block of the device, and says whether it was.
bool free_if_device_memory(void* data);
void empty_cache();

size_t allocated_bytes();
size_t reserved_bytes();
size_t memory_size();
void set_memory_size(size_t bytes);
// Both are multiples of the memory size, and 0 means none. Past the high one allocation fails; past the low
// one the cache is given up.
void set_high_watermark(double ratio);
void set_low_watermark(double ratio);

}  // namespace torch_ext::emulator

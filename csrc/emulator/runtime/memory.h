// The device's memory: host memory, behind a cache and a limit.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>

namespace torch_ext::emulator {

inline c10::Device the_device() {
  return {c10::DeviceType::MPS, 0};
}

// In bytes. Any thread may read these, and only the allocator changes the first two.
struct DeviceMemory {
  std::atomic<size_t> allocated{0}, reserved{0}, size{0};
  // Both are multiples of the size, and 0 means none. Past the high one allocation fails; past the low one
  // the cache is given up.
  std::atomic<double> high_watermark{0}, low_watermark{0};
};
inline DeviceMemory device_memory;

struct RecentWrites;

extern c10::DeviceAllocator* const device_allocator;
bool is_device_memory(const c10::DataPtr& data);
// Null unless `data` is a block of the device.
RecentWrites* recent_writes_to(const c10::DataPtr& data);
// Frees `data` if it is a block of the device, and says whether it was.
bool free_if_device_memory(void* data);

}  // namespace torch_ext::emulator

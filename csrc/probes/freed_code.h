// Tells a code object from an earlier one at the same address, without the GIL and without reading it.
//
// Python gives the memory of freed code to new code at once, and often that of its name and file too. So the
// frees are counted, in slots that a hash of the address chooses.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace torch_ext::freed_code {

inline std::array<std::atomic<uint16_t>, 4096> frees_by_slot{};
inline std::atomic<uint64_t> frees{0};

inline size_t slot_of(const void* code) {
  return reinterpret_cast<uintptr_t>(code) * 0x9e3779b97f4a7c15 >> 52;
}

// The key for a cache. It differs for each code object that has this address while frees are counted.
inline uint64_t key_of(const void* code) {
  const uint64_t count = frees_by_slot[slot_of(code)].load(std::memory_order_acquire);
  return reinterpret_cast<uintptr_t>(code) ^ count << 48;
}

// It needs the GIL. Switching it on changes every key, since frees may have been missed.
void count(bool is_on);

}  // namespace torch_ext::freed_code

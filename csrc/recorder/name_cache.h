// One thread's numbers for texts that are never freed, by address. It is small so as to stay in the
// processor's cache between ops, which the shared NameTable does not.
#pragma once

#include <array>

#include "recorder/layout.h"

namespace torch_ext {

class NameCache {
 public:
  // kNoName if it has not been added.
  NameId find(const char* text) const {
    return entries_[place_of(reinterpret_cast<uintptr_t>(text))] & kIdMask;
  }

  bool can_add(const char* text, NameId id) const {
    return size_ < kSlots / 4 * 3 && id <= kIdMask &&
           reinterpret_cast<uintptr_t>(text) >> (64 - kIdBits) == 0;
  }

  void add(const char* text, NameId id) {
    const uint64_t address = reinterpret_cast<uintptr_t>(text);
    entries_[place_of(address)] = address << kIdBits | id;
    ++size_;
  }

 private:
  static constexpr int kIdBits = 16, kSlotBits = 9;
  static constexpr uint64_t kIdMask = (1 << kIdBits) - 1, kSlots = 1 << kSlotBits;

  // Where the address is, or else a free slot.
  size_t place_of(uint64_t address) const {
    size_t place = address * 0x9e3779b97f4a7c15 >> (64 - kSlotBits);
    while (entries_[place] >> kIdBits != address) [[unlikely]] {
      if (!entries_[place]) break;
      place = (place + 1) % kSlots;
    }
    return place;
  }

  std::array<uint64_t, kSlots> entries_{};
  size_t size_ = 0;
};

}  // namespace torch_ext

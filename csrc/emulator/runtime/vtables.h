// Every change that the emulator makes to the virtual functions of an object that torch has cached for good.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <new>
#include <string_view>
#include <typeinfo>

namespace torch_ext::emulator {

// Gives `cached` the virtual functions of `Replacement`. Every pointer to it stays valid. Only the object's
// first word, which points at its table of virtual functions, is written.
template <class Replacement, class Base>
void replace_in_place(const Base& cached) {
  static_assert(sizeof(Replacement) == sizeof(void*) && sizeof(Base) == sizeof(void*));
  new (const_cast<Base*>(&cached)) Replacement();
}

// torch's default CPU allocator, and the functions that it had before it was replaced. They are still called
// on the same object, so any state that a release keeps in it is intact.
struct DefaultAllocator {
  static inline c10::DataPtr (*allocate)(c10::Allocator*, size_t) = nullptr;
  static inline c10::DeleterFnPtr free = nullptr;

  // False, with torch left as it was, if the allocator is of an unknown kind or `works()` then says no.
  template <class Replacement>
  static bool replace(bool (*works)()) {
    c10::Allocator* const allocator = c10::GetDefaultCPUAllocator();
    if (std::string_view(typeid(*allocator).name()) != "N3c1019DefaultCPUAllocatorE") return false;
    free = allocator->raw_deleter();
    if (free == nullptr) return false;
    // In the Itanium C++ ABI, a pointer to a virtual function starts with the function's offset in the table.
    // Some processors use the lowest bit as a flag.
    const auto member = &c10::Allocator::allocate;
    const char* table = nullptr;
    size_t offset = 0;
    std::memcpy(&table, static_cast<void*>(allocator), sizeof table);
    std::memcpy(&offset, &member, sizeof offset);
    std::memcpy(&allocate, table + (offset & ~size_t{1}), sizeof allocate);
    if (allocate(allocator, 0).get_deleter() != free) return false;
    replace_in_place<Replacement>(*allocator);
    if (works()) return true;
    std::memcpy(static_cast<void*>(allocator), &table, sizeof table);
    return false;
  }
};

}  // namespace torch_ext::emulator

#pragma once

#include <new>

namespace torch_ext::emulator {

// Turns an object that torch has cached for good into a `Replacement`. Every pointer to it stays valid.
// Only for classes that hold no state, where all that changes is the table of virtual functions.
template <class Replacement, class Base>
void replace_in_place(const Base& cached) {
  static_assert(sizeof(Replacement) == sizeof(void*) && sizeof(Base) == sizeof(void*));
  new (const_cast<Base*>(&cached)) Replacement();
}

}  // namespace torch_ext::emulator

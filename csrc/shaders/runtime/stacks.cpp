#include "shaders/runtime/stacks.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <system_error>

namespace torch_ext::shaders {
namespace {

std::atomic<unsigned> guards_in_process{0};

[[noreturn]] void throw_no_room() {
  throw std::system_error(errno, std::generic_category(), "No room for a shader's stacks");
}

}  // namespace

Stacks::Stacks()
    : mapping_(mmap(nullptr, kSize + msl::kStackSize, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      first_((uintptr_t(mapping_) + msl::kStackSize - 1) & -msl::kStackSize) {
  if (mapping_ == MAP_FAILED) throw_no_room();
  madvise(reinterpret_cast<void*>(first_), kSize, MADV_NOHUGEPAGE);  // most threads touch one page
}

Stacks::~Stacks() {
  munmap(mapping_, kSize + msl::kStackSize);
  guards_in_process -= guarded_;
}

void Stacks::guard(unsigned count) {
  for (; guarded_ < count; ++guarded_, ++guards_in_process) {
    if (mprotect(reinterpret_cast<void*>(first_ + guarded_ * msl::kStackSize), kGuardSize, PROT_NONE))
      throw_no_room();
  }
}

bool Stacks::has_too_many_guards() {
  return guards_in_process > kMostGuards;
}

}  // namespace torch_ext::shaders

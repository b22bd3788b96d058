// The stacks of a threadgroup's threads.
//
// Each ends in a guard that cannot be touched. Shaders are compiled with -fstack-clash-protection, so no
// frame is large enough to step over it, and an overflow is a fault that signals.cpp turns into an error.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shaders/language/interface.h"

namespace torch_ext::shaders {

class Stacks {
 public:
  // Each guard costs two memory mappings, of the 65,530 that Linux gives a process by default.
  static constexpr unsigned kMostGuards = 8192;

  Stacks();
  ~Stacks();
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;

  // Readies the first `count` stacks.
  void guard(unsigned count);
  static bool has_too_many_guards();

  msl::Thread* thread(unsigned index) const {
    return &msl::thread_of_stack(first_ + index * msl::kStackSize);
  }
  bool holds(const void* address) const { return uintptr_t(address) - first_ < kSize; }

  // Whether too little is left to call the runtime. A fault inside malloc would leave its lock held.
  static bool is_used_up(uintptr_t stack_pointer) {
    return stack_pointer % msl::kStackSize < kGuardSize + kReserveSize;
  }

 private:
  // The guard is as large as the largest page, and as the step of the compiler's probes on AArch64.
  static constexpr size_t kGuardSize = 64 << 10, kReserveSize = 32 << 10;
  static constexpr size_t kSize = msl::kMaxThreads * msl::kStackSize;

  void* mapping_;
  uintptr_t first_;
  unsigned guarded_ = 0;
};

}  // namespace torch_ext::shaders

// Runs the groups of a launch, one after another, on one core.
//
// Each thread of a group has a stack of its own, and runs until it waits. One SIMD-group runs until all its
// lanes are at a barrier or done, and then the next one does.
#pragma once

#include <array>
#include <chrono>

#include "shaders/runtime/launch.h"
#include "shaders/runtime/stacks.h"

namespace torch_ext::shaders {

class Worker {
 public:
  using Clock = std::chrono::steady_clock;
  // Is called on the caller's own stack, and gives the time until its next call.
  using Pause = std::function<Clock::duration()>;

  static void work_on(Launch& launch, Clock::duration until_pause, const Pause& pause);
  // The one whose kernel this thread is in, or null.
  static Worker* running();

  // These are called on the stack of a kernel's thread.
  msl::Thread* advance();
  void poll();
  [[noreturn]] void fail(const Finding& fault);
  msl::Space space_of(const void* address) const;

  // Records the fault, and gives the place at which the worker is to go on.
  const msl::Context& abandon(const Finding& fault);
  ThreadId current_thread() const;

 private:
  static constexpr unsigned kMaxSimdGroups = msl::kMaxThreads / msl::kSimdWidth;

  Worker();
  void run(const Pause& pause);
  void place_variables();
  bool start_group();
  void start_threads(unsigned count);
  msl::Thread* link(unsigned lanes);
  msl::Thread* run_collective();
  void check_barrier();
  [[noreturn]] void leave();
  msl::Thread** lanes() { return &threads_[simd_ * msl::kSimdWidth]; }

  Stacks stacks_;
  std::vector<char> signal_stack_, threadgroup_memory_;
  std::array<msl::Thread*, msl::kMaxThreads> threads_;

  Launch* launch_ = nullptr;
  msl::Context host_{}, paused_{};
  bool is_paused_ = false;
  Clock::time_point next_pause_;
  std::vector<void*> variables_;
  uint64_t group_index_ = 0, claimed_until_ = 0;
  msl::Group group_{};
  unsigned started_ = 0, thread_count_ = 0, simd_ = 0, simd_count_ = 0;
  unsigned at_collective_ = 0;  // the lanes that wait in a SIMD-group function
  // For each SIMD-group: its lanes that wait at a barrier, and those that `Thread::next` now links.
  std::array<unsigned, kMaxSimdGroups> at_barrier_{}, linked_{};
};

}  // namespace torch_ext::shaders

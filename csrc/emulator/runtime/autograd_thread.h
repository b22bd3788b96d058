#pragma once

#include <functional>

namespace torch_ext::emulator {

// Gives autograd the queue and thread on which it runs the device's backward ops. Must precede the device
// guard's registration. The new thread calls `prepare` first; returns false if autograd had a thread already.
//
// Autograd would make them itself, but only at the process's first backward(), so the device could not start
// after one. It would also refuse backward() in any process forked from then on, even on the CPU, and Linux
// forks its workers where macOS spawns them.
bool start_autograd_thread(std::function<void()> prepare);
bool is_autograd_thread();

constexpr int kNoBackwardPass = -1;
int current_backward_pass();

}  // namespace torch_ext::emulator

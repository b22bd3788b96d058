#pragma once

namespace torch_ext::emulator {

// Gives autograd the queue and thread on which it runs the device's backward ops, unless it has them already.
// Call it with the GIL held, and before the device guard is registered.
//
// Autograd would make them itself, but only at the process's first backward(), so the device could not start
// after one. It would also refuse backward() in any process forked from then on, even on the CPU, and Linux
// forks its workers where macOS spawns them.
void start_autograd_thread();
// Call as the process begins to exit. After backward() has returned, the thread may still need the GIL to
// free the pass. An exiting Python ends such a thread, and ending it inside a destructor aborts the process.
void park_autograd_thread_if_ended();

constexpr int kNoBackwardPass = -1;
int current_backward_pass();

}  // namespace torch_ext::emulator

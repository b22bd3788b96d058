// Keeps what a GPU would survive from ending the process: a wild address, or a division by zero.
#pragma once

#include <signal.h>

#include <span>

namespace torch_ext::shaders {

// The process has our handlers only while one of these exists.
class SignalGuard {
 public:
  SignalGuard();
  ~SignalGuard();
  SignalGuard(const SignalGuard&) = delete;
  SignalGuard& operator=(const SignalGuard&) = delete;
};

// Lets this thread take a fault even if its stack is used up, or if the program has blocked its signals.
class SignalStack {
 public:
  explicit SignalStack(std::span<char> memory);
  ~SignalStack();
  SignalStack(const SignalStack&) = delete;
  SignalStack& operator=(const SignalStack&) = delete;

 private:
  stack_t earlier_stack_;
  sigset_t earlier_mask_;
};

// How many times Ctrl-C has been pressed while a kernel ran. Python tells only its main thread.
unsigned interruptions();

}  // namespace torch_ext::shaders

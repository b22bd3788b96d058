// Stands in for the serial queue of a Metal stream. It keeps nobody out, but it aborts where Metal does.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace torch_ext::emulator {

inline char serial_queue[] = "metal gpu stream";  // the queue is only its label
inline thread_local bool is_on_queue = false;

[[noreturn]] inline void abort_as_metal(const char* message) {
  std::fprintf(stderr, "Emulated mps device: %s\n", message);
  std::abort();
}

void run_on_queue(const auto& work) {
  if (is_on_queue) abort_as_metal("dispatch_sync called on queue already owned by current thread");
  struct Visit {
    Visit() { is_on_queue = true; }
    ~Visit() { is_on_queue = false; }
  } visit;
  work();
}

}  // namespace torch_ext::emulator

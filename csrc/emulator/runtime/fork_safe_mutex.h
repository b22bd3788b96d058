#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_ext::emulator {

// The one mutex of `Owner`, held across fork() so that a DataLoader worker never inherits it locked.
// No thread may take a second of these, or the GIL, while it holds one.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex* const mutex = new std::mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); }, [] { mutex->unlock(); });
  return *mutex;
}

}  // namespace torch_ext::emulator

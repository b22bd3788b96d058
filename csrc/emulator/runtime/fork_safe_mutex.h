#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_ext::emulator {

// These are set up when the library loads. A static in a function has a lock of its own until its first use
// is over, which a fork could catch.
template <class Owner>
struct ForkSafeMutex {
  static inline constinit std::mutex mutex;
  static inline const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
};

// The one mutex of `Owner`, held across fork() so that a DataLoader worker never inherits it locked.
// No thread may take a second of these, or the GIL, while it holds one.
template <class Owner>
std::mutex& fork_safe_mutex() {
  (void)&ForkSafeMutex<Owner>::registered;
  return ForkSafeMutex<Owner>::mutex;
}

}  // namespace torch_ext::emulator

// Which threads are in the sandbox: all but the Python threads that the job had before, and their children.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

namespace torch_ext::sandbox {

enum Role { kOutside = -1, kUnstated, kInside };

inline std::atomic<bool> is_on{false};
inline std::array<std::atomic<uintptr_t>, 1 << 14> earlier_threads;  // read with no lock, also after a fork
inline std::atomic<size_t> earlier_thread_count{0};
inline thread_local Role stated_role = kUnstated;

inline bool is_inside() {
  if (!is_on) return false;
  if (stated_role != kUnstated) return stated_role == kInside;
  const auto end = earlier_threads.begin() + earlier_thread_count;
  return std::find(earlier_threads.begin(), end, reinterpret_cast<uintptr_t>(pthread_self())) == end;
}

// For the sandbox's own use of the real files.
class Outside {
 public:
  ~Outside() { stated_role = before_; }

 private:
  const Role before_ = std::exchange(stated_role, kOutside);
};

}  // namespace torch_ext::sandbox

#include "emulator/runtime/occupancy.h"

#include <ATen/Parallel.h>
#include <c10/util/thread_name.h>
#include <pthread.h>

#include <atomic>

#include "emulator/runtime/autograd_thread.h"
#include "emulator/runtime/reports.h"

namespace torch_ext::emulator {
namespace {

// In one word, so that they change together: how many threads are inside (the low half), and whether
// the first of them is in a backward pass.
std::atomic<uint64_t> inside{0};
constexpr uint64_t kCountMask = 0xffffffff;

struct ThreadState {
  int depth = 0;
  int last_pass = kNoBackwardPass;
};
thread_local ThreadState this_thread;

[[maybe_unused]] const int forget_other_threads =
    pthread_atfork(nullptr, nullptr, [] { inside = this_thread.depth > 0 ? 1 : 0; });

}  // namespace

Occupancy::Occupancy(std::string_view op) {
  ThreadState& thread = this_thread;
  if (thread.depth++ > 0) return;
  const int pass = current_backward_pass();
  // By its name, since autograd makes the thread itself if it has seen another device first.
  if (std::exchange(thread.last_pass, pass) != pass && c10::getThreadName().starts_with("pt_autograd")) {
    at::init_num_threads();  // OpenMP's count is per thread, and torch.set_num_threads may have changed it
  }
  const uint64_t alone = (uint64_t{pass != kNoBackwardPass} << 32) | 1;
  uint64_t before = inside.load(std::memory_order_relaxed);
  while (!inside.compare_exchange_weak(before, (before & kCountMask) == 0 ? alone : before + 1)) {
  }
  // Autograd runs one pass over CPU and mps tensors on two threads, which its user cannot help.
  if ((before & kCountMask) == 0 || (pass != kNoBackwardPass && before == alone)) return;
  try {
    report("concurrent_use", std::string(op));
  } catch (...) {
    --thread.depth;
    --inside;
    throw;
  }
}

Occupancy::~Occupancy() {
  if (--this_thread.depth == 0) --inside;
}

}  // namespace torch_ext::emulator

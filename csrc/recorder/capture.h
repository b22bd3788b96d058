// The one capture of the process, and how any thread gets to write to it.
#pragma once

#include <string>

#include "recorder/names.h"
#include "recorder/thread_log.h"

namespace torch_ext {

struct Limits {
  size_t max_bytes = size_t{1} << 30;
  bool drop_oldest = true;
  int spool_fd = -1;
};

struct Capture {
  Capture(const Limits& limits, std::string_view description, uint64_t serial);
  const uint64_t serial;
  Arena arena;
  NameTable names;
};

// Each may be called from any thread. `describe_thread` runs once on each thread that writes.
using DescribeThread = std::string (*)();
void start_capture(const Limits& limits, std::string_view description, DescribeThread describe_thread);
std::unique_ptr<Mapping> stop_capture();  // null if none is on
std::unique_ptr<Mapping> copy_capture();  // likewise

// Ends a span that may have been opened by another thread.
void end_span(Token token);

namespace detail {

struct alignas(64) Thread {
  std::atomic<bool> writing{false};
  uint64_t capture_serial = 0;  // which capture `log` belongs to
  ThreadLog log;
};

extern std::atomic<Capture*> active;  // null while writers are held, too
extern bool system_has_barrier;
extern constinit thread_local Thread* this_thread;

}  // namespace detail

// While one exists, the capture cannot be stopped or copied. So keep it short, and never wait inside it.
class Writer {
 public:
  Writer() : thread_(detail::this_thread) {
    if (!thread_ || !enter() || thread_->capture_serial != capture_->serial) [[unlikely]] {
      enter_slowly();
    }
  }
  ~Writer() {
    if (thread_) leave();
  }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  // False if no capture is on.
  explicit operator bool() const { return capture_ != nullptr; }
  ThreadLog& log() const { return thread_->log; }
  NameTable& names() const { return capture_->names; }
  uint64_t serial() const { return capture_->serial; }

 private:
  // A writer raises its flag and then reads `active`; a stopper clears `active` and then reads the flags. One
  // of them must see the other. Where the system can force a barrier on every thread, only the stopper pays.
  bool enter() {
    if (detail::system_has_barrier) {
      thread_->writing.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
    } else {
      thread_->writing.store(true);
    }
    return (capture_ = detail::active.load());
  }
  void leave() { thread_->writing.store(false, std::memory_order_release); }
  void enter_slowly() noexcept;

  detail::Thread* thread_;
  Capture* capture_ = nullptr;
};

}  // namespace torch_ext

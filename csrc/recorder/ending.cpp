// Ends the process on a signal that Python does not get to handle, because its main thread is in C++.
// torch_ext/cli/signals.py calls the exported functions. Nothing here needs the GIL.
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <thread>

#include "recorder/capture.h"

namespace torch_ext {
namespace {

constexpr std::chrono::milliseconds kTurn{50};
constexpr int kTurnsForPython = 10;

// Set before the handler is installed. Never destroyed: a signal may come during exit.
struct Plan {
  pid_t process;
  pthread_t main_thread;
  int (*tell_python)(int signal);
  std::string spool, spare;
}* plan = nullptr;

std::atomic<int> received{0};
std::atomic<bool> claimed{false};  // by Python or by the thread here, whichever is first to keep the events

void die_of(int number) {
  signal(number, SIG_DFL);
  kill(getpid(), number);
}

void on_signal(int number) {
  if (getpid() != plan->process) return die_of(number);  // a forked child has no capture
  const int error = errno;
  plan->tell_python(number);
  received = number;
  received.notify_one();
  errno = error;
}

bool spool_is_whole() {
  Header header{};
  FILE* file = fopen(plan->spool.c_str(), "rb");
  const bool was_read = file && fread(&header, sizeof header, 1, file) == 1;
  if (file) fclose(file);
  return was_read && header.version == kFormatVersion && header.spool_errno == 0;
}

bool write_new_spool(const std::string& path, const Mapping& memory) {
  Header& header = *reinterpret_cast<Header*>(memory.data());
  header.spool_errno = 0;
  FILE* file = fopen(path.c_str(), "wbx");
  if (!file) return false;
  const bool was_written = fwrite(memory.data(), kChunkBytes, header.chunks, file) == header.chunks;
  if (fclose(file) == 0 && was_written) return true;
  unlink(path.c_str());
  return false;
}

// Where the events are, or nothing if they could not be kept.
std::string keep_events() {
  if (spool_is_whole()) return plan->spool;
  try {
    if (const auto memory = copy_capture()) {
      for (const std::string& path : {plan->spool, plan->spare}) {
        if (write_new_spool(path, *memory)) return path;
      }
    }
  } catch (const std::exception&) {  // no memory for the copy
  }
  return access(plan->spool.c_str(), R_OK) == 0 ? plan->spool : "";
}

void await_signal() {
  received.wait(0);
  for (int turn = 0; turn < kTurnsForPython && !claimed; ++turn) {
    // The signal may have gone to another thread, or have come just before the main one began to sleep.
    if (turn > 0) pthread_kill(plan->main_thread, received);
    std::this_thread::sleep_for(kTurn);
  }
  if (claimed.exchange(true)) return;
  const std::string path = keep_events();
  // A full pipe would block. A descriptor that closes on exec is a file that the job opened in stderr's
  // place.
  pollfd terminal{STDERR_FILENO, POLLOUT, 0};
  if (fcntl(STDERR_FILENO, F_GETFD) == 0 && poll(&terminal, 1, 0) == 1) {
    dprintf(STDERR_FILENO, "torch-ext: note: a signal ended the script inside compiled code. %s\n",
            path.empty() ? "No events could be kept."
                         : ("The events are in " + path + ", which every command reads").c_str());
  }
  die_of(received);
  claimed = false;  // a container's first process survives the default action
}

}  // namespace

// `spool` is where the spool is, or would be. `spare` is used if the events cannot be kept there.
extern "C" [[gnu::visibility("default")]] void torch_ext_await_signal(pthread_t main_thread,
                                                                      int (*tell_python)(int),
                                                                      const char* spool, const char* spare) {
  plan = new Plan{getpid(), main_thread, tell_python, spool, spare};
  sigset_t all, before;  // the thread must not be given a signal that is meant to interrupt the job
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  pthread_create(&thread, nullptr, [](void*) -> void* { return await_signal(), nullptr; }, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// Takes the place of the signal's default action, but of no handler.
extern "C" [[gnu::visibility("default")]] void torch_ext_catch_signal(int number) {
  struct sigaction action{};
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = on_signal;
  action.sa_flags = SA_ONSTACK;  // with no SA_RESTART, so that a sleep or a read returns to Python
  sigaction(number, &action, nullptr);
}

// False if it is too late, because the events are being kept from here.
extern "C" [[gnu::visibility("default")]] int torch_ext_leave_ending_to_python() {
  return !claimed.exchange(true);
}

}  // namespace torch_ext

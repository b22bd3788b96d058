#include "shaders/runtime/signals.h"

#include <pthread.h>
#include <ucontext.h>

#include <mutex>
#include <utility>

#include "shaders/runtime/worker.h"

namespace torch_ext::shaders {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGINT};
struct sigaction earlier_actions[NSIG];
std::mutex guards_mutex;
int guards = 0;
thread_local int guards_of_this_thread = 0;
std::atomic<unsigned> interruption_count{0};

#if defined(__x86_64__)
// A GPU gives some value for a division by zero, and shaders compute such values and then discard them. So
// this steps over the div or idiv, and leaves a quotient and a remainder of 0.
void skip_division(mcontext_t& machine) {
  const auto* code = reinterpret_cast<const unsigned char*>(machine.gregs[REG_RIP]);
  while ((*code & 0xfe) != 0xf6) ++code;  // prefixes
  if (*code == 0xf7) machine.gregs[REG_RDX] = 0;
  machine.gregs[REG_RAX] = 0;
  const unsigned mode = code[1] >> 6, has_index = mode != 3 && (code[1] & 7) == 4,
                 base = code[1 + has_index] & 7;
  const unsigned displacement = mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0;
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(code + 2 + has_index + displacement);
}
#endif

void pass_on(int number, siginfo_t* info, void* context) {
  const struct sigaction& earlier = earlier_actions[number];
  if (earlier.sa_handler == SIG_IGN) return;
  if (earlier.sa_handler == SIG_DFL) {
    sigaction(number, &earlier, nullptr);
    raise(number);
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

void on_signal(int number, siginfo_t* info, void* context) {
  if (number == SIGINT) ++interruption_count;
  const bool is_fault = number != SIGINT && info->si_code > 0;  // and was not sent with kill
  Worker* worker = is_fault ? Worker::running() : nullptr;
  if (worker == nullptr) return pass_on(number, info, context);
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  if (number == SIGFPE) return skip_division(machine);
  auto &pc = machine.gregs[REG_RIP], &sp = machine.gregs[REG_RSP], &fp = machine.gregs[REG_RBP];
#else
  auto &pc = machine.pc, &sp = machine.sp, &fp = machine.regs[29];
#endif
  const char* kind = Stacks::is_used_up(sp) ? "stack" : "crash";
  const msl::Context& host =
      worker->abandon({.kind = kind, .thread = worker->current_thread(), .code = uintptr_t(pc)});
  pc = uintptr_t(host.pc), sp = uintptr_t(host.sp), fp = uintptr_t(host.fp);
}

void restore_handlers() {
  for (int number : kSignals) {
    struct sigaction found;
    sigaction(number, &earlier_actions[number], &found);
    if (found.sa_sigaction != on_signal) sigaction(number, &found, nullptr);  // the program set it meanwhile
  }
}

// In a forked child, the launches of other threads never end.
void drop_guards_of_other_threads() {
  if (std::exchange(guards, guards_of_this_thread) && !guards) restore_handlers();
  guards_mutex.unlock();
}

[[maybe_unused]] const int guards_survive_forks =
    pthread_atfork([] { guards_mutex.lock(); }, [] { guards_mutex.unlock(); }, drop_guards_of_other_threads);

}  // namespace

SignalGuard::SignalGuard() {
  std::lock_guard lock(guards_mutex);
  ++guards_of_this_thread;
  if (guards++) return;
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : kSignals) sigaction(number, &action, &earlier_actions[number]);
}

SignalGuard::~SignalGuard() {
  std::lock_guard lock(guards_mutex);
  --guards_of_this_thread;
  if (--guards == 0) restore_handlers();
}

SignalStack::SignalStack(std::span<char> memory) {
  const stack_t stack{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
  sigaltstack(&stack, &earlier_stack_);
  sigset_t faults;
  sigemptyset(&faults);
  for (int number : kSignals)
    if (number != SIGINT) sigaddset(&faults, number);
  pthread_sigmask(SIG_UNBLOCK, &faults, &earlier_mask_);
}

SignalStack::~SignalStack() {
  pthread_sigmask(SIG_SETMASK, &earlier_mask_, nullptr);
  sigaltstack(&earlier_stack_, nullptr);
}

unsigned interruptions() {
  return interruption_count;
}

}  // namespace torch_ext::shaders

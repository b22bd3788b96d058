// Hands the job a GPU error that one of our waits has consumed.
//
// Metal clears a kernel's error as it raises it, so the job's own synchronization would pass, with wrong
// values. Our waits run in RecordFunction callbacks, which cannot throw into their op. So the error is kept,
// and a spare dispatch key is switched on for the thread. Its next op goes to that key's kernel, which
// throws.

#include <ATen/core/dispatch/Dispatcher.h>

#include "probes/probes.h"
#include "torch_releases/differences.h"

namespace torch_ext {
namespace {

constexpr c10::DispatchKey kSpareKey = releases::spare_key<c10::DispatchKey>();

std::atomic<std::exception_ptr*> kept{nullptr};
std::atomic<bool> key_was_refused{false};

void raise_in_place_of_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  c10::impl::tls_set_dispatch_key_included(kSpareKey, false);
  raise_device_error();
  op.redispatchBoxed(keys.remove(kSpareKey), stack);  // another thread has had the error
}

// False if torch has no such key, or something else uses it. The error then waits for a synchronization or
// the stop.
bool take_spare_key() {
  if (kSpareKey == c10::DispatchKey::Undefined) return false;
  try {
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
        kSpareKey, c10::KernelFunction::makeFromBoxedFunction<&raise_in_place_of_op>(), "torch_ext"));
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

void keep_device_error(std::exception_ptr error) {
  std::exception_ptr* none = nullptr;
  auto* copy = new std::exception_ptr(std::move(error));
  if (!kept.compare_exchange_strong(none, copy)) delete copy;  // Metal too raises only the first
}

void raise_device_error_at_next_op() {
  if (!kept.load(std::memory_order_relaxed)) return;
  static const bool has_key = take_spare_key();
  if (has_key) c10::impl::tls_set_dispatch_key_included(kSpareKey, true);
  key_was_refused = !has_key;
}

bool lacks_spare_key() {
  return key_was_refused;
}

void raise_device_error() {
  if (const std::unique_ptr<std::exception_ptr> error{kept.exchange(nullptr)}) std::rethrow_exception(*error);
}

}  // namespace torch_ext

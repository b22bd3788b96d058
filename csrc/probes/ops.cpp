// The RecordFunction callbacks. They run on the op's own thread, without the GIL.

#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <unistd.h>

#include <exception>

#include "probes/inputs.h"
#include "probes/probes.h"

namespace torch_ext {
namespace {

using Context = std::unique_ptr<at::ObserverContext>;

std::atomic<Probes> settings;
static_assert(sizeof(Probes) == 8, "so that it is read without a lock");
at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;

std::atomic<int> threads_in_script{0};  // spares all other ops a thread-local look-up
thread_local const char* script_path = nullptr;

// The outermost mps op that this thread is in.
thread_local struct {
  const at::RecordFunction* op;
  int exceptions;
  bool wait, only_allocates;
} device_op{};

Token token_of(const at::RecordFunction& op) {
  return reinterpret_cast<uintptr_t>(&op);
}

// The interpreter's frames look like "TOP(Net)::forward", "fc(Linear)::forward" and "SELF(Linear)::helper".
[[gnu::noinline]] NameId module_in_script(NameTable& names, NameId otherwise) {
  if (!script_path) return otherwise;
  const std::vector<std::string> frames = torch::jit::currentModuleHierarchy();
  if (frames.empty()) return otherwise;
  std::string path = script_path;
  for (const std::string& frame : frames) {
    const std::string_view instance = std::string_view(frame).substr(0, frame.find('('));
    if (instance.size() < frame.size() && instance != "TOP" && instance != "SELF") (path += '.') += instance;
  }
  return names.intern(path, Priority::kHigh);
}

// A name is told by its text, since its memory may be freed and used again. Only a built-in op's never is,
// so that one can be found by its address from then on, without a byte of it being read.
[[gnu::noinline]] NameId intern_name(const at::RecordFunction& op, NameTable& names, Hash address) {
  const std::string_view name = op.name();
  const bool is_users = op.scope() == at::RecordScope::USER_SCOPE;
  if (!is_users && name.starts_with("aten::") && op.operator_name()) {
    return names.intern(address, Priority::kHigh, [name] { return name; });
  }
  return names.intern(name, is_users ? Priority::kLow : Priority::kHigh);
}

[[gnu::always_inline]] inline Record describe(const at::RecordFunction& op, const char* name,
                                              const Writer& writer) {
  Hash address;
  address.add(reinterpret_cast<uintptr_t>(name));
  Record record{
      .name = writer.names().find(address), .tag = kOp, .number = static_cast<uint32_t>(op.seqNr())};
  inherit_place(record, writer.log());
  if (record.name == kNoName) {
    record.name = intern_name(op, writer.names(), address);
    if (op.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      record.tag = kBackwardNode;
      record.stack = op.forwardThreadId();
    } else if (op.scope() == at::RecordScope::USER_SCOPE) {
      record.tag = kAnnotation;
    } else if (op.isAsync()) {
      record.tag = kAsyncOp;
    }
  }
  if (threads_in_script.load(std::memory_order_relaxed)) [[unlikely]] {
    record.module = module_in_script(writer.names(), record.module);
  }
  return record;
}

Context on_begin(const at::RecordFunction& op) {
  if (Writer writer; writer) writer.log().begin(describe(op, op.name(), writer), token_of(op));
  return nullptr;
}

void on_end(const at::RecordFunction& op, at::ObserverContext*) {
  const uint64_t now = clock::ticks();
  if (Writer writer; !writer || writer.log().end(token_of(op), now)) [[likely]] {
    return;
  }
  if (op.scope() == at::RecordScope::USER_SCOPE || op.isAsync()) end_span(token_of(op));
}

Context on_begin_with_options(const at::RecordFunction& op) {
  const Probes probes = settings.load(std::memory_order_relaxed);
  const std::string_view name = op.name();
  // Autograd functions are given tensors too, but only a dispatcher op has a namespace.
  const bool on_mps = probes.device && op.scope() == at::RecordScope::FUNCTION &&
                      inputs::any_on_mps(op.inputs()) && name.find("::") != name.npos;
  if (probes.device && probes.memory) note_device_memory();
  if (on_mps && (probes.wait_until_completed || probes.memory) && !op.isAsync()) {
    if (!device_op.op) {
      device_op = {&op, std::uncaught_exceptions(), probes.wait_until_completed, false};
      if (device_op.wait) wait_for_device();  // so that earlier work is not charged to this op
    }
    device_op.only_allocates = probes.memory && inputs::only_allocates(name, op.inputs());
  }

  std::optional<StackAccess> access;
  if (kStacksNeedGil && probes.stacks) access.emplace();
  Writer writer;
  if (!writer) return nullptr;
  Record record = describe(op, name.data(), writer);
  if (probes.stacks && record.tag != kBackwardNode && !inside_op(writer.log()))
    record.stack = python_stack(writer.names());
  if (record.tag != kAnnotation && (probes.shapes || on_mps)) {
    const inputs::Detail detail(name, op.inputs(), probes.shapes || (on_mps && probes.device_shapes), on_mps);
    if (!detail.empty()) {
      record.detail = writer.names().intern(detail.hash(), Priority::kLow, [&] { return detail.text(); });
    }
  }
  if (on_mps) record.tag |= kOnMps;
  writer.log().begin(record, token_of(op));
  return nullptr;
}

void on_end_with_device(const at::RecordFunction& op, at::ObserverContext* context) {
  const Probes probes = settings.load(std::memory_order_relaxed);
  if (device_op.op) {
    const bool failed = std::uncaught_exceptions() > device_op.exceptions;
    const bool only_allocates = std::exchange(device_op.only_allocates, false);
    if (device_op.op == &op) {
      device_op.op = nullptr;
      if (device_op.wait) wait_for_device();
    }
    if (failed && probes.memory && (only_allocates || !device_op.op)) note_failed_device_op(only_allocates);
    if (failed && only_allocates) device_op.exceptions = INT_MAX;  // reported: the ops around it need not
  }
  if (probes.memory) note_device_memory();
  on_end(op, context);
}

uint64_t system_thread_id() {
#if defined(__APPLE__)
  uint64_t id = 0;
  pthread_threadid_np(nullptr, &id);
  return id;
#else
  return gettid();
#endif
}

}  // namespace

void install_op_probe(const Probes& probes) {
  settings = probes;
  const bool needs_inputs = probes.ops && (probes.shapes || probes.device);
  const bool watches_device = probes.device && (probes.wait_until_completed || probes.memory);
  at::RecordFunctionCallback callback(needs_inputs || probes.stacks ? on_begin_with_options : on_begin,
                                      watches_device ? on_end_with_device : on_end);
  using enum at::RecordScope;
  if (probes.ops) {
    // The lite interpreter's scope is left out: each of its events wraps the same op again.
    callback.scopes({USER_SCOPE, FUNCTION, BACKWARD_FUNCTION, TORCHSCRIPT_FUNCTION, STATIC_RUNTIME_OP,
                     STATIC_RUNTIME_MODEL, CUSTOM_CLASS});
  } else {
    callback.scopes({USER_SCOPE});
  }
  handle = at::addGlobalCallback(callback.needsInputs(needs_inputs));
}

void remove_op_probe() {
  if (handle != at::INVALID_CALLBACK_HANDLE)
    at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
}

std::string describe_thread() {
  char name[64] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return c10::str(system_thread_id(), ' ', at::RecordFunction::currentThreadId(), ' ', name);
}

const char* exchange_script_path(const char* path) {
  threads_in_script += (path != nullptr) - (script_path != nullptr);
  return std::exchange(script_path, path);
}

}  // namespace torch_ext

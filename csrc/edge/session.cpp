#include "edge/session.h"

#include <ATen/record_function.h>
#include <kineto/libkineto.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/csrc/jit/mobile/module.h>
#include <torch/csrc/jit/mobile/observer.h>

#include <stdexcept>

#include "edge/rows.h"

namespace torch_ext::edge {
namespace {

namespace kineto = torch::autograd::profiler;
namespace impl = torch::profiler::impl;

// Handles of different files collide, and an event does not say which model it came from. But each call of a
// module puts the "model_name" of its metadata in a fresh thread-local record. The profiled module gets this
// name for the length of the capture.
const std::string kNewRun = "torch_ext: profiled";
const std::string kKnownRun = "torch_ext: numbered";

thread_local std::vector<std::string> methods;  // the one called, for each run so far

// Runs just before Kineto's own callback, which so records the handle as rewritten here.
std::unique_ptr<at::ObserverContext> tag_handle(const at::RecordFunction& op) {
  auto* call = static_cast<torch::MobileDebugInfo*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::MOBILE_RUNTIME_INFO));
  if (call != nullptr && call->getModelName() == kNewRun) {
    methods.push_back(call->getMethodName());
    call->setModelName(kKnownRun);
  }
  const bool ours = call != nullptr && call->getModelName() == kKnownRun;
  const int64_t run_bits = static_cast<int64_t>(methods.size()) << kRunShift;
  const int64_t handle_bits = static_cast<uint32_t>(op.debugHandle());
  const_cast<at::RecordFunction&>(op).setDebugHandle(ours ? run_bits | handle_bits : -1);
  return nullptr;
}

bool kineto_is_busy() {
  // A profiler in its warm-up has only prepared Kineto. If we took Kineto over, it would crash on stopping.
  const bool is_prepared =
      libkineto::api().isProfilerRegistered() && libkineto::api().activityProfiler().isActive();
  return is_prepared || impl::profilerEnabled() || kineto::isProfilerEnabledInMainThread();
}

}  // namespace

Session::Session(torch::jit::mobile::Module& module, Options options)
    : module_(module),
      options_(options),
      own_metadata_(module.getMetadata()),
      symbols_(std::make_shared<Symbols>(module, options.with_modules, options.with_stack)) {
  if (kineto_is_busy()) {
    throw std::runtime_error(
        "Another Kineto profiler is already on (torch.profiler, or torch_ext.edge.profile), and a process "
        "can have only one. Stop it first.");
  }
  // Kineto's own with_stack would start its Python tracer, and its with_modules is for the full interpreter.
  const bool with_inputs = options.record_shapes || options.with_flops;
  impl::ProfilerConfig config(impl::ProfilerState::KINETO, with_inputs, options.profile_memory);
  config.experimental_config.capture_overload_names = with_inputs;
  const std::set<impl::ActivityType> activities{impl::ActivityType::CPU};
  std::unordered_set<at::RecordScope> scopes{at::RecordScope::LITE_INTERPRETER, at::RecordScope::USER_SCOPE};
  if (with_inputs) {
    scopes.insert(at::RecordScope::FUNCTION);
  }
  // Kineto calls this for each event after the stop. Its two lists stay empty: it would copy them per event.
  kineto::post_process_t symbolicate = [symbols = symbols_](int64_t tagged, auto& /*stack*/,
                                                            auto& /*modules*/) {
    symbols->resolve(handle_of(tagged));
  };

  kineto::prepareProfiler(config, activities);
  auto marked = own_metadata_;
  marked["model_name"] = kNewRun;
  module_.setMetadata(marked);
  methods.clear();
  tagger_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(tag_handle).scopes({at::RecordScope::LITE_INTERPRETER}));
  try {
    kineto::enableProfilerWithEventPostProcess(config, activities, std::move(symbolicate), scopes);
  } catch (...) {
    unmark();
    throw;
  }
  running_ = true;
}

Session::~Session() {
  if (running_ && thread_ == std::this_thread::get_id()) {
    try {
      stop();
    } catch (const std::exception&) {  // nobody is left to want the events
    }
  }
}

void Session::unmark() {
  at::removeCallback(tagger_);
  module_.setMetadata(own_metadata_);
}

Capture Session::stop() {
  if (!running_) {
    throw std::runtime_error("This profile has stopped already.");
  }
  if (thread_ != std::this_thread::get_id()) {
    throw std::runtime_error("torch_ext.edge.profile must end on the thread that began it.");
  }
  running_ = false;
  unmark();
  // Kineto drops its share of the symbols when it stops, and disabling it twice can crash.
  if (symbols_.use_count() == 1 || !impl::profilerEnabled()) {
    throw std::runtime_error(
        "Another Kineto profiler stopped this one and took its events. Do not use torch.profiler inside "
        "torch_ext.edge.profile.");
  }
  Capture capture = flatten(*kineto::disableProfiler(), *symbols_, options_);
  capture.methods = std::move(methods);
  return capture;
}

}  // namespace torch_ext::edge

// One capture of the lite interpreter, through Kineto, as the Python class Session.

#include <ATen/record_function.h>
#include <kineto/libkineto.h>
#include <pybind11/numpy.h>
#include <torch/csrc/jit/mobile/observer.h>

#include <stdexcept>
#include <thread>

#include "edge/rows.h"
#include "edge/symbols.h"

namespace torch_ext::edge {
namespace {

namespace py = pybind11;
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

// Names come from a model file or a backend, so they need not be UTF-8.
py::str decoded(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

py::list decoded(const std::vector<std::string>& texts) {
  py::list list;
  for (const auto& text : texts) {
    list.append(decoded(text));
  }
  return list;
}

py::dict decoded(const Symbols& symbols) {
  py::dict by_handle;
  for (const auto& [handle, symbol] : symbols) {
    py::list stack;
    for (const SourceFrame& frame : symbol.stack) {
      stack.append(
          py::make_tuple(decoded(frame.file), frame.line, decoded(frame.function), decoded(frame.trace)));
    }
    by_handle[py::int_(handle)] = py::make_tuple(decoded(symbol.hierarchy), stack);
  }
  return by_handle;
}

// Records the calling thread from construction. The module must outlive it.
class Session {
 public:
  Session(torch::jit::mobile::Module& module, bool record_shapes, bool profile_memory, bool with_stack,
          bool with_flops, bool with_modules)
      : module_(module), with_flops_(with_flops) {
    if (kineto_is_busy()) {
      throw std::runtime_error(
          "Another Kineto profiler is already on (torch.profiler, or torch_ext.edge.profile), and a process "
          "can have only one. Stop it first.");
    }
    // Kineto's with_stack would start its Python tracer, and its with_modules is for the full interpreter.
    const bool with_inputs = record_shapes || with_flops;
    impl::ProfilerConfig config(impl::ProfilerState::KINETO, with_inputs, profile_memory);
    config.experimental_config.capture_overload_names = with_inputs;
    const std::set<impl::ActivityType> activities{impl::ActivityType::CPU};
    std::unordered_set<at::RecordScope> scopes{at::RecordScope::LITE_INTERPRETER,
                                               at::RecordScope::USER_SCOPE};
    if (with_inputs) {
      scopes.insert(at::RecordScope::FUNCTION);
    }
    // Kineto calls this for each event after the stop. It would copy the two lists, so they stay empty.
    // The copy of the module shares the weights and the code, and keeps them alive while Kineto holds this.
    kineto::post_process_t symbolicate = [=, symbols = symbols_](int64_t tagged, auto& /*stack*/,
                                                                 auto& /*modules*/) {
      resolve(*symbols, module, handle_of(tagged), with_modules, with_stack);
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

  Session(const Session&) = delete;

  ~Session() {
    if (running_ && thread_ == std::this_thread::get_id()) {
      try {
        disable();
      } catch (const std::exception&) {  // nobody is left to want the events
      }
    }
  }

  py::tuple stop() {
    const Capture capture = flatten(*disable(), with_flops_);
    const py::array_t<Row> rows(capture.rows.size(), capture.rows.data());
    return py::make_tuple(rows, decoded(capture.texts), decoded(*symbols_), decoded(methods));
  }

 private:
  void unmark() {
    at::removeCallback(tagger_);
    module_.setMetadata(own_metadata_);
  }

  std::unique_ptr<kineto::ProfilerResult> disable() {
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
    return kineto::disableProfiler();
  }

  torch::jit::mobile::Module& module_;
  bool with_flops_;
  std::unordered_map<std::string, std::string> own_metadata_ = module_.getMetadata();
  std::shared_ptr<Symbols> symbols_ = std::make_shared<Symbols>();
  uint64_t tagger_ = 0;
  std::thread::id thread_ = std::this_thread::get_id();
  bool running_ = false;
};

}  // namespace

PYBIND11_MODULE(_edge, m) {
  PYBIND11_NUMPY_DTYPE(Row, kind, start_ns, end_ns, thread, run, host, handle, name, backend, device, shapes,
                       dtypes, arguments, bytes, address, allocated_bytes);
  m.def("has_debug_info", &has_debug_info);
  py::class_<Session>(m, "Session", py::module_local())
      .def(py::init<torch::jit::mobile::Module&, bool, bool, bool, bool, bool>(), py::arg("module"),
           py::arg("record_shapes"), py::arg("profile_memory"), py::arg("with_stack"), py::arg("with_flops"),
           py::arg("with_modules"), py::keep_alive<1, 2>())
      .def("stop", &Session::stop);
}

}  // namespace torch_ext::edge

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "emulator/dispatch/registration.h"
#include "emulator/kernels/storage.h"
#include "emulator/runtime/autograd_thread.h"
#include "emulator/runtime/hooks.h"
#include "emulator/runtime/memory.h"
#include "emulator/runtime/reports.h"
#include "emulator/runtime/serial_queue.h"
#include "emulator/runtime/waiting.h"

namespace py = pybind11;

namespace torch_ext::emulator {
namespace {

py::handle reports;  // the module torch_ext.emulator.reports, kept for ever

template <class Action>
void with_short_errors(Action action) {
  try {
    action();
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

void start_autograd_thread_and_wait() {
  start_autograd_thread();
  py::gil_scoped_release release;
  wait_for_autograd_thread();
}

void start(std::vector<std::string> dense, std::vector<std::string> sparse,
           std::vector<std::string> compressed_sparse, bool fall_back, py::object reports_module) {
  reports = reports_module.release();
  with_short_errors([&] {
    register_kernels({std::move(dense), std::move(sparse), std::move(compressed_sparse)}, fall_back);
  });
  start_autograd_thread_and_wait();
  install_hooks();
}

}  // namespace

CallSite find_call_site() {
  py::gil_scoped_acquire gil;
  const py::tuple site = reports.attr("find_call_site")();
  return {site[0].cast<py::bytes>(), site[1].cast<int>()};
}

void report_changed_upload(const CallSite& upload) {
  py::gil_scoped_acquire gil;
  reports.attr("changed_upload")(py::bytes(upload.file), upload.line);
}

void report_concurrent_use(const std::string& op) {
  py::gil_scoped_acquire gil;
  reports.attr("concurrent_use")(op);
}

void report_stream_race(const std::string& op, int64_t stream, int64_t writer) {
  py::gil_scoped_acquire gil;
  reports.attr("stream_race")(op, stream, writer);
}

void report_fallback(const std::string& op) {
  py::gil_scoped_acquire gil;
  reports.attr("fallback")(op);
}

PYBIND11_MODULE(_emulator, m) {
  m.def("obstacle", &obstacle_to_hooks);
  m.def("start", &start);
  m.def("start_autograd_thread", &start_autograd_thread_and_wait);
  m.def("prepare_for_exit", [] { park_autograd_thread_if_ended([] { return !Py_IsInitialized(); }); });
  m.def("set_memory_size", &set_memory_size);
  m.def("set_watermarks", [](double high, double low) {
    set_high_watermark(high);
    set_low_watermark(low);
  });
  m.def("set_macos_version", &set_macos_version);
  m.def("check_stream", [](int64_t id) { with_short_errors([=] { checked_stream(id); }); });
  m.def("synchronize_stream", [](int64_t id) { synchronize_stream(checked_stream(id)); });
  m.def("queue_calls", [] { return py::capsule(&kQueueCalls); });
  // For tests.
  m.def("run_on_queue", [](const py::function& work) { run_on_queue([&] { work(); }); });
  m.def("synchronize_count", &synchronize_count);
  m.def("synchronize_count_off_queue", &synchronize_count_off_queue);
  m.def("resize_storage", [](uintptr_t storage, size_t bytes) {
    with_short_errors([=] { resize_storage(*reinterpret_cast<c10::StorageImpl*>(storage), bytes); });
  });
}

}  // namespace torch_ext::emulator

// Makes torch's own functions answer that a profiler is on.
//
// Libraries import them by name, and torch.compile knows them by identity, so they cannot be replaced.
// Instead, the C++ function that each binding calls is exchanged. torch's C++ code still gets the true
// answer, since it would go on to use a profiler's state.

#include "probes/python.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace torch_ext {
namespace {

namespace stock = torch::profiler::impl;

bool always_enabled() {
  return true;
}

stock::ActiveProfilerType at_least_kineto() {
  const stock::ActiveProfilerType type = stock::profilerType();
  return type == stock::ActiveProfilerType::NONE ? stock::ActiveProfilerType::KINETO : type;
}

// False unless the binding calls one of the two functions.
template <typename Result>
bool rebind(PyObject* binding, Result (*theirs)(), Result (*ours)(), bool to_ours) {
  PyObject* self = PyCFunction_Check(binding) ? PyCFunction_GET_SELF(binding) : nullptr;
  auto* record = self ? pybind11::detail::function_record_ptr_from_PyObject(self) : nullptr;
  if (!record) return false;
  void*& called = record->data[0];
  if (called != reinterpret_cast<void*>(theirs) && called != reinterpret_cast<void*>(ours)) return false;
  called = reinterpret_cast<void*>(to_ours ? ours : theirs);
  return true;
}

}  // namespace

bool announce_profiler(PyObject* enabled, PyObject* type, bool is_on) {
  return rebind(enabled, stock::profilerEnabled, always_enabled, is_on) &&
         rebind(type, stock::profilerType, at_least_kineto, is_on);
}

bool stock_profiler_is_on() {
  return stock::profilerEnabled();
}

}  // namespace torch_ext

// Gives each greenlet its own calls of modules and ops.
//
// Greenlets take turns on one thread, so their calls end out of order. At each switch, the spans of the
// greenlet that pauses are ended, and those of the one that goes on are opened again. greenlet reports
// switches to a trace function, so an op costs no more than it does without.

#include "probes/python.h"

#include <ATen/SequenceNumber.h>

#include <unordered_map>
#include <utility>

namespace torch_ext {
namespace {

struct PausedCalls {
  PyObject* greenlet = nullptr;  // a weak reference, since another may be given its address
  ModuleCall call{};
  uint64_t capture_serial = 0;
  NameId module = kNoName;
  const char* script_path = nullptr;
  std::vector<Record> spans;
};

// The GIL guards these.
auto& paused_greenlets = *new std::unordered_map<PyObject*, PausedCalls>;
PyObject *get_trace = nullptr, *set_trace = nullptr;
Py_ssize_t imports_searched = 0;  // the size of sys.modules when greenlet was last looked for
PyObject* imported_modules = nullptr;
bool follows_switches = false;

thread_local const PyObject* running_greenlet = nullptr;

void pause_calls(PyObject* greenlet) {
  PausedCalls paused;
  paused.call = exchange_module_call({});
  if (Writer writer; writer) {
    ThreadLog& log = writer.log();
    paused.capture_serial = writer.serial();
    paused.module = std::exchange(log.module, kNoName);
    paused.script_path = std::exchange(log.script_path, nullptr);
    paused.spans = log.pause_calls();
    if (paused.module && records_layers()) mark_module_return(log, log.now());
  }
  if (!paused.call.module && paused.spans.empty()) return;
  paused.greenlet = PyWeakref_NewRef(greenlet, nullptr);
  if (!paused.greenlet) return PyErr_Clear();
  Py_XDECREF(std::exchange(paused_greenlets[greenlet], std::move(paused)).greenlet);
}

void resume_calls(PyObject* greenlet) {
  const auto entry = paused_greenlets.extract(greenlet);
  if (!entry) return;
  const PausedCalls& paused = entry.mapped();
  const bool is_same = reinterpret_cast<PyWeakReference*>(paused.greenlet)->wr_object == greenlet;
  Py_DECREF(paused.greenlet);
  if (!is_same) return;
  exchange_module_call(paused.call);
  Writer writer;
  if (!writer || writer.serial() != paused.capture_serial) return;
  writer.log().module = paused.module;
  writer.log().script_path = paused.script_path;
  // As in torch_ext/events/greenlets.py.
  const NameId resumed = writer.names().intern("\n\n{\"resumed\": true}", Priority::kHigh);
  for (Record span : paused.spans) {
    span.detail = resumed;
    if (span.kind() == kModule && span.number != kNoNumber) span.number = at::sequence_number::peek();
    writer.log().begin(span, span.end);
  }
}

PyObject* on_switch(PyObject* earlier_tracer, PyObject* args);
PyMethodDef switch_tracer = {"torch_ext_on_switch", on_switch, METH_VARARGS, nullptr};

bool is_our_tracer(PyObject* tracer) {
  return PyCFunction_CheckExact(tracer) && PyCFunction_GET_FUNCTION(tracer) == on_switch;
}

void set_tracer(PyObject* tracer) {
  PyObject* replaced = tracer ? PyObject_CallOneArg(set_trace, tracer) : nullptr;
  if (!replaced) PyErr_Clear();
  Py_XDECREF(replaced);
}

// Only this thread's can be removed. That of any other thread removes itself at its next switch.
void remove_tracer() {
  PyObject* tracer = PyObject_CallNoArgs(get_trace);
  if (!tracer) return PyErr_Clear();
  if (is_our_tracer(tracer)) set_tracer(PyCFunction_GET_SELF(tracer));
  Py_DECREF(tracer);
}

// Its arguments are the kind of switch, and a pair of the greenlet that pauses and the one that goes on.
PyObject* on_switch(PyObject* earlier_tracer, PyObject* args) {
  PyObject *event, *origin, *target;
  if (!PyArg_ParseTuple(args, "O(OO)", &event, &origin, &target)) return nullptr;
  if (!follows_switches) {
    remove_tracer();
  } else if (std::exchange(running_greenlet, target) != target) {  // a chain of tracers may hold two of ours
    try {
      pause_calls(origin);
      resume_calls(target);
    } catch (const std::bad_alloc&) {  // the switch itself must go on
    }
  }
  return earlier_tracer == Py_None ? Py_NewRef(Py_None) : PyObject_Call(earlier_tracer, args, nullptr);
}

bool find_greenlet() {
  imports_searched = PyDict_GET_SIZE(imported_modules);
  PyObject* greenlet = PyDict_GetItemString(imported_modules, "greenlet._greenlet");
  if (!greenlet || !PyModule_Check(greenlet)) return false;
  PyObject* get = PyDict_GetItemString(PyModule_GetDict(greenlet), "gettrace");
  PyObject* set = PyDict_GetItemString(PyModule_GetDict(greenlet), "settrace");
  if (!get || !set) return false;
  get_trace = Py_NewRef(get), set_trace = Py_NewRef(set);
  return true;
}

}  // namespace

void trace_greenlets() {
  if (!get_trace && (PyDict_GET_SIZE(imported_modules) == imports_searched || !find_greenlet())) return;
  PyObject* earlier = PyObject_CallNoArgs(get_trace);
  if (!earlier) return PyErr_Clear();
  if (!is_our_tracer(earlier)) {
    running_greenlet = nullptr;
    exchange_module_call({});  // switches have gone unseen, so it may be another greenlet's
    PyObject* tracer = PyCFunction_New(&switch_tracer, earlier);
    set_tracer(tracer);
    Py_XDECREF(tracer);
  }
  Py_DECREF(earlier);
}

void reset_greenlets(bool follow) {
  follows_switches = follow;
  imported_modules = PyImport_GetModuleDict();
  imports_searched = 0;
  running_greenlet = nullptr;
  for (const auto& entry : std::exchange(paused_greenlets, {})) Py_DECREF(entry.second.greenlet);
  if (!follow && get_trace) remove_tracer();
}

}  // namespace torch_ext

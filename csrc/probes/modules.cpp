// Sees each call of an nn.Module by standing in its class's C-level call slot during a capture.
//
// Global module hooks make torch.compile warn, and a patched __call__ trips its guards. The slot is invisible
// to Python, adds no frame to a traceback, and sees a call end even when it raises.

#include "probes/python.h"

#include <ATen/SequenceNumber.h>

#include <string_view>
#include <utility>

#include "probes/probes.h"

namespace torch_ext {
namespace {

// The GIL guards these.
ternaryfunc python_call =
    nullptr;  // the one function that looks up __call__, for any class written in Python
PyTypeObject* module_class = nullptr;
PyObject* known = nullptr;
PyObject* resolve = nullptr;

// A new reference, or null: with an exception set only if it is the host's, such as KeyboardInterrupt.
PyObject* entry_of(PyObject* module) {
  PyObject* key = PyLong_FromVoidPtr(module);
  PyObject* entry = key ? Py_XNewRef(PyDict_GetItemWithError(known, key)) : nullptr;
  Py_XDECREF(key);
  if (entry || PyErr_Occurred()) return entry;
  PyObject* function = Py_NewRef(resolve);  // another thread may stop the capture meanwhile
  entry = PyObject_CallOneArg(function, module);
  Py_DECREF(function);
  if (!entry && PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
  if (entry && !PyTuple_Check(entry)) Py_CLEAR(entry);
  return entry;
}

class ModuleSpan {
 public:
  ModuleSpan(std::string_view path, bool is_script) {
    Writer writer;
    if (!writer) return;
    const NameId name = writer.names().intern(path, Priority::kHigh);
    // A backward node that no op made, such as a fused TorchScript graph's, falls to the module.
    const uint32_t next_node = at::sequence_number::peek();
    serial_ = writer.serial();
    outer_ = std::exchange(writer.log().module, name);
    outer_script_ = std::exchange(writer.log().script_path, is_script ? path.data() : nullptr);
    writer.log().begin({.name = name, .module = name, .tag = kModule, .number = next_node},
                       reinterpret_cast<uintptr_t>(this));
  }

  ~ModuleSpan() {
    Writer writer;
    if (!writer || writer.serial() != serial_) return;
    writer.log().module = outer_;
    writer.log().script_path = outer_script_;
    writer.log().end(reinterpret_cast<uintptr_t>(this), writer.log().now());
  }

 private:
  const char* outer_script_ = nullptr;
  uint64_t serial_ = 0;
  NameId outer_ = kNoName;
};

void note_pending_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (value) note_exception(value);
  PyErr_Restore(type, value, traceback);
}

PyObject* call_module(PyObject* module, PyObject* args, PyObject* kwargs) {
  PyObject* entry = known ? entry_of(module) : nullptr;
  if (!entry) return PyErr_Occurred() ? nullptr : python_call(module, args, kwargs);
  Py_ssize_t size = 0;
  const char* path = PyUnicode_AsUTF8AndSize(PyTuple_GET_ITEM(entry, 0), &size);
  PyObject* result = nullptr;
  if (path) {
    const ModuleSpan span({path, static_cast<size_t>(size)}, PyTuple_GET_ITEM(entry, 1) == Py_True);
    result = python_call(module, args, kwargs);
    if (!result) note_pending_exception();
  }
  Py_DECREF(entry);
  return result;
}

void replace_slot(PyTypeObject* type, ternaryfunc from, ternaryfunc to) {
  if (type->tp_call == from) type->tp_call = to;
  static PyObject* const subclasses_of =
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyType_Type), "__subclasses__");
  PyObject* subclasses = PyObject_CallOneArg(subclasses_of, reinterpret_cast<PyObject*>(type));
  if (!subclasses) return PyErr_Clear();
  for (Py_ssize_t place = 0; place < PyList_GET_SIZE(subclasses); ++place) {
    replace_slot(reinterpret_cast<PyTypeObject*>(PyList_GET_ITEM(subclasses, place)), from, to);
  }
  Py_DECREF(subclasses);
}

}  // namespace

void install_module_probe(PyTypeObject* base, PyObject* known_modules, PyObject* resolve_module) {
  if (!python_call) python_call = base->tp_call;
  module_class = base;
  Py_XSETREF(resolve, Py_NewRef(resolve_module));
  Py_XSETREF(known, Py_NewRef(known_modules));
  replace_slot(base, python_call, call_module);
}

void watch_module_class(PyTypeObject* type) {
  if (known && type->tp_call == python_call) type->tp_call = call_module;
}

void remove_module_probe() {
  if (!known) return;
  replace_slot(module_class, call_module, python_call);
  Py_CLEAR(known);
  Py_CLEAR(resolve);
}

void note_exception(PyObject* exception) {
  // Only plain text is looked at: str() of anything else could run the host's code.
  PyObject* message = exception;
  if (PyExceptionInstance_Check(exception)) {
    PyObject* args = reinterpret_cast<PyBaseExceptionObject*>(exception)->args;
    message = args && PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : nullptr;
  }
  if (!message || !PyUnicode_Check(message)) return;
  const char* text = PyUnicode_AsUTF8(message);
  if (!text) return PyErr_Clear();
  // The second is for one buffer that is larger than any the device can make.
  for (const char* phrase : {"MPS backend out of memory", "Invalid buffer size"}) {
    if (std::string_view(text).starts_with(phrase)) confirm_out_of_memory();
  }
}

}  // namespace torch_ext

// Records out-of-memory errors, whether or not the job catches them.
//
// An error is seen as Python makes its object, through the entry point of its class. That costs an op
// nothing. Before 3.12, Python makes the object only where it is caught, so errors are also looked at as they
// leave a module or an annotation.

#include "probes/python.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "probes/frame_text.h"
#include "probes/probes.h"

namespace torch_ext {
namespace {

constexpr size_t kLongestMessage = 1000;

constexpr int kLongestChain = 16;  // of errors that were raised while another was handled

// An error is seen many times, and is recognized by its message's object. To keep the error itself would
// keep the tensors of its frames.
struct SeenError {
  PyObject* message;
  bool has_object;
};

struct WatchedClass {
  PyTypeObject* type;
  vectorcallfunc entry;  // the one that it had
};

// The GIL guards these.
uint64_t failures_seen = 0;
std::array<SeenError, 16> seen_errors{};
std::array<WatchedClass, 2> error_classes{};
bool watches_errors = false;

bool is_of_mps(std::string_view message) {
  // The second is for one buffer that is larger than any the device can make.
  return message.starts_with("MPS backend out of memory") || message.starts_with("Invalid buffer size");
}

bool is_of_another_device(std::string_view message) {
  return message.starts_with("CUDA out of memory") ||
         (message.starts_with("[enforce fail at") && message.find("DefaultCPUAllocator:") != message.npos);
}

// Of the frame's instruction, in bytes.
int offset_in(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

// From the program's first frame to the one that raised.
std::string stack_of(const std::vector<PyTracebackObject*>& entries) {
  std::vector<std::pair<PyFrameObject*, int>> frames;  // innermost first
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry)
    frames.emplace_back((*entry)->tb_frame, (*entry)->tb_lasti);
  // An error that is seen as it leaves a C function has no traceback yet.
  PyFrameObject* caller =
      frames.empty() ? PyThreadState_GetFrame(PyThreadState_Get()) : PyFrame_GetBack(frames.back().first);
  for (; caller; caller = PyFrame_GetBack(caller)) {
    Py_DECREF(caller);  // it is running, or the frame that it called holds it
    frames.emplace_back(caller, offset_in(caller));
  }
  frames.resize(std::min(frames.size(), kDeepestStack));
  std::string text;
  for (; !frames.empty(); frames.pop_back()) {
    PyCodeObject* code = PyFrame_GetCode(frames.back().first);
    if (!text.empty()) text += '\n';
    append_frame(text, code, frames.back().second);
    Py_DECREF(code);
  }
  return text;
}

PyObject* message_object(PyObject* exception) {
  if (!exception || !PyExceptionInstance_Check(exception)) return exception;
  PyObject* args = reinterpret_cast<PyBaseExceptionObject*>(exception)->args;
  return args && PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : nullptr;
}

bool is_out_of_memory(PyObject* exception) {
  const std::string_view message = message_of(exception);
  return watches_errors && (is_of_mps(message) || is_of_another_device(message));
}

SeenError* find_seen(PyObject* exception) {
  const auto found = std::ranges::find(seen_errors, message_object(exception), &SeenError::message);
  return found == seen_errors.end() || !found->message ? nullptr : &*found;
}

void log_failure(PyObject* exception, Failure failure, const std::string& stack) {
  const std::string_view message = message_of(exception);
  Writer writer;
  if (!writer) return;
  Record record = memory_record(writer.log(), kOutOfMemory | (is_of_mps(message) ? kOnMps : 0), 0, failure);
  record.name = writer.names().intern(message.substr(0, kLongestMessage), Priority::kHigh);
  if (!stack.empty()) record.stack = writer.names().intern(stack, Priority::kHigh);
  writer.log().instant(record);
}

void note_new_failure(PyObject* exception, PyObject* traceback) {
  const SeenError seen{Py_NewRef(message_object(exception)), bool(PyExceptionInstance_Check(exception))};
  Py_XDECREF(std::exchange(seen_errors[failures_seen++ % seen_errors.size()], seen).message);
  if (is_of_mps(message_of(exception))) confirm_out_of_memory();
  if (!traceback && seen.has_object)
    traceback = reinterpret_cast<PyBaseExceptionObject*>(exception)->traceback;
  std::vector<PyTracebackObject*> entries;
  auto* entry =
      traceback && PyTraceBack_Check(traceback) ? reinterpret_cast<PyTracebackObject*>(traceback) : nullptr;
  for (; entry; entry = entry->tb_next) entries.push_back(entry);
  log_failure(exception, kRaised, stack_of(entries));
}

// A new reference, or null. Before 3.12, an error's object is made in the frame that catches it, and is given
// its traceback only afterwards. That has just been made, so it is among the collector's youngest objects.
PyObject* traceback_of_error_being_caught() {
#if PY_VERSION_HEX >= 0x030C0000
  return nullptr;
#else
  const bool collects = PyGC_Disable();
  PyFrameObject* frame = PyEval_GetFrame();
  PyObject* gc = frame ? PyImport_ImportModule("gc") : nullptr;
  PyObject* young = gc ? PyObject_CallMethod(gc, "get_objects", "i", 0) : nullptr;
  PyObject* found = nullptr;
  for (Py_ssize_t place = young && PyList_Check(young) ? PyList_GET_SIZE(young) : 0; !found && place--;) {
    auto* entry = reinterpret_cast<PyTracebackObject*>(PyList_GET_ITEM(young, place));
    if (PyTraceBack_Check(entry) && entry->tb_frame == frame && entry->tb_lasti == offset_in(frame))
      found = Py_NewRef(entry);
  }
  PyErr_Clear();
  Py_XDECREF(young);
  Py_XDECREF(gc);
  if (collects) PyGC_Enable();
  return found;
#endif
}

template <int kClass>
PyObject* make_error(PyObject* type, PyObject* const* args, size_t count, PyObject* keywords) {
  const vectorcallfunc entry = error_classes[kClass].entry;
  if (!PyVectorcall_NARGS(count) || !PyUnicode_Check(args[0]) || !is_out_of_memory(args[0]))
    return call_entry(entry, type, args, count, keywords);
  PyObject* traceback =
      traceback_of_error_being_caught();  // first, since making the error may start a collection
  PyObject* error = call_entry(entry, type, args, count, keywords);
  if (SeenError* seen = find_seen(error); seen && !seen->has_object) {
    seen->has_object = true;
  } else if (error) {
    try {
      note_new_failure(error, traceback);
    } catch (const std::bad_alloc&) {  // the job must still get its own error
    }
  }
  Py_XDECREF(traceback);
  return error;
}

template <int kClass>
void watch_error_class(PyObject* error_class, bool is_on) {
  WatchedClass& watched = error_classes[kClass];
  auto* type = reinterpret_cast<PyTypeObject*>(error_class);
  if (is_on && !watched.type) {
    watched = {type, std::exchange(type->tp_vectorcall, make_error<kClass>)};
  } else if (!is_on && type->tp_vectorcall == make_error<kClass>) {  // else another tool's calls ours
    type->tp_vectorcall = watched.entry;
    watched.type = nullptr;
  }
}

// Borrowed, or null. torch does not export it to C++.
PyObject* torchs_error_class() {
  static PyObject* const found = [] {
    PyObject* bindings = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
    PyObject* type = bindings ? PyObject_GetAttrString(bindings, "OutOfMemoryError") : nullptr;
    if (!type) PyErr_Clear();
    return type && PyType_Check(type) ? type : nullptr;
  }();
  return found;
}

// Of an error and those that it was raised from, the latest that is a lack of memory.
PyObject* failure_behind(PyObject* exception) {
  for (int left = kLongestChain; left-- && exception && PyExceptionInstance_Check(exception);) {
    if (is_out_of_memory(exception)) return exception;
    const auto* fields = reinterpret_cast<PyBaseExceptionObject*>(exception);
    exception = fields->cause ? fields->cause : fields->context;
  }
  return nullptr;
}

}  // namespace

std::string_view message_of(PyObject* exception) {
  PyObject* message = message_object(exception);
  const char* text = message && PyUnicode_Check(message) ? PyUnicode_AsUTF8(message) : "";
  if (!text) PyErr_Clear();
  return text ? text : "";
}

void watch_errors(bool is_on) {
  watches_errors = is_on;
  watch_error_class<0>(PyExc_RuntimeError, is_on);
  if (PyObject* of_torch = torchs_error_class()) watch_error_class<1>(of_torch, is_on);
  for (SeenError& seen : seen_errors) Py_CLEAR(seen.message);
}

void note_exception(PyObject* exception, PyObject* traceback) {
  if (is_out_of_memory(exception) && !find_seen(exception)) note_new_failure(exception, traceback);
}

void note_last_exception(PyObject* exception) {
  note_exception(exception);
  PyObject *type, *handled, *traceback;
  PyErr_GetExcInfo(&type, &handled, &traceback);
  // The third is the error that has ended the script, if this is the interpreter's exit.
  for (PyObject* candidate : {exception, handled, PySys_GetObject("last_value")}) {
    if (PyObject* failure = failure_behind(candidate); failure && find_seen(failure))
      log_failure(failure, kLeftCapture, "");
  }
  for (PyObject* used : {type, handled, traceback}) Py_XDECREF(used);
}

uint64_t count_failures() {
  return failures_seen;
}

}  // namespace torch_ext

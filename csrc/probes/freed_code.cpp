#include "probes/freed_code.h"

#include <Python.h>

#include <utility>

namespace torch_ext::freed_code {
namespace {

// Python has watchers of code only from 3.12 on, so the type's destructor is wrapped.
destructor earlier_destructor = nullptr;

void free_and_count(PyObject* code) {
  earlier_destructor(code);
  ++frees;
  ++frees_by_slot[slot_of(code)];
}

}  // namespace

void count(bool is_on) {
  if (is_on) {
    if (!earlier_destructor) earlier_destructor = std::exchange(PyCode_Type.tp_dealloc, free_and_count);
    for (auto& slot : frees_by_slot)
      slot.store(slot.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  } else if (PyCode_Type.tp_dealloc == free_and_count) {  // otherwise another tool's wrapper calls ours
    PyCode_Type.tp_dealloc = std::exchange(earlier_destructor, nullptr);
  }
}

}  // namespace torch_ext::freed_code

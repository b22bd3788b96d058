// Follows the CPU memory that torch's allocator did not make: NumPy's, a buffer's, a mapped file's, or shared
// memory.
//
// Its owner recognizes its deleter, so that must stay. A weak reference to the storage's Python object tells
// of the free instead: torch keeps that object for as long as the storage lives. Many storages may view the
// same memory, so those that overlap are one block.

#include "probes/python.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <unordered_map>

#include "probes/storages.h"

namespace torch_ext {
namespace {

struct ForeignBlock {
  uintptr_t end;
  size_t views;
  Role role;  // the label that decides its category, or kRoles
};

struct View {
  uintptr_t start;
  PyObject* weak_reference;
};

struct Maker {
  vectorcallfunc entry;  // null if its calls went through its type
  Role role;
};

// The GIL guards these.
auto& foreign_blocks = *new std::map<uintptr_t, ForeignBlock>;  // by their start. None overlap.
auto& views = *new std::unordered_map<const void*, View>;       // by their storage
auto& makers = *new std::unordered_map<PyObject*, Maker>;

void log_foreign(Kind kind, uintptr_t start, size_t bytes, uint32_t role, uint64_t since_ticks = 0) {
  if (Writer writer; writer) {
    Record record = memory_record(writer.log(), kind, bytes, start);
    record.name = role | kForeignBlock | kByAddress;
    if (since_ticks) record.start = since_ticks;
    writer.log().instant(record);
  }
}

auto block_at(uintptr_t address) {
  return std::prev(foreign_blocks.upper_bound(address));
}

// Views that overlap have one owner, which keeps all its memory for as long as any of them lives. So a block
// grows with its views, and never shrinks.
void add_view(uintptr_t start, uintptr_t end, Role role, uint64_t since_ticks) {
  auto old = foreign_blocks.upper_bound(start);
  if (old != foreign_blocks.begin() && std::prev(old)->second.end > start) --old;
  if (old != foreign_blocks.end() && old->first <= start && end <= old->second.end) {
    ++old->second.views;
    return;
  }
  ForeignBlock merged{end, 1, kRoles};
  for (; old != foreign_blocks.end() && old->first < end; old = foreign_blocks.erase(old)) {
    log_foreign(kFree, old->first, 0, 0);
    start = std::min(start, old->first);
    merged = {std::max(end, old->second.end), merged.views + old->second.views,
              std::min(merged.role, old->second.role)};
  }
  foreign_blocks.emplace(start, merged);
  if (role <= kUnknownRole) log_foreign(kAllocation, start, merged.end - start, role, since_ticks);
  if (merged.role != kRoles) log_foreign(kAllocation, start, merged.end - start, merged.role);
}

void remove_view(const void* storage) {
  const auto view = views.extract(storage);
  if (!view) return;
  if (const auto block = block_at(view.mapped().start); --block->second.views == 0) {
    log_foreign(kFree, block->first, 0, 0);
    foreign_blocks.erase(block);
  }
  Py_DECREF(view.mapped().weak_reference);
}

PyObject* on_storage_freed(PyObject* address, PyObject*) {
  remove_view(PyLong_AsVoidPtr(address));
  Py_RETURN_NONE;
}

// Null if memory has run out.
PyObject* watch_storage(c10::StorageImpl& storage) {
  static PyMethodDef definition = {"torch_ext_on_storage_freed", on_storage_freed, METH_O, nullptr};
  const bool collects = PyGC_Disable();  // a collection would run the job's code
  PyObject* object =
      torch::createPyObject(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)));
  PyObject* address = object ? PyLong_FromVoidPtr(&storage) : nullptr;
  PyObject* callback = address ? PyCFunction_New(&definition, address) : nullptr;
  PyObject* weak_reference = callback ? PyWeakref_NewRef(object, callback) : nullptr;
  if (!weak_reference) PyErr_Clear();
  for (PyObject* used : {callback, address, object}) Py_XDECREF(used);
  if (collects) PyGC_Enable();
  return weak_reference;
}

PyObject* call_maker(PyObject* function, PyObject* const* args, size_t count, PyObject* keywords) {
  const Maker maker = makers.at(function);
  PyObject* result = call_entry(maker.entry, function, args, count, keywords);
  const Py_ssize_t given = PyVectorcall_NARGS(count) + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  // What is made of a tensor views memory that is not new.
  const auto is_tensor = [](PyObject* arg) {
    return PyObject_TypeCheck(arg, reinterpret_cast<PyTypeObject*>(THPVariableClass));
  };
  if (result && std::none_of(args, args + given, is_tensor)) follow_new_foreign(result, maker.role);
  return result;
}

}  // namespace

void follow_foreign(c10::StorageImpl& storage, Role role, uint64_t since_ticks) {
  const auto start = reinterpret_cast<uintptr_t>(storage._mutable_data_ptr_no_checks().get());
  const size_t bytes = storage.nbytes();
  if (!bytes) return;
  // A storage that is moved to shared memory stays the same object.
  if (const auto view = views.find(&storage); view != views.end() && view->second.start != start)
    remove_view(&storage);
  if (!views.contains(&storage)) {
    PyObject* weak_reference = watch_storage(storage);
    if (!weak_reference) return;
    views[&storage] = {start, weak_reference};
    add_view(start, start + bytes, role, since_ticks);
  }
  if (role <= kUnknownRole) return;
  auto& [first, block] = *block_at(start);
  block.role = std::min(block.role, role);
  log_foreign(kAllocation, first, block.end - first, role);
}

void follow_new_foreign(PyObject* made, Role role, uint64_t since_ticks) {
  if (!tracks_real_memory()) return;
  c10::Storage storage;
  if (PyObject_TypeCheck(made, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    storage = THPVariable_Unpack(made).unsafeGetTensorImpl()->unsafe_storage();
  } else if (PyObject_TypeCheck(made, &THPStorageType)) {
    storage = THPStorage_Unpack(made);
  }
  if (!storage) return;
  c10::DataPtr& block = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (block.get() && block.device().is_cpu() && !follow_host_block(block))
    follow_foreign(*storage.unsafeGetStorageImpl(), role, since_ticks);
}

bool watch_foreign_maker(PyObject* function, Role role) {
  if (!PyCFunction_Check(function)) return false;
  // Python learns to call functions with these flags directly, past their entry point.
  const int flags = PyCFunction_GET_FLAGS(function);
  if (flags == METH_O || flags & METH_FASTCALL) return false;
  vectorcallfunc& entry = reinterpret_cast<PyCFunctionObject*>(function)->vectorcall;
  if (makers.try_emplace(function, Maker{entry, role}).second) {
    Py_INCREF(function);
    entry = call_maker;
  }
  return true;
}

void unwatch_foreign_makers() {
  std::erase_if(makers, [](const auto& maker) {
    vectorcallfunc& entry = reinterpret_cast<PyCFunctionObject*>(maker.first)->vectorcall;
    if (entry != call_maker) return false;  // another tool's entry point calls ours
    entry = maker.second.entry;
    Py_DECREF(maker.first);
    return true;
  });
}

void forget_foreign_blocks() {
  foreign_blocks.clear();
  for (const auto& view : std::exchange(views, {})) Py_DECREF(view.second.weak_reference);
}

}  // namespace torch_ext

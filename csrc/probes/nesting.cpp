// Nests a capture's spans after the stop. It is one pass as a loop, and twenty times slower as operations on
// columns. torch_ext/passes/nesting.py has the twin that needs no compiler.

#include "probes/python.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace torch_ext {
namespace {

template <typename Item>
std::span<Item> items(const Py_buffer& buffer) {
  return {static_cast<Item*>(buffer.buf), buffer.len / sizeof(Item)};
}

bool nest(std::span<const int32_t> track, std::span<const int64_t> start, std::span<const int64_t> duration,
          std::span<int32_t> latest, std::span<int32_t> parent, std::span<int64_t> own) {
  if (std::min({start.size(), duration.size(), parent.size(), own.size()}) < track.size()) return false;
  std::fill(latest.begin(), latest.end(), -1);
  const auto end = [&](size_t row) { return start[row] + duration[row]; };
  for (size_t row = 0; row < track.size(); ++row) {
    if (static_cast<size_t>(track[row]) >= latest.size()) return false;
    int32_t above = latest[track[row]];
    while (above >= 0 && end(above) <= start[row]) above = parent[above];
    if (above >= 0) {
      if (end(row) > end(above)) return false;
      own[above] -= duration[row];
    }
    parent[row] = above;
    own[row] = duration[row];
    latest[track[row]] = row;
  }
  return true;
}

}  // namespace

// Not through pybind11: Python may end a daemon thread where it takes the GIL back, and a destructor on the
// way out would then abort the process.
PyObject* nest_spans(PyObject*, PyObject* args) {
  Py_buffer track, start, duration, latest, parent, own;
  if (!PyArg_ParseTuple(args, "y*y*y*w*w*w*", &track, &start, &duration, &latest, &parent, &own))
    return nullptr;
  PyThreadState* thread = PyEval_SaveThread();
  const bool nested = nest(items<int32_t>(track), items<int64_t>(start), items<int64_t>(duration),
                           items<int32_t>(latest), items<int32_t>(parent), items<int64_t>(own));
  PyEval_RestoreThread(thread);
  for (Py_buffer* buffer : {&track, &start, &duration, &latest, &parent, &own}) PyBuffer_Release(buffer);
  return PyBool_FromLong(nested);
}

}  // namespace torch_ext

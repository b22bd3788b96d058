// Flattens Kineto's tree of events into rows.
#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>

namespace torch_ext::edge {

// torch_ext/edge/_lite_rows.py mirrors these.
enum Kind : int64_t { kOp, kInnerOp, kBackend, kAnnotation, kMemory, kOutOfMemory };

struct Row {
  int64_t kind = kOp;
  int64_t start_ns = 0, end_ns = 0, thread = 0;
  int64_t run = -1;     // which call of the profiled module an op belongs to; -1 for another model's op
  int64_t host = -1;    // the row of the interpreter's op that an inner op or an allocation is inside
  int64_t handle = -1;  // the debug handle of an op or of a backend's event
  // Places in Capture::texts.
  int64_t name = -1, backend = -1, device = -1, shapes = -1, dtypes = -1, arguments = -1;
  int64_t bytes = 0, address = 0, allocated_bytes = 0;
};

struct Capture {
  std::vector<Row> rows;
  std::vector<std::string> texts;
};

// An op's debug handle as Kineto records it: the number of the run, plus one, above the handle itself.
constexpr int kRunShift = 32;
inline int64_t run_of(int64_t tagged) {
  return tagged < 0 ? -1 : (tagged >> kRunShift) - 1;
}
inline int64_t handle_of(int64_t tagged) {
  return tagged < 0 ? -1 : tagged & ((int64_t{1} << kRunShift) - 1);
}

Capture flatten(const torch::autograd::profiler::ProfilerResult& result, bool with_flops);

}  // namespace torch_ext::edge

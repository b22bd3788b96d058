// One capture of the lite interpreter, through Kineto.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "edge/symbols.h"

namespace torch_ext::edge {

struct Options {
  bool record_shapes, profile_memory, with_stack, with_flops, with_modules;
};

// torch_ext/edge/_lite_rows.py mirrors these two.
enum Kind : int64_t { kOp, kInnerOp, kBackend, kAnnotation, kMemory, kOutOfMemory };
struct Row {
  int64_t kind = kOp;
  int64_t start_ns = 0, end_ns = 0, thread = 0;
  int64_t run = -1;     // which call of the profiled module an op belongs to; -1 for another model's op
  int64_t host = -1;    // the row of the interpreter's op that an inner op or an allocation is inside
  int64_t symbol = -1;  // a place in Capture::symbols
  int64_t name = -1, backend = -1, device = -1, shapes = -1, dtypes = -1,
          arguments = -1;  // in Capture::texts
  int64_t bytes = 0, address = 0, allocated_bytes = 0;
};

struct Capture {
  std::vector<Row> rows;
  std::vector<std::string> texts;
  std::vector<Symbol> symbols;
  std::vector<std::string> methods;  // by run
};

// An op's debug handle as Kineto records it: the number of the run, plus one, above the handle itself.
constexpr int kRunShift = 32;
inline int64_t run_of(int64_t tagged) {
  return tagged < 0 ? -1 : (tagged >> kRunShift) - 1;
}
inline int64_t handle_of(int64_t tagged) {
  return tagged < 0 ? -1 : tagged & ((int64_t{1} << kRunShift) - 1);
}

// Records the calling thread from construction. The module must outlive it.
class Session {
 public:
  Session(torch::jit::mobile::Module& module, Options options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  Capture stop();

 private:
  void unmark();

  torch::jit::mobile::Module& module_;
  Options options_;
  std::unordered_map<std::string, std::string> own_metadata_;
  std::shared_ptr<Symbols> symbols_;
  uint64_t tagger_ = 0;
  std::thread::id thread_ = std::this_thread::get_id();
  bool running_ = false;
};

}  // namespace torch_ext::edge

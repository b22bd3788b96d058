// Turns the lite interpreter's debug handles into places in the model.
#pragma once

#include <torch/csrc/jit/mobile/module.h>

namespace torch_ext::edge {

struct SourceFrame {
  std::string file;
  size_t line = 0;
  std::string function;  // empty for the method that was called from outside
  std::string trace;     // for traced code, the Python stack that the tracer saw
};

struct Symbol {
  std::string hierarchy;
  std::vector<SourceFrame> stack;  // outermost first
};

using Symbols = std::unordered_map<int64_t, Symbol>;  // by debug handle

inline SourceFrame frame_at(const torch::jit::SourceRange& range, const std::string& function) {
  SourceFrame frame;
  frame.function = function;
  if (!range.source()) {
    return frame;
  }
  if (auto place = range.file_line_col()) {
    frame.file = std::get<0>(*place);
    frame.line = std::get<1>(*place);
  }
  // The tracer stores a Python stack as the source, and a range over the whole of it.
  if (range.start() == 0 && range.end() == range.source()->size()) {
    frame.trace = range.source()->text_str().str();
  }
  return frame;
}

// Module::getCallStack has the same frames, but only as a traceback mixed with lines of source.
inline std::vector<SourceFrame> stack_of(const torch::jit::DebugInfoTuple& info) {
  std::vector<SourceFrame> stack;
  std::string function;
  auto call = std::get<torch::jit::kDebugInfoTupleInlinedCSIndex>(info);
  while (call) {
    stack.push_back(frame_at(call->source_range(), function));
    function = call->function_name();
    call = call->callee().value_or(torch::jit::InlinedCallStackPtr());
  }
  stack.push_back(frame_at(std::get<torch::jit::kDebugInfoTupleSourceRangeIndex>(info), function));
  return stack;
}

inline bool has_debug_info(const torch::jit::mobile::Module& module) {
  // hasDebugHandles() is not enough: a flatbuffer can hold handles, and loads no table for them.
  return !module.getDebugTable().getCallStackPtrMap().empty();
}

// Adds the handle's symbol, unless it is there already or the module does not know the handle.
inline void resolve(Symbols& symbols, const torch::jit::mobile::Module& module, int64_t handle,
                    bool with_modules, bool with_stack) {
  const auto& table = module.getDebugTable().getCallStackPtrMap();
  if (handle >= 0 && (with_modules || with_stack) && !symbols.contains(handle) && table.count(handle)) {
    symbols[handle] = {with_modules ? module.getModuleHierarchy(handle) : "",
                       with_stack ? stack_of(table.at(handle)) : std::vector<SourceFrame>()};
  }
}

}  // namespace torch_ext::edge

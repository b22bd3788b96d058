#include "edge/symbols.h"

#include <torch/csrc/jit/mobile/module.h>

namespace torch_ext::edge {
namespace {

SourceFrame frame_at(const torch::jit::SourceRange& range, const std::string& function) {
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
std::vector<SourceFrame> stack_of(const torch::jit::DebugInfoTuple& info) {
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

}  // namespace

bool has_debug_info(const torch::jit::mobile::Module& module) {
  // hasDebugHandles() is not enough: a flatbuffer can hold handles, and loads no table for them.
  return !module.getDebugTable().getCallStackPtrMap().empty();
}

Symbols::Symbols(const torch::jit::mobile::Module& module, bool with_modules, bool with_stack)
    : module_(std::make_shared<torch::jit::mobile::Module>(module)),
      with_modules_(with_modules),
      with_stack_(with_stack) {}

void Symbols::resolve(int64_t handle) {
  if (handle < 0 || !(with_modules_ || with_stack_) || !indices_.try_emplace(handle, -1).second) {
    return;
  }
  const auto& table = module_->getDebugTable().getCallStackPtrMap();
  const auto entry = table.find(handle);
  if (entry == table.end()) {
    return;
  }
  Symbol symbol;
  if (with_modules_) {
    symbol.hierarchy = module_->getModuleHierarchy(handle);
  }
  if (with_stack_) {
    symbol.stack = stack_of(entry->second);
  }
  indices_[handle] = static_cast<int64_t>(symbols_.size());
  symbols_.push_back(std::move(symbol));
}

int64_t Symbols::index_of(int64_t handle) const {
  const auto found = indices_.find(handle);
  return found == indices_.end() ? -1 : found->second;
}

}  // namespace torch_ext::edge

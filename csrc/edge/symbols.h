// Turns the lite interpreter's debug handles into places in the model.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace torch::jit::mobile {
class Module;
}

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

bool has_debug_info(const torch::jit::mobile::Module& module);

class Symbols {
 public:
  Symbols(const torch::jit::mobile::Module& module, bool with_modules, bool with_stack);

  // Looks the handle up, unless that was done before. Never throws for a handle that is unknown.
  void resolve(int64_t handle);
  // The place in `all()` of a handle that was resolved, or -1.
  int64_t index_of(int64_t handle) const;
  const std::vector<Symbol>& all() const { return symbols_; }

 private:
  // A copy shares the weights and the code, and keeps them alive for as long as Kineto holds its callback.
  std::shared_ptr<const torch::jit::mobile::Module> module_;
  bool with_modules_;
  bool with_stack_;
  std::unordered_map<int64_t, int64_t> indices_;
  std::vector<Symbol> symbols_;
};

}  // namespace torch_ext::edge

// Sends the calls that loaded libraries make into the C library to functions of ours.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

namespace torch_ext::sandbox {

using Hooks = std::unordered_map<std::string_view, void*>;  // by the symbol's name

template <class Function>
void* hook(Function function) {
  return reinterpret_cast<void*>(+function);
}

void add_file_hooks(Hooks& hooks);
void add_program_hooks(Hooks& hooks);
void add_stream_hooks(Hooks& hooks);
void drop_writes_to(const std::vector<int>& descriptors);

// Patches each library that is not patched yet, except this one. The GIL guards these two.
void rebind(const Hooks& hooks);
void restore_bindings();

}  // namespace torch_ext::sandbox

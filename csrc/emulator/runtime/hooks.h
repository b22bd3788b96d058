// How torch finds the device: its MPS hooks and its device guard.
#pragma once

#include <atomic>
#include <string>

namespace torch_ext::emulator {

// Why this build of torch cannot take the device, or nothing. Changes nothing that a program can see.
std::string obstacle_to_hooks();
void install_hooks();

inline std::atomic<unsigned> macos_major{0}, macos_minor{0};

inline bool is_on_macos_or_newer(unsigned major, unsigned minor) {
  return macos_major > major || (macos_major == major && macos_minor >= minor);
}

}  // namespace torch_ext::emulator

// How torch finds the device: its MPS hooks and its device guard.
#pragma once

#include <string>

namespace torch_ext::emulator {

// Why this build of torch cannot take the device, or nothing. Changes nothing that a program can see.
std::string obstacle_to_hooks();
void install_hooks();

void set_macos_version(unsigned major, unsigned minor);
bool is_on_macos_or_newer(unsigned major, unsigned minor);

}  // namespace torch_ext::emulator

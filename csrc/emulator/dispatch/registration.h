#pragma once

#include <string>
#include <vector>

namespace torch_ext::emulator {

// The overloads that a Mac has kernels for, such as "add.out".
struct OpTable {
  std::vector<std::string> dense;
  std::vector<std::string> sparse;
  std::vector<std::string> compressed_sparse;
};

// Any other op is refused, or with `fall_back` is run on copies on the CPU.
void register_kernels(const OpTable& ops, bool fall_back);

}  // namespace torch_ext::emulator

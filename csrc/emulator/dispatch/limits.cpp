#include "emulator/dispatch/limits.h"

namespace torch_ext::emulator {

std::vector<BoundLimit> limits_of(const c10::FunctionSchema&) {
  return {};
}

}  // namespace torch_ext::emulator

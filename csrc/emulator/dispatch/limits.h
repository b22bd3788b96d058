// The limits of dtype and shape inside Metal's kernels.
#pragma once

#include <ATen/core/function_schema.h>

namespace torch_ext::emulator {

struct BoundLimit {
  std::function<void(const c10::FunctionSchema&, c10::ArrayRef<c10::IValue>)> check;
};

std::vector<BoundLimit> limits_of(const c10::FunctionSchema& schema);

}  // namespace torch_ext::emulator

// The limits of dtype and shape inside Metal's kernels, where the CPU's kernel has none.
#pragma once

#include <ATen/core/function_schema.h>

namespace torch_ext::emulator {

struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  const c10::IValue& operator[](std::string_view name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }
};

// Throws what a Mac throws, if the call is past the limit.
using Limit = std::function<void(const Call&)>;

std::vector<Limit> limits_of(const c10::FunctionSchema& schema);

// The name that all overloads of an op share, in place or not: "add" for aten::add_.Scalar.
std::string_view family_of(const c10::FunctionSchema& schema);

}  // namespace torch_ext::emulator

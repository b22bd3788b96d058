// Some Metal kernels take dtypes that the CPU's do not, such as float16 or bool. Those calls run in float32.
#pragma once

#include <ATen/core/stack.h>

#include <unordered_set>

#include "emulator/dispatch/limits.h"

namespace torch_ext::emulator {

// Mostly from the dtypes that torch's OpInfo database lists for MPS and not for the CPU.
// clang-format off
inline const std::unordered_set<std::string_view> kWidenedOps = {
    "_cdist_backward", "_cdist_forward", "_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward", "avg_pool3d", "avg_pool3d_backward",
    "bernoulli", "ceil", "dot", "floor", "floor_divide", "fmod", "histc", "lerp",
    "linalg_householder_product", "max_pool2d_with_indices", "max_pool2d_with_indices_backward", "polar",
    "pow", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "relu", "remainder",
    "replication_pad1d", "replication_pad2d", "replication_pad3d", "silu", "threshold", "trace", "trunc",
    "vdot",
};
// clang-format on

inline bool is_narrow(const c10::IValue& value, const c10::Argument& parameter) {
  return value.isTensor() && value.toTensor().defined() && parameter.name() != "indices" &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
         (c10::isReducedFloatingType(value.toTensor().scalar_type()) ||
          c10::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/true));
}

inline bool may_need_widening(const c10::FunctionSchema& schema) {
  return kWidenedOps.contains(family_of(schema)) || family_of(schema).starts_with("special_");
}

// Calls `kernel` on the CPU tensors on the stack, and again on float32 copies if it refuses their dtype.
void run_widening(const c10::FunctionSchema& schema, c10::Stack& stack, auto kernel) {
  const size_t count = schema.arguments().size(), first = stack.size() - count;
  const c10::Stack narrow(stack.begin() + first, stack.end());
  c10::Stack wide;
  std::optional<at::ScalarType> dtype;  // of the first narrow argument
  try {
    return kernel();
  } catch (const c10::NotImplementedError&) {
    wide = narrow;
    for (size_t i = 0; i < count; ++i) {
      if (!is_narrow(narrow[i], schema.arguments()[i])) continue;
      if (!dtype) dtype = narrow[i].toTensor().scalar_type();
      wide[i] = narrow[i].toTensor().to(at::kFloat);
    }
    if (!dtype) throw;
  }
  stack.resize(first);
  stack.insert(stack.end(), wide.begin(), wide.end());
  kernel();
  for (size_t position = first; position < stack.size(); ++position) {
    const at::Tensor result = stack[position].toTensor();
    const auto written = std::find_if(wide.begin(), wide.end(), [&](const c10::IValue& argument) {
      return argument.isTensor() && argument.toTensor().is_same(result);
    });
    if (written != wide.end()) {
      stack[position] = narrow[written - wide.begin()].toTensor().resize_(result.sizes()).copy_(result);
    } else if (result.is_floating_point() || result.is_complex()) {
      stack[position] = result.to(result.is_complex() ? c10::toComplexType(*dtype) : *dtype);
    }
  }
}

}  // namespace torch_ext::emulator

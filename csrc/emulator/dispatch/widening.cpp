#include "emulator/dispatch/widening.h"

#include <unordered_set>

#include "emulator/dispatch/limits.h"

namespace torch_ext::emulator {
namespace {

// Mostly from the dtypes that torch's OpInfo database lists for MPS and not for the CPU.
// clang-format off
const std::unordered_set<std::string_view> kOps = {
    "_cdist_backward", "_cdist_forward", "_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward", "avg_pool3d", "avg_pool3d_backward",
    "bernoulli", "ceil", "dot", "floor", "floor_divide", "fmod", "histc", "lerp",
    "linalg_householder_product", "max_pool2d_with_indices", "max_pool2d_with_indices_backward", "polar",
    "pow", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "relu", "remainder",
    "replication_pad1d", "replication_pad2d", "replication_pad3d", "silu", "threshold", "trace", "trunc",
    "vdot",
};
// clang-format on

bool is_narrow(const c10::IValue& value, const c10::Argument& parameter) {
  return value.isTensor() && value.toTensor().defined() && parameter.name() != "indices" &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
         (c10::isReducedFloatingType(value.toTensor().scalar_type()) ||
          c10::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/true));
}

}  // namespace

bool may_need_widening(const c10::FunctionSchema& schema) {
  return kOps.contains(family_of(schema)) || family_of(schema).starts_with("special_");
}

void run_widening(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                  c10::function_ref<void()> kernel) {
  const size_t count = schema.arguments().size(), first = stack.size() - count;
  const torch::jit::Stack narrow(stack.begin() + first, stack.end());
  std::optional<at::ScalarType> dtype;
  try {
    return kernel();
  } catch (const c10::NotImplementedError&) {
    for (size_t i = 0; i < count && !dtype; ++i) {
      if (is_narrow(narrow[i], schema.arguments()[i])) dtype = narrow[i].toTensor().scalar_type();
    }
    if (!dtype) throw;
  }
  torch::jit::Stack wide = narrow;
  for (size_t i = 0; i < count; ++i) {
    if (is_narrow(narrow[i], schema.arguments()[i])) wide[i] = narrow[i].toTensor().to(at::kFloat);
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

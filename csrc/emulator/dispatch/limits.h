// The dtypes and shapes that a Mac refuses and the CPU takes. Each error has a Mac's type and phrase.
#pragma once

#include <ATen/core/function_schema.h>

#include "torch_releases/differences.h"

namespace torch_ext::emulator {

inline bool is_double_precision(c10::ScalarType dtype) {
  return dtype == c10::kDouble || dtype == c10::kComplexDouble;
}

inline void check_can_exist(c10::ScalarType dtype, size_t dims) {
  TORCH_CHECK_TYPE(
      !is_double_precision(dtype),
      "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
      "Please use float32 instead.");
  TORCH_CHECK(dims <= 16, "MPS supports tensors with dimensions <= 16, but got ", dims, ".");
}

inline bool has_metal_type(c10::ScalarType dtype) {
  if (dtype == c10::ScalarType::Float8_e4m3fn) return releases::kHasFloat8E4m3fn;
  if (dtype == c10::ScalarType::Float8_e8m0fnu) return releases::kHasFloat8E8m0fnu;
  return !is_double_precision(dtype) && !c10::isFloat8Type(dtype) &&
         dtype != c10::ScalarType::Float4_e2m1fn_x2;
}

// An 8-bit or 4-bit float that Metal has no type for can still be stored and moved.
inline void check_can_compute(c10::ScalarType dtype) {
  check_can_exist(dtype, 0);
  TORCH_CHECK_TYPE(has_metal_type(dtype), "Trying to convert ", dtype,
                   " to the MPS backend but it does not have support for that dtype.");
}

struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  const c10::IValue& operator[](std::string_view name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }
};

// Throws what a Mac throws, if the call is past the limit.
using Limit = std::function<void(const Call&)>;

// The limits of one op's kernel, beyond the checks above, which hold for every op.
std::vector<Limit> limits_of(const c10::FunctionSchema& schema);

// The name that all overloads of an op share, in place or not: "add" for aten::add_.Scalar.
std::string_view family_of(const c10::FunctionSchema& schema);

}  // namespace torch_ext::emulator

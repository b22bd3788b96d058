// What a Mac refuses whatever the op. Each error has the type and the phrase that users match there.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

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

inline bool is_tiny_float(c10::ScalarType dtype) {
  return c10::isFloat8Type(dtype) || dtype == c10::ScalarType::Float4_e2m1fn_x2;
}

inline bool has_metal_type(c10::ScalarType dtype) {
  if (dtype == c10::ScalarType::Float8_e4m3fn) return releases::kHasFloat8E4m3fn;
  if (dtype == c10::ScalarType::Float8_e8m0fnu) return releases::kHasFloat8E8m0fnu;
  return !is_double_precision(dtype) && !is_tiny_float(dtype);
}

// An 8-bit or 4-bit float that Metal has no type for can still be stored and moved.
inline void check_can_compute(c10::ScalarType dtype) {
  check_can_exist(dtype, 0);
  TORCH_CHECK_TYPE(has_metal_type(dtype), "Trying to convert ", dtype,
                   " to the MPS backend but it does not have support for that dtype.");
}

}  // namespace torch_ext::emulator

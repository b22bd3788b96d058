// Some Metal kernels take dtypes that the CPU's do not, such as float16 or bool. Those calls run in float32.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

namespace torch_ext::emulator {

bool may_need_widening(const c10::FunctionSchema& schema);

// Calls `kernel` on the CPU tensors on the stack, and again on float32 copies if it refuses their dtype.
void run_widening(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                  c10::function_ref<void()> kernel);

}  // namespace torch_ext::emulator

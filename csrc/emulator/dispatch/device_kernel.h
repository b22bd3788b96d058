#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "emulator/dispatch/aliases.h"
#include "emulator/dispatch/limits.h"

namespace torch_ext::emulator {

// The mps kernel of one op. It refuses what a Mac refuses, then runs a CPU kernel on aliases of the
// arguments.
class DeviceKernel final : public c10::OperatorKernel {
 public:
  // With no `stand_in`, the op's own CPU kernel is run.
  explicit DeviceKernel(c10::KernelFunction stand_in = {}) : stand_in_(std::move(stand_in)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

 private:
  struct TensorParameter {
    size_t position;
    bool written;
    bool may_be_on_cpu;
    bool may_be_cpu_scalar;
  };

  // Worked out at the first call, since most ops are never called.
  void study(const c10::OperatorHandle& op);
  void check_tensors(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const;
  bool waits_for_stream(c10::ArrayRef<c10::IValue> arguments) const;
  void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack,
                   Aliases& aliases) const;

  c10::KernelFunction stand_in_;
  std::once_flag studied_;
  std::vector<TensorParameter> tensors_;
  std::optional<size_t> generator_, device_, dtype_;
  std::vector<Limit> limits_;
  bool widens_ = false;
  bool reads_back_ = false;
  bool indexes_ = false;  // the op is x[index] or x[index] = y
};

}  // namespace torch_ext::emulator

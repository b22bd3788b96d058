// Running CPU kernels on the device's memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext::emulator {

// Within it, ops go straight to their kernels, unseen by autograd, autocast, modes and profilers.
class HostScope {
 public:
  enum Memory { kHostMemory, kDeviceMemory };

  // `memory` says where new CPU tensors are put.
  explicit HostScope(Memory memory);
  ~HostScope();
  HostScope(const HostScope&) = delete;
  HostScope& operator=(const HostScope&) = delete;

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  bool was_recording_;
  bool was_allocating_on_device_;
};

// A CPU storage over the same bytes, which it does not own. If it is resized, it gets new device memory.
c10::Storage host_twin(const c10::Storage& storage);
// A tensor with the dtype and geometry of `model`, on `storage` and on that storage's device.
at::Tensor view_on(c10::Storage storage, const at::Tensor& model);

// How many bytes of its storage a tensor needs, if it is not empty.
inline size_t bytes_needed(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return (last + 1) * tensor.itemsize();
}

// False when the user has shrunk the storage under it.
inline bool fits_its_storage(const at::Tensor& tensor) {
  return tensor.numel() == 0 || bytes_needed(tensor) <= tensor.storage().nbytes();
}

inline void check_fits_its_storage(const at::Tensor& tensor) {
  TORCH_CHECK(fits_its_storage(tensor), "An mps tensor of size ", tensor.sizes(),
              " is out of bounds of its storage, which was resized to ", tensor.storage().nbytes(), " bytes");
}

inline at::Tensor host_view(const at::Tensor& tensor) {
  return view_on(host_twin(tensor.storage()), tensor);
}

// Shares the data, but no Python object, autograd history or later change of shape.
inline at::Tensor plain_view(const at::Tensor& tensor) {
  return view_on(tensor.storage(), tensor);
}

}  // namespace torch_ext::emulator

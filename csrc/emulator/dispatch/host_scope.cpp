#include "emulator/dispatch/host_scope.h"

#include <ATen/record_function.h>

#include "emulator/runtime/host_memory.h"

namespace torch_ext::emulator {

HostScope::HostScope(Memory memory)
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView),
      was_recording_(at::isRecordFunctionEnabled()),
      was_allocating_on_device_(std::exchange(allocating_on_device, memory == kDeviceMemory)) {
  if (was_recording_) at::enableRecordFunction(false);
}

HostScope::~HostScope() {
  allocating_on_device = was_allocating_on_device_;
  if (was_recording_) at::enableRecordFunction(true);
}

c10::Storage host_twin(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(const_cast<void*>(storage.data()), c10::DeviceType::CPU), disguised_device_allocator,
          storage.resizable()};
}

at::Tensor view_on(c10::Storage storage, const at::Tensor& model) {
  constexpr c10::DispatchKeySet lazy_bits({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU), mps(c10::DispatchKey::MPS);
  const c10::TensorImpl& source = *model.unsafeGetTensorImpl();
  // With no autograd key it is an inference tensor, which spares the allocation of a version counter.
  const c10::DispatchKeySet keys =
      (storage.device_type() == c10::DeviceType::CPU ? cpu : mps) | (source.key_set() & lazy_bits);
  auto view =
      c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys, source.dtype());
  view->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return at::Tensor(std::move(view));
}

}  // namespace torch_ext::emulator

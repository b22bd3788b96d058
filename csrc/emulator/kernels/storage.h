#pragma once

#include <cstddef>

namespace c10 {
struct StorageImpl;
}

namespace torch_ext::emulator {

void resize_storage(c10::StorageImpl& storage, size_t bytes);

}  // namespace torch_ext::emulator

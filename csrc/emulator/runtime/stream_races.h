// Finds work on one stream that uses what another stream wrote, with no wait between.
#pragma once

#include <ATen/core/ATen_fwd.h>
#include <c10/core/StorageImpl.h>

#include "emulator/runtime/streams.h"

namespace torch_ext::emulator {

// The latest writes to one block of device memory. Forgetting an older one can only hide a race.
struct RecentWrites {
  struct Write {
    size_t first_byte, past_byte;
    uint64_t epoch : 56, stream : 7, has_gaps : 1;
  };
  size_t count;
  std::array<Write, 4> writes;
};

// Both are for work that this thread issues now.
void note_write(const at::Tensor& tensor);
void note_write(const c10::StorageImpl& whole);

// A stream that has written to the tensor, and that the current one has not waited for.
std::optional<StreamId> unawaited_writer(const at::Tensor& tensor);

}  // namespace torch_ext::emulator

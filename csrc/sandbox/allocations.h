// Lists what one thread allocates on the CPU while it runs a kernel.
#pragma once

#include <cstdint>
#include <vector>

namespace torch_ext::sandbox {

// An allocation that would take the thread past `most_bytes` fails. One thread may measure at a time.
void start_measuring(int64_t most_bytes);

// The size of each allocation, and the negated size of each free, in order.
std::vector<int64_t> stop_measuring();

}  // namespace torch_ext::sandbox

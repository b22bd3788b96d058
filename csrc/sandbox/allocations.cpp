#include "sandbox/allocations.h"

#include <c10/core/CPUAllocator.h>

#include <memory>
#include <unordered_map>

namespace torch_ext::sandbox {
namespace {

struct Measurement {
  int64_t room;
  std::unordered_map<void*, int64_t> sizes{};
  std::vector<int64_t> changes{};
};

thread_local std::unique_ptr<Measurement> measurement;
c10::Allocator* const plain = c10::GetDefaultCPUAllocator();

void free_block(void* address) {
  if (auto block =
          measurement ? measurement->sizes.extract(address) : decltype(Measurement::sizes)::node_type{}) {
    measurement->changes.push_back(-block.mapped());
    measurement->room += block.mapped();
  }
  plain->raw_deallocate(address);
}

// Its blocks are the default allocator's, so either can free the other's.
struct MeasuringAllocator final : c10::Allocator{c10::DataPtr allocate(size_t bytes) override{
                                      if (!measurement || !bytes) return plain->allocate(bytes);
const auto size = static_cast<int64_t>(bytes);
TORCH_CHECK(size <= measurement->room, "the kernel needs too much memory to be measured");
void* address = plain->raw_allocate(bytes);
measurement->changes.push_back(measurement->sizes[address] = size);
measurement->room -= size;
return {address, address, free_block, c10::Device(c10::kCPU)};
}  // namespace
c10::DeleterFnPtr raw_deleter() const override {
  return free_block;
}
void copy_data(void* target, const void* source, size_t bytes) const override {
  plain->copy_data(target, source, bytes);
}
}  // namespace torch_ext::sandbox
&measuring = *new MeasuringAllocator;  // a storage may keep a pointer to it

}  // namespace

void start_measuring(int64_t most_bytes) {
  TORCH_CHECK(c10::GetCPUAllocator() == plain, "another library has replaced torch's allocator");
  c10::SetCPUAllocator(&measuring);
  measurement.reset(new Measurement{most_bytes});
}

std::vector<int64_t> stop_measuring() {
  if (c10::GetCPUAllocator() == &measuring) c10::SetCPUAllocator(plain);
  const std::unique_ptr<Measurement> ended = std::move(measurement);
  return ended ? ended->changes : std::vector<int64_t>{};
}

}  // namespace torch_ext::sandbox

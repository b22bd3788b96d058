#include "shaders/runtime/regions.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <system_error>
#include <utility>

namespace torch_ext::shaders {
namespace {

constexpr size_t kMostBytesToKeep = 256 << 20, kMappingStep = 64 << 10;
constexpr size_t kStagger = 19 * 256;

void* map(uintptr_t address, size_t size, int access) {
  void* memory = mmap(reinterpret_cast<void*>(address), size, access,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
  if (memory != MAP_FAILED) return memory;
  throw std::system_error(
      errno, std::generic_category(),
      "No room to check a shader's memory. TORCH_EXT_MPS_SHADER_CHECKS=0 runs it unchecked");
}

}  // namespace

void Region::reserve_cells() {
  const size_t cells = (size >> cell_bits) + 1;
  if (cells <= cell_capacity) return;
  for (Stamp** stamps : {&writes, &reads}) {
    auto* larger = static_cast<Stamp*>(std::calloc(cells, sizeof(Stamp)));
    if (larger == nullptr) throw std::bad_alloc();
    if (has_reads || has_writes) std::copy_n(*stamps, cell_capacity, larger);
    std::free(std::exchange(*stamps, larger));
  }
  cell_capacity = cells;
}

void Region::refine(size_t offset_and_size) {
  const unsigned step = cell_bits - std::countr_zero(offset_and_size);
  cell_bits -= step;
  reserve_cells();
  for (size_t cell = size >> cell_bits; cell > 0 && (has_reads || has_writes); --cell)
    writes[cell] = writes[cell >> step], reads[cell] = reads[cell >> step];
}

void Region::release() {
  if (mapped) map(base, mapped, PROT_NONE);
  std::free(writes);
  std::free(reads);
  *this = {};
}

Region& Regions::add(char* original, size_t size, bool is_tracked) {
  const size_t spacing = size_t{1} << spacing_bits_;
  // Addresses that differ only in their high bits compete for one place in the processor's cache.
  const size_t lead = used_ % 16 * kStagger + uintptr_t(original) % 256;
  if (size > spacing / 2) throw std::length_error("A buffer is too large to be checked");
  Region& region = all_[used_];
  region.base = arena_ + used_++ * spacing + spacing / 4;  // the first quarter is for negative indices
  if (const size_t needed = lead + size + sizeof(long); needed > region.mapped) {
    const size_t rounded = (needed / kMappingStep + 1) * kMappingStep;
    map(region.base, rounded, PROT_READ | PROT_WRITE);
    region.mapped = rounded;
  }
  region = {.begin = region.base + lead,
            .size = size,
            .is_tracked = is_tracked,
            .cell_bits = 2,
            .writes = region.writes,
            .reads = region.reads,
            .original = original,
            .base = region.base,
            .mapped = region.mapped,
            .cell_capacity = region.cell_capacity};
  if (is_tracked) region.reserve_cells();
  void* copy = reinterpret_cast<void*>(region.begin);
  original ? std::memcpy(copy, original, size) : std::memset(copy, 0, size);
  return region;
}

void Regions::lay_out(const Launch& launch) {
  const std::vector<Span>& spans = launch.spans;
  if (!arena_) arena_ = uintptr_t(map(0, size_t{1} << kArenaBits, PROT_NONE));
  const size_t count = std::max(kLeastCount, std::bit_ceil(spans.size() + launch.variables.size()));
  if (count != all_.size()) trim(true);
  all_.resize(count);
  spacing_bits_ = kArenaBits - std::countr_zero(count);
  used_ = 0;

  // Spans that overlap share a region, so that a write through one is seen through the other.
  std::vector<size_t> order(spans.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(spans[i].size > 0, spans[i].data); });
  addresses.resize(spans.size());
  for (size_t first = 0, last; first < order.size(); first = last) {
    Span whole = spans[order[first]];
    for (last = first + 1;
         last < order.size() && whole.size && spans[order[last]].data < whole.data + whole.size; ++last) {
      const Span& span = spans[order[last]];
      whole.size = std::max<size_t>(whole.size, span.data + span.size - whole.data);
      whole.is_writable |= span.is_writable;
    }
    const Region& region = add(whole.data, whole.size, whole.is_writable);
    for (size_t i = first; i < last; ++i)
      addresses[order[i]] = region.begin + (spans[order[i]].data - whole.data);
  }
  for (const msl::Variable& variable : launch.variables) {
    Region& region = add(nullptr, variable.size, true);
    region.is_threadgroup = true;
    addresses.push_back(region.begin);
  }
}

void Regions::unmap_arena() {
  if (arena_) munmap(reinterpret_cast<void*>(arena_), size_t{1} << kArenaBits);
}

void Regions::trim(bool everything) {
  size_t bytes = 0;
  for (const Region& region : all_) bytes += region.mapped + 2 * region.cell_capacity * sizeof(Stamp);
  if (everything || bytes > kMostBytesToKeep) std::ranges::for_each(all_, &Region::release);
  used_ = 0;
}

}  // namespace torch_ext::shaders

// The memory of a checked launch. Each buffer is copied to a region of its own, many gigabytes from the next.
// So an address tells which buffer was meant however wrong the index was, and a failed launch changes
// nothing.
#pragma once

#include <cstdlib>
#include <memory>

#include "shaders/runtime/launch.h"

namespace torch_ext::shaders {

// Which thread touched a cell of memory, and when. See checker.cpp.
using Stamp = uint64_t;

struct Region {
  uintptr_t begin = 0;
  size_t size = 0;
  bool is_tracked = false;  // memory that nobody may write cannot be raced for
  bool is_threadgroup = false, has_reads = false, has_writes = false, has_race = false,
       has_unwritten_read = false;
  unsigned cell_bits = 0;  // a cell has 1 << cell_bits bytes
  // For each cell, its last write and one of its reads. Stamps of earlier launches are left in place.
  Stamp *writes = nullptr, *reads = nullptr;
  char* original = nullptr;

  uintptr_t base = 0;
  size_t mapped = 0, cell_capacity = 0;

  bool holds(uintptr_t address, size_t bytes) const {
    return address - begin <= size && bytes <= size - (address - begin);
  }
  // Makes the cells so small that an access with this offset and size covers whole ones.
  void refine(size_t offset_and_size);
  void reserve_cells();
  void release();
};

// There is one set for the process, which is kept between launches to spare the page faults.
class Regions {
 public:
  // 8 TiB of addresses, with no memory behind them. Shared by 64 regions, that covers any 32-bit index.
  static constexpr unsigned kArenaBits = 43;
  static constexpr size_t kLeastCount = 64, kWidestSpacing = (size_t{1} << kArenaBits) / kLeastCount;

  void lay_out(const Launch& launch);
  // Frees all the memory if that is much, or if told to.
  void trim(bool everything);
  // For a set that will never be used again.
  void unmap_arena();

  // Null for an address that is near no region.
  Region* find(uintptr_t address) {
    const size_t index = (address - arena_) >> spacing_bits_;
    return index < used_ ? &all_[index] : nullptr;
  }
  Region* begin() { return all_.data(); }
  Region* end() { return all_.data() + used_; }

  // For each span, and then for each threadgroup variable.
  std::vector<uintptr_t> addresses;

 private:
  Region& add(char* original, size_t size, bool is_tracked);

  uintptr_t arena_ = 0;
  unsigned spacing_bits_ = 0;
  size_t used_ = 0;
  std::vector<Region> all_;
};

}  // namespace torch_ext::shaders

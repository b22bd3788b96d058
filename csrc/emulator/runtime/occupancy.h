#pragma once

#include <string_view>

namespace torch_ext::emulator {

// Marks this thread as inside the device, and warns if another is. It keeps nobody out: kernels share no
// state, so the emulator is safe where Metal is not.
class Occupancy {
 public:
  explicit Occupancy(std::string_view op);
  ~Occupancy();
  Occupancy(const Occupancy&) = delete;
  Occupancy& operator=(const Occupancy&) = delete;
};

}  // namespace torch_ext::emulator

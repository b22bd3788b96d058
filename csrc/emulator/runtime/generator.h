#pragma once

#include <ATen/core/Generator.h>

namespace torch_ext::emulator {

const at::Generator& default_generator();
at::Generator new_generator();

// The random bits of one op (SplitMix64). Making one moves the device's generator on by a step.
class RandomBits {
 public:
  // Takes an op's `generator` argument, and refuses one of another device.
  explicit RandomBits(const std::optional<at::Generator>& generator);

  // The bits that `as_cpu_generator` was called on.
  static RandomBits behind(const at::Generator& cpu_generator) {
    return RandomBits(cpu_generator.current_seed());
  }

  uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }

  // This thread's CPU generator, its whole state filled from these bits. Seeding it would keep only 32 of
  // them, and draws would repeat within a few hundred thousand ops.
  at::Generator as_cpu_generator();

 private:
  explicit RandomBits(uint64_t state) : state_(state) {}

  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  uint64_t state_;
};

}  // namespace torch_ext::emulator

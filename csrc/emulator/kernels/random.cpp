// The CPU's versions of these draw from the CPU's own generator, or seed MKL with 32 bits and so repeat.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include "emulator/kernels/kernels.h"
#include "emulator/runtime/generator.h"

namespace torch_ext::emulator::host {
namespace {

// Sets each element of a dense tensor of type T to 1 with probability `p`, and otherwise to 0.
template <class T>
Tensor draw_mask(Tensor mask, double p, RandomBits bits) {
  const auto threshold = static_cast<uint64_t>(p * 0x1p32);
  T* const data = mask.mutable_data_ptr<T>();
  for (int64_t index = 0, count = mask.numel(); index < count; index += 2) {
    const uint64_t two = bits.next();
    data[index] = (two & 0xffffffff) < threshold;
    if (index + 1 < count) data[index + 1] = (two >> 32) < threshold;
  }
  return mask;
}

}  // namespace

TwoTensors dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true) || p == 0) return {input.clone(), at::ones_like(input, at::kBool)};
  TORCH_CHECK(p > 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  TORCH_CHECK(input.is_floating_point() || input.is_complex(),
              "native_dropout_mps: input must be a floating-point or complex tensor, got ",
              input.scalar_type());
  const Tensor mask = draw_mask<bool>(at::empty_like(input, at::kBool), 1 - p, RandomBits(std::nullopt));
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

Tensor& bernoulli(Tensor& self, double p, std::optional<at::Generator> generator) {
  TORCH_CHECK(p >= 0 && p <= 1, "bernoulli_mps_ expects p to be in [0, 1], but got p=", p);
  const RandomBits bits = RandomBits::behind(*generator);
  if (self.scalar_type() != at::kFloat || !self.is_non_overlapping_and_dense()) {
    return self.copy_(draw_mask<bool>(at::empty_like(self, at::kBool), p, bits));
  }
  draw_mask<float>(self, p, bits);
  return self;
}

Tensor& exponential(Tensor& self, double rate, std::optional<at::Generator> generator) {
  TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
  TORCH_CHECK(
      self.is_floating_point(),
      "Exponential distribution is a continuous probability distribution. dtype must be a floating point "
      "but you specified ",
      self.dtype());
  RandomBits bits = RandomBits::behind(*generator);
  const Tensor draws = at::empty_like(self, at::kFloat);
  float* const data = draws.mutable_data_ptr<float>();
  for (int64_t index = 0; index < draws.numel(); ++index) {
    const double uniform = ((bits.next() >> 12) + 0.5) * 0x1p-52;  // never 0 or 1
    data[index] = -std::log(uniform) / rate;
  }
  return self.copy_(draws);
}

Kernels random_kernels() {
  return {kernel<&dropout>("native_dropout"), kernel<&bernoulli>("bernoulli_.float"),
          kernel<&exponential>("exponential_")};
}

}  // namespace torch_ext::emulator::host

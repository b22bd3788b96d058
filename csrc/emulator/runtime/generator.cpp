#include "emulator/runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "emulator/runtime/memory.h"

namespace torch_ext::emulator {
namespace {

// The bytes of get_state(), laid out as on a Mac.
struct [[gnu::packed]] State {
  uint32_t unused_philox_words[7];
  uint64_t seed, offset;
};

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(uint64_t seed, uint64_t offset = 0)
      : c10::GeneratorImpl(the_device(), c10::DispatchKeySet(c10::DispatchKey::MPS)),
        seed_(seed),
        offset_(offset) {}

  static c10::DeviceType device_type() { return c10::DeviceType::MPS; }

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }

  uint64_t current_seed() const override { return seed_; }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }
  uint64_t take_offset() { return offset_++; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    new (state.mutable_data_ptr()) State{.unused_philox_words = {}, .seed = seed_, .offset = offset_};
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size");
    const auto* saved = static_cast<const State*>(state.data());
    seed_ = saved->seed;
    offset_ = saved->offset;
  }

 private:
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(seed_, offset_); }

  std::atomic<uint64_t> seed_, offset_;
};

}  // namespace

const at::Generator& default_generator() {
  // torch.manual_seed passes over a device that is not there yet, but the CPU's generator remembers the seed.
  static const auto* const generator = new at::Generator(
      at::make_generator<DeviceGenerator>(at::detail::getDefaultCPUGenerator().current_seed()));
  return *generator;
}

at::Generator new_generator() {
  return at::make_generator<DeviceGenerator>(c10::default_rng_seed_val);
}

RandomBits::RandomBits(const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<DeviceGenerator>(generator, default_generator());
  state_ = mix(mix(source->current_seed() + 1) + source->take_offset());
}

at::Generator RandomBits::as_cpu_generator() {
  thread_local const at::Generator generator = at::detail::createCPUGenerator();
  at::mt19937_data_pod data;
  data.seed_ = state_;
  data.left_ = 1;
  data.seeded_ = true;
  data.next_ = 0;
  for (size_t word = 0; word < data.state_.size(); word += 2) {
    const uint64_t bits = next();
    std::memcpy(&data.state_[word], &bits, sizeof bits);
  }
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  engine.set_data(data);
  cpu->set_engine(engine);
  cpu->set_next_float_normal_sample(std::nullopt);
  cpu->set_next_double_normal_sample(std::nullopt);
  return generator;
}

}  // namespace torch_ext::emulator

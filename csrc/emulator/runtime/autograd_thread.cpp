#include "emulator/runtime/autograd_thread.h"

#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <thread>

namespace torch_ext::emulator {
namespace {

using torch::autograd::Engine;

struct EngineAccess : Engine {
  static auto& queues_of(Engine& engine) { return engine.*&EngineAccess::device_ready_queues_; }
};

thread_local bool started_here = false;

}  // namespace

bool start_autograd_thread(std::function<void()> prepare) {
  Engine& engine = Engine::get_default_engine();
  engine.initialize_device_threads_pool();
  auto& queues = EngineAccess::queues_of(engine);
  if (!queues.empty()) return false;
  queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
  std::thread([&engine, queue = queues.front(), prepare = std::move(prepare)] {
    started_here = true;
    prepare();
    engine.thread_init(0, queue);
  }).detach();
  // A forked child has no such thread. It must neither wait for it, nor touch a queue that it may have
  // locked.
  static Engine* const inherited = &engine;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    inherited->release_workers();
    new std::vector(std::exchange(EngineAccess::queues_of(*inherited), {}));
  });
  return true;
}

bool is_autograd_thread() {
  return started_here;
}

int current_backward_pass() {
  return torch::autograd::get_current_graph_task_id();
}

}  // namespace torch_ext::emulator

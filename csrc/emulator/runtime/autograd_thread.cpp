#include "emulator/runtime/autograd_thread.h"

#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <chrono>
#include <exception>
#include <thread>

namespace torch_ext::emulator {
namespace {

using torch::autograd::Engine;

struct EngineAccess : Engine {
  static auto& queues_of(Engine& engine) { return engine.*&EngineAccess::device_ready_queues_; }
};

thread_local bool started_here = false;
std::weak_ptr<torch::autograd::ReadyQueue> starting_queue;

}  // namespace

void start_autograd_thread() {
  Engine& engine = Engine::get_default_engine();
  engine.initialize_device_threads_pool();
  auto& queues = EngineAccess::queues_of(engine);
  if (!queues.empty()) return;
  queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
  starting_queue = queues.front();
  std::thread([&engine, queue = queues.front()] {
    started_here = true;
    engine.thread_init(0, queue);
  }).detach();
  // A forked child has no such thread. It must neither wait for it, nor touch a queue that it may have
  // locked.
  static Engine* const inherited = &engine;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    inherited->release_workers();
    new std::vector(std::exchange(EngineAccess::queues_of(*inherited), {}));
  });
}

void wait_for_autograd_thread() {
  // Autograd gives no signal. But the thread's last step is to become the queue's third owner, after the
  // engine and our closure. The deadline is for a torch that does otherwise.
  using namespace std::chrono;
  const auto queue = std::exchange(starting_queue, {});
  const auto deadline = steady_clock::now() + 10s;
  while (queue.use_count() == 2 && steady_clock::now() < deadline) std::this_thread::sleep_for(50us);
}

void park_autograd_thread_if_ended(bool (*is_exiting)()) {
  static const auto exiting = is_exiting;
  static Engine* const engine = &Engine::get_default_engine();
  static const std::terminate_handler otherwise = std::set_terminate([] {
    if (!started_here || !exiting()) return otherwise();
    engine->release_workers();  // or the exit would wait ten seconds for this thread
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  });
}

bool is_autograd_thread() {
  return started_here;
}

int current_backward_pass() {
  return torch::autograd::get_current_graph_task_id();
}

}  // namespace torch_ext::emulator

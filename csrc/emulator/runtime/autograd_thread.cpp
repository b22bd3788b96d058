#include "emulator/runtime/autograd_thread.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/engine.h>

#include <chrono>
#include <exception>
#include <thread>

namespace torch_ext::emulator {
namespace {

using torch::autograd::Engine;

thread_local bool is_autograd_thread = false;

struct EngineAccess : Engine {
  static auto& queues_of(Engine& engine) { return engine.*&EngineAccess::device_ready_queues_; }
};

[[noreturn]] void park() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

void start_autograd_thread() {
  Engine& engine = Engine::get_default_engine();
  engine.initialize_device_threads_pool();
  static auto& queues = EngineAccess::queues_of(engine);
  if (!queues.empty()) return;
  queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
  std::thread([&engine, queue = queues.front()] {
    is_autograd_thread = true;
    // The engine is not told to count this thread. At exit it would wait ten seconds for a counted one that
    // is inside Python code, or that is missing because the process is a forked child.
    engine.thread_init(0, queue, /*should_increment=*/false);
    park();  // the process is exiting, so this thread's destructors would race with torch's
  }).detach();
  // A forked child has no such thread, and must not touch a queue that the thread may have locked.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { new std::vector(std::exchange(queues, {})); });

  // A starting thread takes the GIL, which aborts an exiting process, and rebuilds a forked child's thread
  // pool. So wait for its last step, which is to become the queue's third owner, after the engine and the
  // closure above. The deadline is for a torch that does otherwise.
  using namespace std::chrono;
  const std::weak_ptr queue = queues.front();
  const pybind11::gil_scoped_release release;
  const auto deadline = steady_clock::now() + 10s;
  while (queue.use_count() == 2 && steady_clock::now() < deadline) std::this_thread::sleep_for(50us);
}

void park_autograd_thread_if_ended() {
  static const std::terminate_handler otherwise =
      std::set_terminate([] { is_autograd_thread && !Py_IsInitialized() ? park() : otherwise(); });
}

int current_backward_pass() {
  return torch::autograd::get_current_graph_task_id();
}

}  // namespace torch_ext::emulator

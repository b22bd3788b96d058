#include "shaders/runtime/launch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <stdexcept>
#include <utility>

#include "shaders/runtime/checker.h"
#include "shaders/runtime/signals.h"
#include "shaders/runtime/worker.h"

namespace torch_ext::shaders {

using namespace std::chrono_literals;

// A thread takes some 50 microseconds to start, so a launch gets more only once it has proved to be long.
constexpr auto kTimeAlone = 200us;
constexpr auto kTimeBetweenSignals = 50ms;

msl::Size Launch::group_counts() const {
  const auto parts = [](uint64_t whole, unsigned part) { return unsigned((whole + part - 1) / part); };
  return {parts(grid.x, group_size.x), parts(grid.y, group_size.y), parts(grid.z, group_size.z)};
}

uint64_t Launch::group_count() const {
  const msl::Size counts = group_counts();
  return uint64_t{counts.x} * counts.y * counts.z;
}

unsigned Launch::stack_count() const {
  return kernel->cooperates ? group_size.x * group_size.y * group_size.z : 1;
}

void Launch::run(bool checks, int cores, const std::function<void()>& handle_signals) {
  std::optional<Checker> own_checker;
  if (checks) checker = &own_checker.emplace(*this);
  for (size_t i = 0; i < spans.size(); ++i)
    addresses.push_back(checks ? checker->address_of(i) : spans[i].data);
  for (const AddressTable& table : tables)
    std::memcpy(addresses[table.holder], &addresses[table.first], table.count * sizeof(void*));

  const SignalGuard signals;
  std::vector<std::future<void>> helpers;  // the destructor of each waits for it
  bool may_share = !checks;
  cores = std::min<int>(cores, Stacks::kMostGuards / stack_count());
  // One of Python's signal handlers may fork, and the child has no helpers to wait for.
  pid_t helpers_process = 0;
  const auto has_lost_helpers = [&] { return !helpers.empty() && getpid() != helpers_process; };
  const auto let_python_run = [&] {
    handle_signals();
    if (has_lost_helpers()) throw std::runtime_error("A forked child cannot finish its parent's launch");
  };
  try {
    Worker::work_on(*this, kTimeAlone, [&] {
      if (!std::exchange(may_share, false)) {
        let_python_run();
      } else {
        helpers_process = getpid();
        for (int i = 1; i < cores && next_group + i <= group_count(); ++i)
          helpers.push_back(std::async(std::launch::async, [this] { Worker::work_on(*this, {}, nullptr); }));
      }
      return kTimeBetweenSignals;
    });
    for (std::future<void>& helper : helpers) {
      while (helper.wait_for(kTimeBetweenSignals) != std::future_status::ready) let_python_run();
      helper.get();
    }
  } catch (...) {
    is_stopped = true;
    if (has_lost_helpers()) new std::vector(std::move(helpers));
    throw;
  }
  if (checks && !fault) checker->write_back();
}

}  // namespace torch_ext::shaders

#include "shaders/runtime/worker.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <stdexcept>
#include <utility>

#include "shaders/runtime/checker.h"
#include "shaders/runtime/signals.h"

namespace torch_ext::shaders {
namespace {

using msl::kSimdWidth, msl::State, msl::Thread;

constexpr size_t kSignalStackSize = 64 << 10;
constexpr size_t kThreadgroupMemorySize = 64 << 10;  // twice a Mac's, which leaves room for alignment
constexpr uint64_t kThreadsToClaim = 4096;

thread_local Worker* running_worker = nullptr;

// Workers are kept, because the first touch of a stack costs a page fault.
std::array<std::atomic<Worker*>, 64> idle_workers;

unsigned volume(msl::Size size) {
  return size.x * size.y * size.z;
}

void for_each_lane(unsigned lanes, auto visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

bool is_at_same_place(const Thread& a, const Thread& b) {
  return a.position == b.position && a.path == b.path;
}

// Compares from the outermost function inwards.
bool is_behind(const Thread& a, const Thread& b) {
  const auto positions = [](const Thread& thread) {
    std::vector<unsigned long> all{thread.position};
    for (const msl::Level* level = thread.level; level; level = level->outer) all.push_back(level->position);
    std::reverse(all.begin(), all.end());
    return all;
  };
  return positions(a) < positions(b);
}

}  // namespace

Worker::Worker() : signal_stack_(kSignalStackSize), threadgroup_memory_(kThreadgroupMemorySize) {
  for (unsigned i = 0; i < msl::kMaxThreads; ++i) threads_[i] = stacks_.thread(i);
}

Worker* Worker::running() {
  return running_worker;
}

void Worker::work_on(Launch& launch, Clock::duration until_pause, const Pause& pause) {
  const auto give_back = [](Worker* worker) {
    if (!Stacks::has_too_many_guards()) {
      for (auto& place : idle_workers)
        if (Worker* none = nullptr; place.compare_exchange_strong(none, worker)) return;
    }
    delete worker;
  };
  std::unique_ptr<Worker, decltype(give_back)> worker;
  for (size_t i = 0; i < idle_workers.size() && !worker; ++i) worker.reset(idle_workers[i].exchange(nullptr));
  if (!worker) worker.reset(new Worker);
  worker->launch_ = &launch;
  worker->next_pause_ = pause ? Clock::now() + until_pause : Clock::time_point::max();
  worker->run(pause);
}

void Worker::run(const Pause& pause) {
  stacks_.guard(launch_->stack_count());
  place_variables();
  group_ = {launch_->grid,
            launch_->group_size,
            launch_->group_counts(),
            {},
            {},
            launch_->addresses.data(),
            variables_.data(),
            launch_->wanted_layout,
            {}};
  group_index_ = claimed_until_ = started_ = 0;
  linked_ = {};
  if (!start_group()) return;
  for (msl::Context* next = &link(std::exchange(at_barrier_[0], 0))->context;; next = &paused_) {
    is_paused_ = false;
    {
      const SignalStack signal_stack(signal_stack_);
      running_worker = this;
      msl::switch_context(&host_, next);
      running_worker = nullptr;
    }
    if (!is_paused_) return;
    next_pause_ = Clock::now() + pause();
  }
}

void Worker::place_variables() {
  variables_.clear();
  void* next = threadgroup_memory_.data();
  size_t room = threadgroup_memory_.size();
  for (const msl::Variable& variable : launch_->variables) {
    if (!std::align(std::max(variable.alignment, 16ul), variable.size, next, room))
      throw std::length_error("The kernel's threadgroup variables are aligned too widely to fit");
    variables_.push_back(
        launch_->checker ? launch_->checker->address_of(launch_->spans.size() + variables_.size()) : next);
    next = static_cast<char*>(next) + variable.size;
    room -= variable.size;
  }
}

bool Worker::start_group() {
  const msl::Size count = group_.count, full = group_.full_size, grid = group_.grid;
  msl::Size& position = group_.position;
  if (++group_index_ >= claimed_until_) {
    const uint64_t share =
        std::clamp<uint64_t>(launch_->group_count() / 64, 1, kThreadsToClaim / volume(full));
    group_index_ = launch_->next_group.fetch_add(share);
    claimed_until_ = std::min(group_index_ + share, launch_->group_count());
    if (group_index_ >= claimed_until_) return false;
    position = {unsigned(group_index_ % count.x), unsigned(group_index_ / count.x % count.y),
                unsigned(group_index_ / count.x / count.y)};
    if (running_worker == this) poll();
  } else if (++position.x == count.x) {
    position.x = 0;
    if (++position.y == count.y) position.y = 0, ++position.z;
  }
  const msl::Size size{std::min(full.x, grid.x - position.x * full.x),
                       std::min(full.y, grid.y - position.y * full.y),
                       std::min(full.z, grid.z - position.z * full.z)};
  if (size.x != group_.size.x || size.y != group_.size.y || size.z != group_.size.z) {
    group_.size = size;
    start_threads(launch_->kernel->cooperates ? volume(size) : 1);
  }
  simd_ = at_collective_ = 0;
  std::fill_n(at_barrier_.begin(), simd_count_, ~0u);
  at_barrier_[simd_count_ - 1] >>= -thread_count_ % kSimdWidth;
  if (launch_->checker) launch_->checker->begin_group(group_index_);
  return true;
}

void Worker::start_threads(unsigned count) {
  thread_count_ = count;
  simd_count_ = (count + kSimdWidth - 1) / kSimdWidth;
  for (; started_ < count; ++started_) {
    Thread& thread = *threads_[started_] = {};
    char* top = reinterpret_cast<char*>(&thread) - 16;
#if defined(__x86_64__)
    top -= sizeof(void*);  // as if a call had pushed its return address
#endif
    thread.context = {reinterpret_cast<void*>(launch_->kernel->entry), top, nullptr};
    thread.group = &group_;
    thread.index = started_;
  }
  msl::Size local{};
  for (unsigned i = 0; i < count; ++i) {
    threads_[i]->local = local;
    if (++local.x < group_.size.x) continue;
    local.x = 0;
    if (++local.y == group_.size.y) local.y = 0, ++local.z;
  }
}

// Makes these lanes of the present SIMD-group run one after another, and gives the first.
Thread* Worker::link(unsigned chosen) {
  Thread** const all = lanes();
  if (std::exchange(linked_[simd_], chosen) != chosen) {
    for (unsigned rest = chosen; rest;) {
      Thread* thread = all[std::countr_zero(rest)];
      rest &= rest - 1;
      thread->next = rest ? all[std::countr_zero(rest)] : nullptr;
    }
  }
  return all[std::countr_zero(chosen)];
}

Thread* Worker::advance() {
  if (Stacks::is_used_up(msl::stack_pointer())) fail({.kind = "stack", .thread = current_thread()});
  at_collective_ |= std::exchange(group_.arrived[unsigned(State::kAtCollective)], 0);
  at_barrier_[simd_] |= std::exchange(group_.arrived[unsigned(State::kAtBarrier)], 0);
  if (at_collective_) return run_collective();

  const auto find_waiting = [&](unsigned first) {
    for (simd_ = first; simd_ < simd_count_ && !at_barrier_[simd_];) ++simd_;
    return simd_ < simd_count_;
  };
  if (!find_waiting(simd_ + 1)) {
    if (find_waiting(0)) {
      if (launch_->checker) check_barrier();
    } else if (!start_group()) {
      leave();
    }
  }
  return link(std::exchange(at_barrier_[simd_], 0));
}

// Lanes that have branched apart wait at different calls. Those furthest behind go first, so that they can
// catch up with the others, as they do on a GPU.
Thread* Worker::run_collective() {
  Thread** const all = lanes();
  std::array<void*, kSimdWidth> operands;
  const auto lanes_with = [&](const Thread& leader) {
    unsigned found = 0;
    for_each_lane(at_collective_, [&](unsigned lane) {
      operands[lane] = all[lane]->operand;
      found |= unsigned{is_at_same_place(*all[lane], leader) && all[lane]->collective == leader.collective}
               << lane;
    });
    return found;
  };
  const Thread* leader = all[std::countr_zero(at_collective_)];
  unsigned active = lanes_with(*leader);
  for (unsigned unseen = at_collective_ & ~active; unseen;) {
    const Thread* other = all[std::countr_zero(unseen)];
    const unsigned others = lanes_with(*other);
    if (is_behind(*other, *leader)) leader = other, active = others;
    unseen &= ~others;
  }
  if (leader->collective) leader->collective(operands.data(), active);
  at_collective_ &= ~active;
  if (leader->collective && launch_->checker) launch_->checker->note_simd_meeting(simd_);
  return link(active);
}

void Worker::check_barrier() {
  const Thread& first = *lanes()[std::countr_zero(at_barrier_[simd_])];
  for (unsigned i = 0; i < thread_count_; ++i) {
    const Thread& other = *threads_[i];
    if (other.state == State::kAtBarrier && is_at_same_place(first, other)) continue;
    fail({.kind = "barrier",
          .thread = {int64_t(group_index_), first.index},
          .other = {int64_t(group_index_), i},
          .line = first.barrier_line,
          .other_line = other.state == State::kDone ? 0 : other.barrier_line});
  }
  launch_->checker->note_barrier();
}

void Worker::poll() {
  if (!launch_->is_stopped && Clock::now() >= next_pause_) {
    is_paused_ = true;
    msl::switch_context(&paused_, &host_);
  }
  if (launch_->is_stopped) leave();
}

const msl::Context& Worker::abandon(const Finding& fault) {
  if (!launch_->is_stopped.exchange(true)) launch_->fault = fault;
  return host_;
}

void Worker::fail(const Finding& fault) {
  abandon(fault);
  leave();
}

void Worker::leave() {
  msl::switch_context(&paused_, &host_);
  __builtin_unreachable();
}

ThreadId Worker::current_thread() const {
  return launch_->checker ? launch_->checker->current_thread() : ThreadId{int64_t(group_index_)};
}

msl::Space Worker::space_of(const void* address) const {
  const auto is_within = [&](const void* start, size_t size) {
    return uintptr_t(address) - uintptr_t(start) < size;
  };
  if (stacks_.holds(address)) return msl::Space::thread;
  for (size_t i = 0; i < variables_.size(); ++i)
    if (is_within(variables_[i], launch_->variables[i].size)) return msl::Space::threadgroup;
  for (size_t i = 0; i < launch_->spans.size(); ++i)
    if (!launch_->spans[i].is_constant && is_within(launch_->addresses[i], launch_->spans[i].size))
      return msl::Space::device;
  return msl::Space::constant;
}

}  // namespace torch_ext::shaders

using torch_ext::shaders::Worker;

msl::Thread* msl_advance() {
  return Worker::running()->advance();
}

void msl_poll() {
  if (Worker* worker = Worker::running()) worker->poll();  // a constant's initializer runs outside any
}

msl::Space msl_space_of(const volatile void* address) {
  return Worker::running()->space_of(const_cast<const void*>(address));
}

// The device's events, and the hooks through which torch reaches them.
#pragma once

#include <ATen/detail/MPSHooksInterface.h>

#include <chrono>
#include <optional>
#include <unordered_map>

#include "emulator/runtime/copies.h"
#include "emulator/runtime/fork_safe_mutex.h"
#include "emulator/runtime/waiting.h"
#include "torch_releases/differences.h"

namespace torch_ext::emulator {

class EventHooks : public releases::WithEventHooks<at::MPSHooksInterface, EventHooks> {
 public:
  uint32_t acquireEvent(bool timed) const override {
    std::lock_guard lock(fork_safe_mutex<Event>());
    events_[++last_id_].timed = timed;
    return last_id_;
  }

  void releaseEvent(uint32_t id) const override {
    std::lock_guard lock(fork_safe_mutex<Event>());
    events_.erase(id);
  }

  static void record(uint32_t id, int64_t stream) {
    const Progress work = work_so_far(checked_stream(stream));
    update(id, [&](Event& event) { event = {event.timed, false, work, Clock::now()}; });
  }

  static void wait(uint32_t id, int64_t stream) {
    make_stream_wait(checked_stream(stream), look_up(id).work);
  }
  void synchronizeEvent(uint32_t id) const override { wait_for_work(look_up(id).work); }

  // With copies in flight the first answer is no and the second is yes, so that a loop that polls ends.
  bool queryEvent(uint32_t id) const override {
    const Event event = update(id, [](Event& event) { event.queried = true; });
    if (!event.recorded_at || (!event.queried && has_copies_in(event.work))) return false;
    wait_for_work(event.work);
    return true;
  }

  double elapsedTimeOfEvents(uint32_t start_id, uint32_t end_id) const override {
    const Event start = look_up(start_id), end = look_up(end_id);
    TORCH_CHECK(start.timed && end.timed, "Events were not created with argument 'enable_timing=True'");
    TORCH_CHECK(start.recorded_at && end.recorded_at,
                "Both events must be recorded before calculating elapsed time.");
    TORCH_CHECK(*end.recorded_at > *start.recorded_at, "End event ", end_id,
                " was not recorded after start event ", start_id);
    wait_for_work(end.work);
    return std::chrono::duration<double, std::milli>(*end.recorded_at - *start.recorded_at).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Event {
    bool timed, queried;
    Progress work;
    std::optional<Clock::time_point> recorded_at;
  };

  // Applies `change`, and returns the event as it was before.
  static Event update(uint32_t id, c10::function_ref<void(Event&)> change) {
    std::lock_guard lock(fork_safe_mutex<Event>());
    const auto found = events_.find(id);
    TORCH_CHECK(found != events_.end(), "Invalid Event ID: ", id);
    const Event before = found->second;
    change(found->second);
    return before;
  }

  static Event look_up(uint32_t id) {
    return update(id, [](Event&) {});
  }

  static inline auto& events_ = *new std::unordered_map<uint32_t, Event>;
  static inline uint32_t last_id_ = 0;  // so ids start at 1
};

}  // namespace torch_ext::emulator

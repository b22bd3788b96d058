#include "emulator/runtime/events.h"

#include <c10/util/Exception.h>

#include <chrono>
#include <optional>
#include <unordered_map>

#include "emulator/runtime/copies.h"
#include "emulator/runtime/fork_safe_mutex.h"
#include "emulator/runtime/waiting.h"

namespace torch_ext::emulator {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  bool timed = false;
  bool queried = false;
  Progress work;
  std::optional<Clock::time_point> recorded_at;
};

auto& events = *new std::unordered_map<uint32_t, Event>;
uint32_t last_id = 0;

// Applies `change`, and returns the event as it was before.
template <class Change>
Event update(uint32_t id, Change change) {
  std::lock_guard lock(fork_safe_mutex<Event>());
  const auto found = events.find(id);
  TORCH_CHECK(found != events.end(), "Invalid Event ID: ", id);
  const Event before = found->second;
  change(found->second);
  return before;
}

Event look_up(uint32_t id) {
  return update(id, [](Event&) {});
}

}  // namespace

uint32_t acquire_event(bool timed) {
  std::lock_guard lock(fork_safe_mutex<Event>());
  events[++last_id].timed = timed;
  return last_id;
}

void release_event(uint32_t id) {
  std::lock_guard lock(fork_safe_mutex<Event>());
  events.erase(id);
}

void record_event(uint32_t id, StreamId stream) {
  const Progress work = work_so_far(stream);
  update(id, [&](Event& event) { event = {event.timed, false, work, Clock::now()}; });
}

void wait_for_event(uint32_t id, StreamId stream) {
  make_stream_wait(stream, look_up(id).work);
}

void synchronize_event(uint32_t id) {
  wait_for_work(look_up(id).work);
}

// With copies in flight the first answer is no and the second is yes, so that a loop that polls ends.
bool query_event(uint32_t id) {
  const Event event = update(id, [](Event& event) { event.queried = true; });
  if (!event.recorded_at || (!event.queried && has_copies_in(event.work))) return false;
  wait_for_work(event.work);
  return true;
}

double milliseconds_between(uint32_t start_id, uint32_t end_id) {
  const Event start = look_up(start_id), end = look_up(end_id);
  TORCH_CHECK(start.timed && end.timed, "Events were not created with argument 'enable_timing=True'");
  TORCH_CHECK(start.recorded_at && end.recorded_at,
              "Both events must be recorded before calculating elapsed time.");
  TORCH_CHECK(*end.recorded_at > *start.recorded_at, "End event ", end_id,
              " was not recorded after start event ", start_id);
  wait_for_work(end.work);
  return std::chrono::duration<double, std::milli>(*end.recorded_at - *start.recorded_at).count();
}

}  // namespace torch_ext::emulator

#include "emulator/runtime/waiting.h"

#include <c10/util/Exception.h>

#include <utility>

#include "emulator/runtime/copies.h"
#include "emulator/runtime/encoding.h"
#include "emulator/runtime/fork_safe_mutex.h"
#include "emulator/runtime/occupancy.h"
#include "emulator/runtime/serial_queue.h"
#include "torch_releases/differences.h"

namespace torch_ext::emulator {
namespace {

struct Errors : std::array<std::string, 1 + kPooledStreams> {};
Errors& errors = *new Errors;
std::array<std::atomic<bool>, 1 + kPooledStreams> answered_no;

void raise_error_of(StreamId stream) {
  std::unique_lock lock(fork_safe_mutex<Errors>());
  if (errors[stream].empty()) return;
  std::string message = std::exchange(errors[stream], {});
  lock.unlock();
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 1, std::move(message));
}

}  // namespace

void defer_error(std::string message) {
  std::lock_guard lock(fork_safe_mutex<Errors>());
  if (std::string& first = errors[current_stream]; first.empty()) first = std::move(message);
}

void wait_for_work(const Progress& work) {
  Encoding::wait_for(work);
  note_host_has_waited(work);
  finish_copies(work);
}

void wait_for_stream(StreamId stream) {
  wait_for_work(work_so_far(stream));
  raise_error_of(stream);
}

void wait_for_all_streams() {
  wait_for_work(work_so_far_on_all_streams());
  for (StreamId stream = 0; stream <= kPooledStreams; ++stream) raise_error_of(stream);
}

void synchronize_device() {
  Occupancy occupancy("synchronize");
  ++synchronizations;
  if (releases::kSynchronizesOnQueues) return run_on_queue(wait_for_all_streams);
  synchronizations_off_queue += !is_on_queue;
  wait_for_all_streams();
}

void synchronize_stream(StreamId stream) {
  Occupancy occupancy("synchronize");
  wait_for_stream(stream);
}

bool query_stream(StreamId stream) {
  const Progress work = work_so_far(stream);
  if (has_copies_in(work) && !answered_no[stream].exchange(true)) return false;
  answered_no[stream] = false;
  wait_for_work(work);
  return true;
}

}  // namespace torch_ext::emulator

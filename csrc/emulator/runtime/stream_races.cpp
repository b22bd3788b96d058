#include "emulator/runtime/stream_races.h"

#include <algorithm>
#include <span>

#include "emulator/dispatch/host_scope.h"
#include "emulator/runtime/fork_safe_mutex.h"
#include "emulator/runtime/memory.h"
#include "torch_releases/differences.h"

namespace torch_ext::emulator {
namespace {

using Write = RecentWrites::Write;

// Until another stream writes, work on the default one has nothing to race with.
std::atomic<bool> pooled_stream_has_written{false};

Write present_write(size_t first_byte, size_t past_byte, bool has_gaps) {
  const Moment now = present_moment();
  return {first_byte, past_byte, now.epoch, static_cast<uint64_t>(now.stream), has_gaps};
}

Write extent_of(const at::Tensor& tensor) {
  return present_write(tensor.storage_offset() * tensor.itemsize(), bytes_needed(tensor),
                       !tensor.is_non_overlapping_and_dense());
}

// Two views with gaps, such as two columns of a matrix, may interleave and share no byte.
bool overlaps(const Write& one, const Write& other) {
  return one.first_byte < other.past_byte && other.first_byte < one.past_byte &&
         !(one.has_gaps && other.has_gaps);
}

void remember(const c10::StorageImpl& storage, const Write& write) {
  RecentWrites* recent = recent_writes_to(storage.data_ptr());
  if (recent == nullptr) return;
  if (write.stream != kDefaultStream) pooled_stream_has_written = true;
  const auto is_overwritten = [&](const Write& old) {
    return !write.has_gaps && write.first_byte <= old.first_byte && old.past_byte <= write.past_byte;
  };
  std::lock_guard lock(fork_safe_mutex<RecentWrites>());
  auto& writes = recent->writes;
  auto past = std::remove_if(writes.begin(), writes.begin() + recent->count, is_overwritten);
  if (past == writes.end()) past = std::shift_left(writes.begin(), past, 1);
  *past = write;
  recent->count = past + 1 - writes.begin();
}

}  // namespace

void note_write(const at::Tensor& tensor) {
  if (releases::kSwitchesStreams && tensor.numel() > 0) {
    remember(*tensor.storage().unsafeGetStorageImpl(), extent_of(tensor));
  }
}

void note_write(const c10::StorageImpl& whole) {
  if (releases::kSwitchesStreams) remember(whole, present_write(0, whole.nbytes(), false));
}

std::optional<StreamId> unawaited_writer(const at::Tensor& tensor) {
  if (current_stream == kDefaultStream && !pooled_stream_has_written) return std::nullopt;
  const RecentWrites* recent = recent_writes_to(tensor.storage().data_ptr());
  if (recent == nullptr || tensor.numel() == 0) return std::nullopt;
  const Write use = extent_of(tensor);
  const Progress earlier = work_before_present();
  std::lock_guard lock(fork_safe_mutex<RecentWrites>());
  for (const Write& write : std::span(recent->writes).first(recent->count)) {
    const Moment moment{static_cast<StreamId>(write.stream), write.epoch};
    if (overlaps(write, use) && !earlier.includes(moment)) return moment.stream;
  }
  return std::nullopt;
}

}  // namespace torch_ext::emulator

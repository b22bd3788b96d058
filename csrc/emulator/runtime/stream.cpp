#include "emulator/runtime/stream.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <list>

#include "emulator/dispatch/host_scope.h"
#include "emulator/runtime/occupancy.h"
#include "emulator/runtime/reports.h"

namespace torch_ext::emulator {
namespace {

// Below this size, a snapshot at once is cheaper than looking out for writes.
constexpr size_t kSmallCopy = 16 << 10;
// A program that never synchronizes must not hoard its sources, and Metal would be done with the oldest.
constexpr size_t kMostUploads = 1024, kMostUploadBytes = size_t{1} << 30;

struct Download {
  uint64_t position;
  at::Tensor target;
  at::Tensor source;  // on the device, or on the CPU once it is a snapshot
};

struct Upload {
  uint64_t position;
  at::Tensor source;
  size_t digest;
  CallSite site;
};

// Dropping a tensor can take the GIL, so what leaves the stream is dropped after the lock is released.
struct Stream {
  std::mutex mutex;
  std::list<Download> downloads;
  std::list<Upload> uploads;
  size_t upload_bytes = 0;
  size_t downloads_after_pruning = 0;
  uint64_t position = 0;
  // Read without the lock.
  std::atomic<bool> busy{false};
  std::atomic<size_t> sources_on_device{0};
  std::atomic<uint64_t> synchronizations{0};
};

Stream* stream = new Stream;

// The copies in flight are the parent's.
[[maybe_unused]] const int start_afresh = pthread_atfork(nullptr, nullptr, [] { stream = new Stream; });

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

size_t digest_of(const at::Tensor& dense) {
  if (!fits_its_storage(dense)) return 0;
  return std::hash<std::string_view>()({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

at::Tensor snapshot_of(const at::Tensor& source) {
  HostScope scope(HostScope::kHostMemory);
  return host_view(source).clone();
}

template <class Predicate>
void snapshot_sources(Predicate chosen) {
  if (stream->sources_on_device.load(std::memory_order_relaxed) == 0) return;
  std::vector<at::Tensor> replaced;
  std::lock_guard lock(stream->mutex);
  for (Download& download : stream->downloads) {
    if (download.source.is_cpu() || !chosen(download)) continue;
    replaced.push_back(std::exchange(download.source, snapshot_of(download.source)));
    --stream->sources_on_device;
  }
}

// The lock is held.
template <class Predicate>
void move_downloads(std::list<Download>& into, Predicate chosen) {
  for (auto next = stream->downloads.begin(); next != stream->downloads.end();) {
    const auto download = next++;
    if (!chosen(*download)) continue;
    stream->sources_on_device -= !download->source.is_cpu();
    into.splice(into.end(), stream->downloads, download);
  }
}

template <class Predicate>
void deliver(Predicate chosen) {
  std::list<Download> due;
  // Held throughout, so that a second thread's synchronization does not return before the data is there.
  std::lock_guard lock(stream->mutex);
  HostScope scope(HostScope::kHostMemory);
  for (const Download& download : stream->downloads) {
    if (chosen(download) && fits_its_storage(download.target)) {
      download.target.copy_(download.source.is_cpu() ? download.source : host_view(download.source));
    }
  }
  move_downloads(due, chosen);
  stream->downloads_after_pruning = stream->downloads.size();
}

template <class Predicate>
void check_oldest_uploads_while(Predicate more) {
  std::list<Upload> due;
  {
    std::lock_guard lock(stream->mutex);
    while (!stream->uploads.empty() && more(stream->uploads.front())) {
      stream->upload_bytes -= stream->uploads.front().source.nbytes();
      due.splice(due.end(), stream->uploads, stream->uploads.begin());
    }
    stream->busy = !stream->uploads.empty() || !stream->downloads.empty();
  }
  for (const Upload& upload : due) {
    if (digest_of(upload.source) != upload.digest) report_changed_upload(upload.site);
  }
}

bool nobody_can_read(const Download& download) {
  // A storage that cannot be resized may be NumPy's memory, or shared with another process.
  return download.target.storage().use_count() == 1 && download.target.storage().resizable() &&
         download.target.storage().data_ptr().get() == download.target.storage().data_ptr().get_context();
}

}  // namespace

void queue_download(const at::Tensor& target, const at::Tensor& source) {
  Download download{0, plain_view(target),
                    source.nbytes() <= kSmallCopy ? snapshot_of(source) : plain_view(source)};
  std::list<Download> abandoned;
  std::lock_guard lock(stream->mutex);
  if (stream->downloads.size() > 2 * stream->downloads_after_pruning) {
    move_downloads(abandoned, nobody_can_read);
    stream->downloads_after_pruning = stream->downloads.size();
  }
  download.position = stream->position++;
  stream->sources_on_device += !download.source.is_cpu();
  stream->downloads.push_back(std::move(download));
  stream->busy = true;
}

void watch_upload(const at::Tensor& source) {
  Upload upload{0, plain_view(source), digest_of(source), find_call_site()};
  {
    std::lock_guard lock(stream->mutex);
    upload.position = stream->position++;
    stream->upload_bytes += source.nbytes();
    stream->uploads.push_back(std::move(upload));
    stream->busy = true;
  }
  check_oldest_uploads_while([](const Upload&) {
    const size_t count = stream->uploads.size();
    return count > kMostUploads || (count > 1 && stream->upload_bytes > kMostUploadBytes);
  });
}

void before_write(const c10::StorageImpl* storage) {
  snapshot_sources([=](const Download& download) { return storage_of(download.source) == storage; });
}

void release_download_sources() {
  snapshot_sources([](const Download&) { return true; });
}

void deliver_downloads_to(const c10::StorageImpl* storage) {
  if (stream->busy) deliver([=](const Download& download) { return storage_of(download.target) == storage; });
}

uint64_t stream_position() {
  std::lock_guard lock(stream->mutex);
  return stream->position;
}

bool has_copies_before(uint64_t position) {
  std::lock_guard lock(stream->mutex);
  return (!stream->downloads.empty() && stream->downloads.front().position < position) ||
         (!stream->uploads.empty() && stream->uploads.front().position < position);
}

void finish_copies(uint64_t position) {
  if (!stream->busy) return;
  const auto is_due = [=](const auto& copy) { return copy.position < position; };
  // Uploads are checked first: a download into the source of an earlier upload is in order, and no race.
  std::exception_ptr warning_as_error;
  try {
    check_oldest_uploads_while(is_due);
  } catch (...) {
    warning_as_error = std::current_exception();
  }
  deliver(is_due);
  if (warning_as_error) std::rethrow_exception(warning_as_error);
}

void synchronize() {
  Occupancy occupancy("synchronize");
  ++stream->synchronizations;
  finish_copies();
}

uint64_t synchronize_count() {
  return stream->synchronizations;
}

}  // namespace torch_ext::emulator

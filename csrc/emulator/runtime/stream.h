// The device's one stream. Kernels run at once, so all that it holds is non_blocking copies.
#pragma once

#include <cstdint>

namespace at {
class Tensor;
}
namespace c10 {
struct StorageImpl;
}

namespace torch_ext::emulator {

// `target` is left alone until a synchronization, and then gets the value that `source` has now.
void queue_download(const at::Tensor& target, const at::Tensor& source);
// Remembers a dense CPU tensor's contents, to warn if they differ at the next synchronization.
void watch_upload(const at::Tensor& source);

// To be called before a device storage is changed.
void before_write(const c10::StorageImpl* storage);
// Delivers what is bound for one CPU storage: an upload from it comes later in the stream, and sees the data.
void deliver_downloads_to(const c10::StorageImpl* storage);
// Stops queued copies from keeping device memory alive.
void release_download_sources();

// A position counts the copies ever queued.
uint64_t stream_position();
bool has_copies_before(uint64_t position);
void finish_copies(uint64_t position = UINT64_MAX);

// torch.mps.synchronize() and its like.
void synchronize();
uint64_t synchronize_count();

}  // namespace torch_ext::emulator

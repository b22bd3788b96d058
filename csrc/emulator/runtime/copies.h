// The non_blocking copies that are in flight. Kernels run at once, so these are all that a stream holds.
#pragma once

#include <ATen/core/ATen_fwd.h>
#include <c10/core/StorageImpl.h>

#include "emulator/runtime/streams.h"

namespace torch_ext::emulator {

// `target` is left alone until the host waits for the copy, and then gets the value that `source` has now.
void queue_download(const at::Tensor& target, const at::Tensor& source);
// Remembers a dense CPU tensor's contents, to warn if they differ when the host waits for the copy.
void watch_upload(const at::Tensor& source);

// To be called before a device storage is changed.
void before_write(const c10::StorageImpl* storage);
// Delivers the earlier downloads to one CPU storage: an upload from it comes after them, and sees the data.
void deliver_downloads_to(const c10::StorageImpl* storage);
// Stops queued copies from keeping device memory alive.
void release_download_sources();

bool has_copies_in(const Progress& work);
void finish_copies(const Progress& work);

}  // namespace torch_ext::emulator

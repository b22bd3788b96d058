// The device's streams, and which work is ordered before which.
//
// Kernels run at once, whatever their stream, so values are always those of the program's order. What is kept
// here is the order that a Mac would promise: it decides when a copy arrives, and what is a race.
#pragma once

#include <array>
#include <cstdint>

namespace torch_ext::emulator {

using StreamId = int64_t;
constexpr StreamId kDefaultStream = 0;
constexpr StreamId kPooledStreams = 32;

// Where in a stream some work stands. A stream's epoch rises each time that a Progress is taken of it.
struct Moment {
  StreamId stream;
  uint64_t epoch;
};

// For each stream, the last epoch of a body of work: a vector clock.
struct Progress {
  std::array<uint64_t, 1 + kPooledStreams> epochs{};

  bool includes(Moment moment) const { return moment.epoch <= epochs[moment.stream]; }
  void add(const Progress& other);
};

// Gives `id` back, or throws if no stream has it.
StreamId checked_stream(int64_t id);
StreamId next_pooled_stream();
inline thread_local StreamId current_stream = kDefaultStream;

// Where the work that this thread issues now stands.
Moment present_moment();
// The work issued to a stream so far, with all that it waits for.
Progress work_so_far(StreamId stream);
Progress work_so_far_on_all_streams();
// All that is sure to come before the work that this thread issues now.
Progress work_before_present();

void make_stream_wait(StreamId stream, const Progress& work);
// Every stream's later work comes after what the host has waited for.
void note_host_has_waited(const Progress& work);

}  // namespace torch_ext::emulator

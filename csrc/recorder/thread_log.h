// One thread's open spans and finished records. Only that thread touches it, except while writers are held.
#pragma once

#include <array>

#include "recorder/arena.h"

namespace torch_ext {

// Identifies an open span to the call that ends it.
using Token = uint64_t;

class ThreadLog {
 public:
  ThreadLog() = default;
  ThreadLog(Arena& arena, NameId thread) : arena_(&arena), thread_(thread << 8) {}

  // The innermost open span, if any.
  const Record* top() const { return top_; }

  // Opens a span now. `record.tag` holds its kind and flags.
  void begin(const Record& record, Token token) {
    Record* slot = top_ && depth_ % kRecordsPerChunk != 0 && !frozen_ ? top_ + 1 : first_slot_of_page();
    if (!slot) [[unlikely]] {
      return;
    }
    slot->end = token;
    slot->name = record.name;
    slot->module = record.module;
    slot->stack = record.stack;
    slot->number = record.number;
    slot->detail = record.detail;
    slot->start = clock::ticks();
    // The tag goes last: in the spool of a killed process, a tagged slot is whole.
    std::atomic_signal_fence(std::memory_order_release);
    slot->tag = record.tag | kOpen | thread_;
    top_ = slot;
    ++depth_;
  }

  // False if the span may be open on another thread.
  bool end(Token token, uint64_t now) {
    if (!top_ || top_->end != token || !room_ || depth_ % kRecordsPerChunk == 1) [[unlikely]] {
      return end_anywhere(token, now) || frozen_;
    }
    // The log's memory is cold, so it is only written here, never read, and fetched ahead.
    const uint32_t tag = top_->tag & ~kOpen;
    Record& finished = next_record();
    finished = *top_;
    finished.end = now;
    finished.tag = tag;
    __builtin_prefetch(&finished + kPrefetchedRecords, 1);
    publish();
    top_->tag = kEmpty;
    --top_;
    --depth_;
    return true;
  }

  // Ends a span at any depth. False if this thread has none with that token.
  bool end_anywhere(Token token, uint64_t now);

  // Writes an event that has no length.
  void instant(Record record);

  // At the thread's end: keeps its open spans as unfinished, and hands its chunks on.
  void close();

  NameId module = kNoName;  // the module being called

 private:
  static constexpr int kPrefetchedRecords = 4;

  Record& slot(uint32_t depth) { return pages_[depth / kRecordsPerChunk]->records[depth % kRecordsPerChunk]; }
  Record& next_record() { return chunk_->records[kRecordsPerChunk - room_]; }
  void publish() { chunk_->count.store(kRecordsPerChunk - --room_, std::memory_order_release); }
  Record* first_slot_of_page();
  bool append(const Record& record);
  void remove(uint32_t depth);

  Arena* arena_ = nullptr;
  Chunk* chunk_ = nullptr;
  Record* top_ = nullptr;
  uint32_t room_ = 0;
  uint32_t depth_ = 0;
  uint32_t thread_ = 0;
  // Out of room, and dropping the newest. Spans that are open end in place, so what was kept keeps its
  // parents.
  bool frozen_ = false;
  std::array<Chunk*, 64> pages_{};
};

}  // namespace torch_ext

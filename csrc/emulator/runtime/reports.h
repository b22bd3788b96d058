// What the device tells Python, which words the warnings and keeps the tally. These functions take the GIL,
// so no lock may be held around them. They throw when the user has turned warnings into errors.
#pragma once

#include <cstdint>
#include <string>

namespace torch_ext::emulator {

struct CallSite {
  std::string file;
  int line = 0;
};

// The innermost line on this thread's Python stack that is not torch's or ours.
CallSite find_call_site();
void report_changed_upload(const CallSite& upload);
void report_concurrent_use(const std::string& op);
void report_stream_race(const std::string& op, int64_t stream, int64_t writer);
void report_fallback(const std::string& op);

}  // namespace torch_ext::emulator

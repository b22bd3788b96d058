// Puts a kernel into its stream's command buffer. The GPU takes as long for it as the CPU took.
#pragma once

#include <string>
#include <string_view>

#include "emulator/runtime/command_buffers.h"

namespace torch_ext::emulator {

inline std::atomic<bool> has_given_times{false};

// Lives while the kernel of `op` runs.
class Encoding {
 public:
  explicit Encoding(std::string_view op) {
    if (has_command_buffers || has_given_times) [[unlikely]] {
      begin(op);
    }
  }
  ~Encoding() {
    if (start_ns_) end();
  }
  Encoding(const Encoding&) = delete;
  Encoding& operator=(const Encoding&) = delete;

  // Waits for the GPU. Inside a kernel that is put off to its end, since Metal encodes first and then waits.
  static void wait_for(const Progress& work);

 private:
  void begin(std::string_view op);
  void end();

  std::string_view op_;
  int64_t start_ns_ = 0;
  bool waits_ = false;
};

// For tests: the GPU takes `ns` for each of `buffers` parts of this kernel, and each part but the last is
// committed at once, as MPSGraph may do. 0 buffers undo that.
void set_gpu_time(const std::string& op, int64_t ns, int buffers);

}  // namespace torch_ext::emulator

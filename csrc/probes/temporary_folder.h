// A folder that is removed when its object is freed, or else at exit. tempfile.TemporaryDirectory does that
// in a finalizer written in Python, which swallows any exception that a signal handler raises inside it.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <set>

namespace torch_ext {

class TemporaryFolder {
 public:
  // The pattern ends in XXXXXX. The path is empty if the folder could not be made.
  explicit TemporaryFolder(std::string pattern) : path(mkdtemp(pattern.data()) ? pattern : "") {
    [[maybe_unused]] static const int registered = std::atexit([] {
      for (const TemporaryFolder* folder : live_) folder->remove();
    });
    live_.insert(this);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    remove();
    live_.erase(this);
  }

  // Does nothing in a forked child.
  void remove() const {
    std::error_code ignored;
    if (getpid() == owner_) std::filesystem::remove_all(path, ignored);
  }

  const std::string path;

 private:
  static inline auto& live_ = *new std::set<const TemporaryFolder*>;  // the GIL guards it
  const pid_t owner_ = getpid();
};

}  // namespace torch_ext

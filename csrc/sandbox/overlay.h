// A copy-on-write view of the file system. Changes go to a scratch folder, and reads see them.
#pragma once

#include <string>

namespace torch_ext::sandbox {

// What a call is about to do with a path.
enum class Use {
  kRead,
  kList,        // may read a folder's entries
  kEnter,       // makes it the working directory
  kModify,      // changes a file, and keeps its contents
  kOverwrite,   // empties a file, or makes it
  kCreate,      // makes it, and fails if it exists
  kMove,        // removes it, renames it, or renames something else to it
  kAttributes,  // changes its mode, owner or times
};

struct Redirection {
  enum Outcome { kUnchanged, kRedirected, kSkipped, kFailed } outcome = kUnchanged;
  std::string path{};  // absolute, if redirected
  int error = 0;       // an errno, if failed
};

// A larger file cannot be opened for changing in place, since it would have to be copied first.
inline constexpr long long kLargestCopy = 1LL << 30;

// `folder` must be empty, and its path must be absolute and hold no symbolic link.
void start_overlay(const std::string& folder);

// How many calls have set out to change something since the start.
long count_changes();

// Where a call must go instead. `folder` is a descriptor or AT_FDCWD, as for openat.
Redirection redirect(int folder, const char* path, Use use, bool follows_link);

}  // namespace torch_ext::sandbox

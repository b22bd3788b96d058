// The scratch folder mirrors the root of the file system, as far as something has changed. In a mirrored
// folder, an entry that has not changed is a placeholder: a symbolic link to the real one. So the kernel does
// the renaming, removing and listing, and gives its usual errors. Placeholders are made when first needed.

#include "sandbox/overlay.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <deque>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace torch_ext::sandbox {
namespace {

using std::string;

constexpr std::string_view kPlaceholder = "/./.";  // starts a placeholder's target, and no ordinary link's
constexpr int kMostLinks = 40;

struct Mirror {
  string real;             // the folder that it stands for
  std::set<string> known;  // entries that have been brought over, and may have been removed since
};

// One part of a path: as the job sees it, and where it is.
struct Place {
  string name, seen_as, actual;
};

// Never destroyed, since a thread may still be in a hook at exit.
struct State {
  std::mutex mutex;
  string root;
  std::unordered_map<ino_t, Mirror> mirrors;  // by inode, which a rename keeps
  std::atomic<long> changes{0};
}& state = *new State;

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

bool is_mirrored(const Place& place) {
  return is_within(place.actual, state.root);
}

// These hold no stored files, and their links mean something only to the kernel.
bool is_kernels_own(std::string_view path) {
  return is_within(path, "/proc") || is_within(path, "/sys") || is_within(path, "/dev/fd");
}

std::optional<struct stat> status_of(const string& path) {
  struct stat status;
  return lstat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

bool is_folder(const string& path) {
  const auto status = status_of(path);
  return status && S_ISDIR(status->st_mode);
}

string link_target(const string& path) {
  char target[PATH_MAX];
  const ssize_t size = readlink(path.c_str(), target, sizeof target);
  return {target, size > 0 ? static_cast<size_t>(size) : 0};
}

string path_of(int folder) {
  char path[PATH_MAX] = "";
  if (folder == AT_FDCWD) return getcwd(path, sizeof path) ? path : "";
#ifdef __APPLE__
  return fcntl(folder, F_GETPATH, path) == 0 ? path : "";
#else
  return link_target("/proc/self/fd/" + std::to_string(folder));
#endif
}

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

[[noreturn]] void fail(int error) {
  throw std::system_error(error, std::generic_category());
}

Mirror* mirror_at(const Place& place) {
  const auto status = is_mirrored(place) ? status_of(place.actual) : std::nullopt;
  const auto found = status ? state.mirrors.find(status->st_ino) : state.mirrors.end();
  return found == state.mirrors.end() ? nullptr : &found->second;
}

void bring_over(Mirror& mirror, const string& folder, const string& name) {
  const string real = mirror.real + "/" + name;
  const auto status = mirror.known.contains(name) ? std::nullopt : status_of(real);
  if (!status) return;
  const string target = S_ISLNK(status->st_mode) ? link_target(real) : string(kPlaceholder) + real;
  check(symlink(target.c_str(), (folder + "/" + name).c_str()) == 0 || errno == EEXIST);
  mirror.known.insert(name);
}

void bring_all_over(const Place& place) {
  Mirror* mirror = mirror_at(place);
  if (!mirror) return;
  std::error_code unlisted;
  for (const auto& entry : std::filesystem::directory_iterator(mirror->real + "/", unlisted)) {
    bring_over(*mirror, place.actual, entry.path().filename());
  }
}

// Puts a mirror in the place of a folder's placeholder.
void mirror_folder(const Place& parent, Place& folder) {
  const string path = parent.actual + "/" + folder.name;
  check(unlink(path.c_str()) == 0 && mkdir(path.c_str(), 0700) == 0);
  state.mirrors[status_of(path).value().st_ino] = {folder.actual, {}};
  folder.actual = path;
}

void copy_file(const Place& parent, Place& file, const struct stat& status, bool with_contents) {
  if (with_contents && status.st_size > kLargestCopy) fail(EFBIG);
  const string path = parent.actual + "/" + file.name, copy = state.root + ".copy";
  const int made = open(copy.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  check(made >= 0 && close(made) == 0);
  if (with_contents)
    std::filesystem::copy_file(file.actual, copy, std::filesystem::copy_options::overwrite_existing);
  check(chmod(copy.c_str(), status.st_mode & 0777) == 0 && rename(copy.c_str(), path.c_str()) == 0);
  file.actual = path;
}

// Also gives the target, if the entry is a symbolic link that the job can see.
std::pair<Place, string> look_up(const Place& parent, const string& name) {
  Place place{name, parent.seen_as + "/" + name, parent.actual + "/" + name};
  if (Mirror* mirror = mirror_at(parent)) bring_over(*mirror, parent.actual, name);
  const string target = link_target(place.actual);
  if (!is_mirrored(parent) || !target.starts_with(kPlaceholder)) return {place, target};
  place.actual = target.substr(kPlaceholder.size());
  // The real path of a folder that has been moved would lead back to its old name.
  if (place.actual != place.seen_as && is_folder(place.actual)) mirror_folder(parent, place);
  return {place, ""};
}

void prepend_parts(std::deque<string>& parts, std::string_view path) {
  std::vector<string> added;
  if (is_within(path, state.root)) path.remove_prefix(state.root.size());
  for (const auto& part : std::filesystem::path(path).relative_path()) {
    if (!part.empty() && part != ".") added.push_back(part);
  }
  parts.insert(parts.begin(), added.begin(), added.end());
}

// The places from the root to the path's end. None if the path leads to the kernel's own files.
std::vector<Place> walk(const string& path, bool follows_link) {
  std::vector<Place> places{{"", "", state.root}};
  std::deque<string> parts;
  prepend_parts(parts, path);
  for (int links = 0; !parts.empty();) {
    const string name = std::move(parts.front());
    parts.pop_front();
    if (name == "..") {
      if (places.size() > 1) places.pop_back();
      continue;
    }
    auto [place, target] = look_up(places.back(), name);
    if (is_kernels_own(place.seen_as)) return {};
    if (target.empty() || (parts.empty() && !follows_link)) {
      places.push_back(std::move(place));
      continue;
    }
    if (++links > kMostLinks) fail(ELOOP);
    if (target.starts_with('/')) places.resize(1);
    prepend_parts(parts, target);
  }
  return places;
}

// Mirrors each folder on the way, so that the last place's entry is in the scratch folder.
void mirror_parents(std::vector<Place>& places) {
  for (size_t depth = 1; depth < places.size(); ++depth) {
    const Place& parent = places[depth - 1];
    Place& place = places[depth] = look_up(parent, places[depth].name).first;
    if (depth + 1 == places.size()) break;
    if (!is_folder(place.actual)) fail(status_of(place.actual) ? ENOTDIR : ENOENT);
    if (!is_mirrored(place)) mirror_folder(parent, place);
  }
  ++state.changes;
}

string prepare_change(std::vector<Place>& places, Use use) {
  const auto status = status_of(places.back().actual);
  const bool is_real_folder = status && S_ISDIR(status->st_mode) && !is_mirrored(places.back());
  const bool is_device_or_pipe =
      status && !S_ISREG(status->st_mode) && !S_ISDIR(status->st_mode) && !S_ISLNK(status->st_mode);
  if (use == Use::kCreate ? status.has_value() : use != Use::kMove && is_device_or_pipe)
    return places.back().actual;
  if (places.size() == 1) fail(use == Use::kMove ? EBUSY : EISDIR);
  mirror_parents(places);
  Place &parent = places[places.size() - 2], &place = places.back();
  if (is_real_folder) mirror_folder(parent, place);
  if (use == Use::kMove && mirror_at(place)) {  // its inode may be freed, and given to a new folder
    bring_all_over(place);
    state.mirrors.erase(status_of(place.actual).value().st_ino);
  }
  if (use != Use::kMove && status && !is_mirrored(place))
    copy_file(parent, place, *status, use == Use::kModify);
  return parent.actual + "/" + place.name;
}

Redirection choose(int folder, const char* path, Use use, bool follows_link) {
  const bool only_reads = use == Use::kRead || use == Use::kList || use == Use::kEnter;
  if (only_reads && !state.changes) return {};
  const string base = *path == '/' ? "" : path_of(folder);
  if (*path != '/' && !base.starts_with('/')) fail(ENOENT);
  std::vector<Place> places = walk(*path == '/' ? string(path) : base + "/" + path, follows_link);
  if (places.empty()) return {};
  const Place& place = places.back();
  if (use == Use::kList) bring_all_over(place);
  if (use == Use::kEnter && is_folder(place.actual) && is_folder(place.seen_as + "/"))
    return {Redirection::kRedirected, place.seen_as + "/"};
  if (use == Use::kAttributes && !is_mirrored(place)) {
    check(status_of(place.actual).has_value());
    return {Redirection::kSkipped};
  }
  const bool is_ready = only_reads || use == Use::kAttributes;
  return {Redirection::kRedirected, is_ready ? place.actual : prepare_change(places, use)};
}

}  // namespace

void start_overlay(const string& folder) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] { state.mutex.unlock(); });
  const std::lock_guard lock(state.mutex);
  state.root = folder;
  state.mirrors = {{status_of(folder).value().st_ino, {}}};
  state.changes = 0;
}

long count_changes() {
  return state.changes;
}

Redirection redirect(int folder, const char* path, Use use, bool follows_link) {
  // A memory allocator reads the kernel's files while it holds its locks, so nothing is allocated for those.
  if (!path || !*path || is_kernels_own(path)) return {};
  try {
    const std::lock_guard lock(state.mutex);
    return choose(folder, path, use, follows_link);
  } catch (const std::system_error& error) {
    return {Redirection::kFailed, "", error.code().value()};
  } catch (const std::exception&) {
    return {Redirection::kFailed, "", EIO};
  }
}

}  // namespace torch_ext::sandbox

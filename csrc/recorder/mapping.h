// Address space for a capture: anonymous, or backed by a spool file for as long as the disk allows.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <utility>

namespace torch_ext {

class Mapping {
 public:
  // Pages cost nothing until they are used. `spool_fd` is duplicated; -1 means no spool.
  explicit Mapping(size_t size, int spool_fd = -1);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  char* data() const { return data_; }

  // Makes the bytes up to `end` safe to write, which in a file mapping they are not until the file has them.
  void prepare(size_t end);

  // Gives back the address space that was never prepared.
  void trim();

  size_t spooled_bytes() const { return spooled_; }
  int spool_errno() const { return spool_errno_; }

 private:
  bool holds_spool() const;
  int obstacle_to_growth() const;  // an errno, or 0
  void extend_spool();
  void close_spool();

  char* data_;
  size_t size_;
  size_t prepared_ = 0;
  int fd_ = -1;
  std::pair<dev_t, ino_t> spool_file_;
  size_t spooled_ = 0;
  int spool_errno_ = 0;
};

}  // namespace torch_ext

// Programs that a test starts by itself, and what /proc says of a process.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd::test {

/// A child process in a process group of its own. It is killed if it outlives this object.
class Program {
 public:
  /// `words` are a command line, whose first is looked for on the PATH unless it has a slash.
  explicit Program(const std::vector<std::string>& words);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  pid_t pid() const { return pid_; }
  /// Waits for its end. OK if that is the exit status 0; otherwise the message has its output.
  absl::Status Wait();
  /// What it has printed so far.
  std::string Output() const;

 private:
  const Fd output_;
  pid_t pid_ = -1;
};

struct Usage {
  int fds = 0;
  int threads = 0;
  int mappings = 0;
  int children = 0;
  int64_t resident_kib = 0;
  /// The part of that which is shared memory, such as the pages of windows that it has touched.
  int64_t shared_kib = 0;
  absl::Duration cpu;
};

Usage UsageOf(pid_t pid);
std::vector<pid_t> ChildrenOf(pid_t pid);
/// False for a process that has ended, even if nobody has reaped it.
bool IsRunning(pid_t pid);

}  // namespace expertd::test

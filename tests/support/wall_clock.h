#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/fd.h"

namespace expertd::test {

/// A wall clock that a test may set, for the programs that it starts. The machine's is left alone.
class WallClock {
 public:
  WallClock();
  ~WallClock();

  /// The words to put before a command.
  std::vector<std::string> Prefix() const;
  /// Takes effect at once, also on waits that have begun.
  void Step(absl::Duration by);

 private:
  std::string path_ = "/tmp/expertd-clock-XXXXXX";
  const Fd file_;
  int64_t seconds_ = 0;
};

}  // namespace expertd::test

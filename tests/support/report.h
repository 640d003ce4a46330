// Carries GoogleTest's results from a forked child to its parent.
#pragma once

#include <string_view>

#include "base/fd.h"

namespace expertd::test {

/// Made before the fork. Each result is written at once, so it outlives a crash of the child.
class Report {
 public:
  Report();

  /// In the child: sends failures and skips here from now on, in place of printing them.
  void Capture() const;

  /// In the parent: adds the child's results to the current test, each after `prefix`. Failures
  /// past the first few are only counted, as one fault tends to fail all that follows it.
  void Replay(std::string_view prefix) const;

 private:
  Fd file_;
};

}  // namespace expertd::test

#include "tests/support/wall_clock.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <cstdlib>

namespace expertd::test {

WallClock::WallClock() : file_(mkostemp(path_.data(), O_CLOEXEC)) { Step(absl::ZeroDuration()); }

WallClock::~WallClock() { unlink(path_.c_str()); }

std::vector<std::string> WallClock::Prefix() const {
  const char* given = std::getenv("ASAN_OPTIONS");
  return {"env", "LD_PRELOAD=" WALL_CLOCK_LIBRARY, "EXPERTD_TEST_CLOCK=" + path_,
          std::string("ASAN_OPTIONS=verify_asan_link_order=0:") + (given == nullptr ? "" : given)};
}

void WallClock::Step(absl::Duration by) {
  seconds_ += absl::ToInt64Seconds(by);
  EXPECT_EQ(pwrite(file_.get(), &seconds_, sizeof seconds_, 0), ssize_t{sizeof seconds_});
}

}  // namespace expertd::test

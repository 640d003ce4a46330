#include "tests/support/log_pipe.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "absl/time/clock.h"

namespace expertd::test {

LogPipe::LogPipe(Fd file) : file_(std::move(file)) {
  std::array<int, 2> ends{-1, -1};
  EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  reading_ = Fd(ends[0]);
  writing_ = Fd(ends[1]);
  fcntl(reading_.get(), F_SETFL, O_NONBLOCK);
  thread_ = std::thread([this] {
    for (; !closed_; absl::SleepFor(absl::Milliseconds(10))) Copy();
  });
}

LogPipe::~LogPipe() {
  closed_ = true;
  thread_.join();
}

void LogPipe::Stall() {
  const std::scoped_lock lock(mutex_);
  stalled_ = true;
  // It is opened anew, so that the daemon's end still blocks.
  const std::string path = "/proc/self/fd/" + std::to_string(writing_.get());
  const Fd filler(open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
  const std::array<char, 4096> zeros{};
  for (size_t bytes = zeros.size(); bytes > 0;) {
    if (write(filler.get(), zeros.data(), bytes) < 0) bytes /= 2;
  }
}

void LogPipe::Resume() {
  const std::scoped_lock lock(mutex_);
  stalled_ = false;
}

void LogPipe::Copy() {
  const std::scoped_lock lock(mutex_);
  std::array<char, 1 << 16> bytes;
  for (ssize_t count = 0;
       !stalled_ && (count = read(reading_.get(), bytes.data(), bytes.size())) > 0;) {
    std::string text(bytes.data(), count);
    std::erase(text, '\0');
    EXPECT_EQ(write(file_.get(), text.data(), text.size()), std::ssize(text));
  }
}

}  // namespace expertd::test

#include "tests/support/report.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace expertd::test {
namespace {

constexpr int kShownFailures = 4;
/// A result is its kind, file, line and message, each ended by a NUL.
constexpr size_t kFields = 4;

class Recorder : public testing::EmptyTestEventListener {
 public:
  explicit Recorder(int fd) : fd_(fd) {}

  // GoogleTest calls this under its own lock.
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.passed()) return;
    const std::string end(1, '\0');
    const std::string record = absl::StrCat(result.skipped() ? "skip" : "failure", end,
                                            result.file_name() ? result.file_name() : "", end,
                                            result.line_number(), end, result.message(), end);
    if (write(fd_, record.data(), record.size()) != std::ssize(record)) std::abort();
  }

 private:
  const int fd_;
};

std::string ReadAll(int fd) {
  struct stat info = {};
  EXPECT_EQ(fstat(fd, &info), 0);
  std::string text(info.st_size, '\0');
  EXPECT_EQ(pread(fd, text.data(), text.size(), 0), info.st_size);
  return text;
}

void Skip(const std::string& reason) { GTEST_SKIP() << reason; }

}  // namespace

Report::Report() : file_(memfd_create("report", MFD_CLOEXEC)) {}

void Report::Capture() const {
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  const std::unique_ptr<testing::TestEventListener> printer(
      listeners.Release(listeners.default_result_printer()));
  listeners.Append(new Recorder(file_.get()));
}

void Report::Replay(std::string_view prefix) const {
  const std::vector<std::string> fields = absl::StrSplit(ReadAll(file_.get()), '\0');
  int failures = 0;
  for (size_t i = 0; i + kFields < fields.size(); i += kFields) {
    const std::string& message = fields[i + 3];
    if (fields[i] == "skip") {
      if (!testing::Test::IsSkipped()) Skip(message);
    } else if (++failures <= kShownFailures) {
      ADD_FAILURE_AT(fields[i + 1].c_str(), std::stoi(fields[i + 2])) << prefix << message;
    }
  }
  if (failures > kShownFailures) ADD_FAILURE() << prefix << failures << " failures in all";
}

}  // namespace expertd::test

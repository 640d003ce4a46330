// What the tests of the operator's commands set up.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "expertd/client.h"
#include "tests/cli/expertctl.h"
#include "tests/support/daemon.h"
#include "tests/support/eventually.h"
#include "tests/support/status.h"
#include "tests/support/workers.h"

namespace expertd::test {

/// It has something for each of a terminal, a log, a label, a path and a format.
inline const std::string kHostileName = "../模型 \"a\"\\\n\x1b[2J\xC2\x9B%s";

/// Runs expertctl against a daemon.
inline Outcome Ask(const Daemon& daemon, std::vector<std::string> words) {
  words.insert(words.begin(), ProgramPath("expertctl"));
  return Expertctl(Expertctl::Program{words}, {"EXPERTD_SOCKET=" + daemon.socket()}).Wait();
}

/// The one object that the command prints with --json.
inline Json AskJson(const Daemon& daemon, std::vector<std::string> words, int exit_code = 0) {
  words.emplace_back("--json");
  const Outcome outcome = Ask(daemon, words);
  EXPECT_EQ(outcome.exit_code, exit_code) << outcome.err;
  const std::vector<Json> objects = outcome.Objects();
  EXPECT_EQ(objects.size(), 1) << outcome.out;
  return objects.empty() ? Json() : objects[0];
}

inline absl::StatusOr<Group> JoinAt(const Daemon& daemon, const std::string& name, Worker& worker,
                                    expertd_join_options options = {}) {
  options.socket = daemon.socket().c_str();
  options.group = name.c_str();
  options.rank = worker.rank();
  options.ranks = worker.ranks();
  options.slot_bytes = 64 << 10;
  return Group::Join(options);
}

/// A folder that lasts as long as the object, in the process that has made it.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directories(path_); }
  ~Scratch() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }
  std::string Write(const std::string& name, const std::string& text) const {
    std::ofstream(path_ / name) << text;
    return path_ / name;
  }

 private:
  const std::filesystem::path path_ = absl::StrCat(testing::TempDir(), "scratch-", getpid());
};

}  // namespace expertd::test

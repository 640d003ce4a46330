// How the environment spreads the suite over daemons, and which protocols it takes.
//
//   EXPERTD_TEST_HIGH_THROUGHPUT if set, groups go without the low-latency protocol
//   EXPERTD_TEST_NODES           how many daemons a group spans; it gets at least as many ranks
//   EXPERTD_TEST_DAEMON_FLAGS    more flags for each daemon, separated by spaces
//   EXPERTD_TEST_DAEMON_PREFIX   a command that each daemon runs under
//   EXPERTD_TEST_DAEMON_HOST     the address of each daemon's peer service
//
// In the last two, {} stands for the daemon's number, from 1.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace expertd::test {

inline std::vector<std::string> WordsFor(int node, const char* variable) {
  const char* text = std::getenv(variable);
  const std::string words =
      absl::StrReplaceAll(text == nullptr ? "" : text, {{"{}", absl::StrCat(node + 1)}});
  return absl::StrSplit(words, ' ', absl::SkipEmpty());
}

inline bool TestsHighThroughput() { return std::getenv("EXPERTD_TEST_HIGH_THROUGHPUT") != nullptr; }

inline int TestNodes() {
  const std::vector<std::string> words = WordsFor(0, "EXPERTD_TEST_NODES");
  return words.empty() ? 1 : std::stoi(words[0]);
}

}  // namespace expertd::test

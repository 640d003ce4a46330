#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "google/protobuf/util/json_util.h"
#include "tests/recovery/stage.h"

namespace expertd::test {

/// A run of `expertctl events --json`.
class Follower {
 public:
  explicit Follower(const Daemon& daemon, std::vector<std::string> words = {})
      : program_(Command(daemon, std::move(words))) {
    Soon([this] { return !program_.Output().empty(); });
  }

  Program& program() { return program_; }

  /// Those that it has printed so far.
  std::vector<v1::Event> Events() const {
    std::vector<v1::Event> events;
    for (const absl::string_view line : absl::StrSplit(program_.Output(), '\n')) {
      v1::Event event;
      if (google::protobuf::util::JsonStringToMessage(std::string(line), &event).ok() &&
          !line.empty()) {
        events.push_back(std::move(event));
      }
    }
    return events;
  }

  /// The same in short, as in "RANK_DIED 2". A bystander's has a star.
  std::vector<std::string> Words() const {
    std::vector<std::string> words;
    for (const v1::Event& event : Events()) {
      words.push_back(absl::StrCat(absl::StripPrefix(EventKind_Name(event.kind()), "EVENT_KIND_"),
                                   event.has_rank() ? absl::StrCat(" ", event.rank()) : "",
                                   event.bystander() ? "*" : ""));
    }
    return words;
  }

  /// Whether it comes to print one that has these words.
  bool Sees(const std::string& words) const {
    return Soon([&] { return std::ranges::count(Words(), words) != 0; });
  }

  /// The words of those about a rank, or else about no rank, but for slowness and resetting, which
  /// depend on timing.
  std::string StoryOf(int rank) const {
    const std::vector<v1::Event> events = Events();
    const std::vector<std::string> words = Words();
    std::vector<std::string> story;
    for (size_t i = 0; i < events.size(); ++i) {
      const v1::EventKind kind = events[i].kind();
      if (kind == v1::EVENT_KIND_RANK_SLOW || kind == v1::EVENT_KIND_RANK_RESETTING) continue;
      if ((events[i].has_rank() ? events[i].rank() : -1) == rank) story.push_back(words[i]);
    }
    return absl::StrJoin(story, ", ");
  }

 private:
  static std::vector<std::string> Command(const Daemon& daemon, std::vector<std::string> words) {
    words.insert(words.begin(),
                 {ProgramPath("expertctl"), "events", "--json", "--socket", daemon.socket()});
    return words;
  }

  Program program_;
};

}  // namespace expertd::test

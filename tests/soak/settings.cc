#include "tests/soak/settings.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace expertd::test {
namespace {

constexpr char kPrefix[] = "EXPERTD_SOAK_";
/// Groups take these in turn, so that batches go in rounds in some and in one step in others.
constexpr std::array<uint64_t, 3> kSlotBytes = {kMinSlotBytes, 1 << 20, 256 << 10};

std::string Text(const char* name, const std::string& otherwise) {
  const char* text = std::getenv(absl::StrCat(kPrefix, name).c_str());
  return text == nullptr ? otherwise : text;
}

absl::StatusOr<int64_t> Parse(const char* name, const std::string& text, int64_t least,
                              int64_t most) {
  int64_t value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return value;
  return absl::InvalidArgumentError(absl::StrCat(
      kPrefix, name, " has \"", text, "\", which is no number from ", least, " to ", most));
}

absl::StatusOr<int64_t> Number(const char* name, int64_t otherwise, int64_t least, int64_t most) {
  return Parse(name, Text(name, absl::StrCat(otherwise)), least, most);
}

/// The first of `words` is the default.
absl::StatusOr<std::string> Choice(const char* name, const std::vector<std::string>& words) {
  std::string text = Text(name, words[0]);
  if (std::ranges::count(words, text) != 0) return text;
  return absl::InvalidArgumentError(absl::StrCat(
      kPrefix, name, " is \"", text, "\", and not one of ", absl::StrJoin(words, ", ")));
}

absl::StatusOr<std::vector<GroupOptions>> ReadGroups() {
  EXPERTD_ASSIGN_OR_RETURN(const std::string policy, Choice("POLICY", {"fail", "mask"}));
  // A call asks for up to 3 of its own accord.
  EXPERTD_ASSIGN_OR_RETURN(const int64_t sms, Number("SMS", 4, 3, kMaxSms));
  std::vector<GroupOptions> groups;
  const std::vector<std::string> sizes = absl::StrSplit(Text("RANKS", "3,2"), ',');
  for (const std::string& size : sizes) {
    EXPERTD_ASSIGN_OR_RETURN(const int64_t ranks, Parse("RANKS", size, 1, kMaxNodeRanks));
    groups.push_back({.ranks = static_cast<int>(ranks),
                      .sms = static_cast<int>(sms),
                      .slot_bytes = kSlotBytes[groups.size() % kSlotBytes.size()],
                      .policy = policy == "mask" ? EXPERTD_POLICY_MASK : EXPERTD_POLICY_FAIL});
  }
  return groups;
}

}  // namespace

absl::StatusOr<SoakSettings> SoakSettings::FromEnvironment(expertd_backend backend) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string placement,
                           Choice("PLACEMENT", {"inline", "daemon", "staged"}));
  SoakSettings settings{};
  settings.mode = {backend,
                   placement == "inline" ? EXPERTD_PLACEMENT_INLINE : EXPERTD_PLACEMENT_DAEMON,
                   EXPERTD_ENTRY_DOORBELL, placement == "staged"};
  EXPERTD_ASSIGN_OR_RETURN(settings.groups, ReadGroups());
  // A staging room that grows halfway through would look like a leak.
  for (GroupOptions& group : settings.groups)
    group.staging_bytes = settings.mode.staged ? 256 << 20 : 0;
  EXPERTD_ASSIGN_OR_RETURN(settings.seed, Number("SEED", 1, 0, INT64_MAX));
  const int64_t usual_operations = Text("SECONDS", "").empty() ? 10000 : 0;
  EXPERTD_ASSIGN_OR_RETURN(settings.operations,
                           Number("OPERATIONS", usual_operations, 0, INT64_MAX));
  EXPERTD_ASSIGN_OR_RETURN(const int64_t seconds, Number("SECONDS", 3600, 1, INT32_MAX));
  settings.time = absl::Seconds(seconds);
  EXPERTD_ASSIGN_OR_RETURN(settings.replays,
                           Number("REPLAYS", settings.mode.cuda() ? 128 : 8, 0, 1 << 20));
  return settings;
}

}  // namespace expertd::test

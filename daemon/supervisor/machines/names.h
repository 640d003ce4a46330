// The words with which the supervisor's errors name things.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "daemon/common/log.h"

namespace expertd {

/// The call that takes a rank into an epoch.
enum class Purpose { kJoin, kReset };

inline const char* NameOf(Purpose purpose) { return purpose == Purpose::kJoin ? "join" : "reset"; }

/// As in `rank 2 of group "decode"`.
inline std::string RankOfGroup(int rank, const std::string& group) {
  return absl::StrCat("rank ", rank, " of group ", Quoted(group));
}

/// As in "rank 1, rank 3". A long list is cut, as gRPC limits the length of an error.
template <class Name>
std::string ListRanks(std::span<const int> ranks, Name name) {
  constexpr size_t kMaxNamed = 16;
  std::string list;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kMaxNamed) return absl::StrCat(list, " and ", ranks.size() - i, " more");
    absl::StrAppend(&list, i == 0 ? "" : ", ", name(ranks[i]));
  }
  return list;
}

inline std::string ListRanks(std::span<const int> ranks) {
  return ListRanks(ranks, [](int rank) { return absl::StrCat("rank ", rank); });
}

inline absl::Status TimedOut(Purpose purpose, int rank, const std::string& group,
                             absl::Duration after, absl::string_view why) {
  return absl::DeadlineExceededError(absl::StrCat("the ", NameOf(purpose), " of ",
                                                  RankOfGroup(rank, group), " timed out after ",
                                                  absl::FormatDuration(after), ": ", why));
}

/// Why a join has ended with `status`, continuing "rank 2 ...".
inline std::string WithdrawalReason(const absl::Status& status) {
  if (absl::IsDeadlineExceeded(status)) return "timed out";
  if (absl::IsCancelled(status)) return "cancelled its join";
  return absl::StrCat("failed to join: ", status.message().substr(0, 400));
}

}  // namespace expertd

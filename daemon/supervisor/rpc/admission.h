#pragma once

#include <algorithm>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "daemon/common/settings.h"

namespace expertd {

inline bool Admits(const Settings& settings, uid_t uid) {
  return std::ranges::find(settings.allowed_uids, uid) != settings.allowed_uids.end();
}

inline absl::Status NotAdmitted(uid_t uid) {
  return absl::PermissionDeniedError(absl::StrFormat(
      "uid %d is not permitted to use this daemon; start expertd with --allow-uid %d", uid, uid));
}

}  // namespace expertd

#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/common/log.h"
#include "daemon/common/peer_settings.h"
#include "daemon/common/setting_files.h"

namespace expertd {

/// What the operator chose. docs/operating/daemon.md describes each.
struct Settings : PeerSettings {
  /// Empty means the default.
  std::string socket;
  std::vector<uid_t> allowed_uids;
  bool mix_users = false;
  absl::Duration timeout = absl::Seconds(100);
  absl::Duration park_after = absl::Microseconds(2);
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  std::vector<uid_t> admin_uids;
  /// Empty means none.
  std::string metrics;
  std::string trace_dir;
  bool no_record = false;
  bool exit_with_parent = false;
  /// The files that the settings name are read through this.
  std::shared_ptr<SettingFiles> files = std::make_shared<SettingFiles>();
};

}  // namespace expertd

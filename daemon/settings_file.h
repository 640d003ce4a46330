#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/common/setting_files.h"

namespace expertd {

/// One `key = value` of a settings file.
struct FileSetting {
  std::string key;
  /// As a flag would take them: one, or those of a list.
  std::vector<std::string> values;
  bool list = false;
  /// As in "/etc/expertd.toml, line 3".
  std::string place;
};

/// Reads a TOML file that has no tables. An error names the line.
absl::StatusOr<std::vector<FileSetting>> ReadSettingsFile(const std::string& path,
                                                          SettingFiles& files);

}  // namespace expertd

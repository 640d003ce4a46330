#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace expertd {

/// The settings file, the secret and the certificates, as one supervisor has read them. With a
/// copy, another supervisor starts as that one did, whatever has become of the files. One thread
/// uses it.
class SettingFiles {
 public:
  bool Has(const std::string& path) const { return contents_.contains(path); }
  /// Reads a file of up to 1 MiB, unless it has that already. `subject` names it in an error.
  absl::StatusOr<std::string> Read(const std::string& path, const std::string& subject);

  /// Writes all to an empty file, which is not empty afterwards.
  absl::Status Save(int file) const;
  /// Takes what Save() has written.
  absl::Status Restore(int file);

 private:
  std::map<std::string, std::string> contents_;
};

}  // namespace expertd

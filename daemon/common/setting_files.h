#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace expertd {

/// A cache of the settings file, the secret and the certificates. With a saved copy, another
/// supervisor starts with the same settings even if the files have changed. It is not thread-safe.
class SettingFiles {
 public:
  bool Has(const std::string& path) const { return contents_.contains(path); }
  /// Reads a file of up to 1 MiB, or returns the cached text. `subject` names it in an error.
  absl::StatusOr<std::string> Read(const std::string& path, const std::string& subject);

  /// Writes the cache to an empty file. Even an empty cache leaves the file non-empty.
  absl::Status Save(int file) const;
  /// Takes what Save() has written.
  absl::Status Restore(int file);

 private:
  std::map<std::string, std::string> contents_;
};

}  // namespace expertd

#include "daemon/common/setting_files.h"

#include <cerrno>
#include <fstream>
#include <iomanip>

#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

/// Reopening a descriptor by this path gives a file offset that no other process shares.
std::string PathOf(int file) { return absl::StrCat("/proc/self/fd/", file); }

}  // namespace

absl::StatusOr<std::string> SettingFiles::Read(const std::string& path,
                                               const std::string& subject) {
  constexpr size_t kMaxBytes = 1 << 20;
  if (Has(path)) return contents_[path];
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kMaxBytes, '\0');
  file.read(bytes.data(), kMaxBytes);
  if (file.good()) return absl::InvalidArgumentError(subject + " is larger than 1 MiB");
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read " + subject);
  return contents_[path] = bytes.substr(0, file.gcount());
}

absl::Status SettingFiles::Save(int file) const {
  std::ofstream out(PathOf(file), std::ios::binary);
  out << contents_.size();
  for (const auto& [path, bytes] : contents_) out << std::quoted(path) << std::quoted(bytes);
  return out.flush() ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot keep the settings");
}

absl::Status SettingFiles::Restore(int file) {
  std::ifstream in(PathOf(file), std::ios::binary);
  size_t count = 0;
  in >> count;
  for (std::string path; count > 0 && in >> std::quoted(path); --count) {
    in >> std::quoted(contents_[path]);
  }
  return in ? absl::OkStatus() : absl::DataLossError("the settings that were kept are incomplete");
}

}  // namespace expertd

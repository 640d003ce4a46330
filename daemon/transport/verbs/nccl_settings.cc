#include "daemon/transport/verbs/nccl_settings.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace expertd::verbs {

NcclSettings ReadNcclSettings() {
  NcclSettings settings;
  // The first value found for a variable wins.
  const auto take = [&](absl::string_view line) {
    if (!absl::StartsWith(line, "NCCL_IB_")) return;
    const std::pair<std::string, std::string> setting =
        absl::StrSplit(absl::StripTrailingAsciiWhitespace(line), absl::MaxSplits('=', 1));
    settings.insert(setting);
  };
  for (char** entry = environ; *entry != nullptr; ++entry) take(*entry);
  std::string own(absl::NullSafeStringView(std::getenv("NCCL_CONF_FILE")));
  if (own.empty()) own = absl::StrCat(absl::NullSafeStringView(std::getenv("HOME")), "/.nccl.conf");
  for (const char* path : {own.c_str(), "/etc/nccl.conf"}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) take(line);
  }
  return settings;
}

bool HcaListAdmits(std::string_view list, std::string_view nic, int port) {
  absl::string_view rest(list.data(), list.size());
  const bool excludes = absl::ConsumePrefix(&rest, "^");
  const bool exact = absl::ConsumePrefix(&rest, "=");
  const std::vector<absl::string_view> entries = absl::StrSplit(rest, ',', absl::SkipEmpty());
  const auto matches = [&](absl::string_view entry) {
    // A rail and a plane may follow.
    const auto [name, number] = std::pair<std::string, std::string>(absl::StrSplit(entry, ':'));
    return (exact ? nic == name : nic.starts_with(name)) &&
           (number.empty() || number == std::to_string(port));
  };
  return entries.empty() || std::ranges::any_of(entries, matches) != excludes;
}

}  // namespace expertd::verbs

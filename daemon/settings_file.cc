#include "daemon/settings_file.h"

#include <toml++/toml.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/common/log.h"

namespace expertd {
namespace {

std::string Place(const std::string& path, const toml::source_region& source) {
  return source.begin.line == 0 ? path : absl::StrCat(path, ", line ", source.begin.line);
}

absl::Status AddValue(const toml::node& node, FileSetting& setting) {
  if (const auto* text = node.as_string()) {
    setting.values.push_back(text->get());
  } else if (const auto* number = node.as_integer()) {
    setting.values.push_back(absl::StrCat(number->get()));
  } else if (const auto* truth = node.as_boolean()) {
    setting.values.emplace_back(truth->get() ? "true" : "false");
  } else {
    return absl::InvalidArgumentError(absl::StrCat(
        setting.place, ": ", Quoted(setting.key),
        node.is_table() ? " is a table, but all settings go at the top of the file"
                        : " must be text in quotes, a whole number, true, false, or a list"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<FileSetting>> ReadSettingsFile(const std::string& path,
                                                          SettingFiles& files) {
  // A container runtime mounts a missing file as a folder, which would read as an empty file.
  if (std::error_code error; !files.Has(path) && !std::filesystem::is_regular_file(path, error)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": ", error ? error.message() : "it is not a file"));
  }
  EXPERTD_ASSIGN_OR_RETURN(const std::string text, files.Read(path, path));
  toml::table table;
  try {
    table = toml::parse(std::string_view(text), std::string_view(path));
  } catch (const toml::parse_error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(Place(path, error.source()), ": ", std::string(error.description()),
                     "\nThe file is TOML in UTF-8, with lines such as: timeout = \"30s\""));
  }
  std::vector<FileSetting> settings;
  for (const auto& [key, node] : table) {
    FileSetting& setting = settings.emplace_back(FileSetting{
        .key = std::string(key), .list = node.is_array(), .place = Place(path, key.source())});
    if (!setting.list) {
      EXPERTD_RETURN_IF_ERROR(AddValue(node, setting));
      continue;
    }
    for (const toml::node& item : *node.as_array()) {
      EXPERTD_RETURN_IF_ERROR(AddValue(item, setting));
    }
  }
  return settings;
}

}  // namespace expertd

#include "cli/common/text.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/control_character.h"

namespace expertd::cli {
namespace {

/// Code points, which is the width on a terminal for most scripts.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string Escape(std::string_view text, bool backslashes) {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const size_t control_bytes = ControlCharacterBytes(text, i);
    if (control_bytes == 2) {
      absl::StrAppendFormat(&printable, "\\u%04x", static_cast<unsigned char>(text[++i]));
    } else if (control_bytes == 1) {
      absl::StrAppendFormat(&printable, "\\x%02x", byte);
    } else {
      printable.append(backslashes && byte == '\\' ? 2 : 1, text[i]);
    }
  }
  return printable;
}

}  // namespace

std::string Printable(std::string_view text) { return Escape(text, true); }

std::string PrintableMessage(std::string_view text) { return Escape(text, false); }

std::string Word(const std::string& enumerator, std::string_view prefix) {
  std::string word =
      absl::AsciiStrToLower(enumerator.substr(std::min(prefix.size(), enumerator.size())));
  std::ranges::replace(word, '_', ' ');
  return word == "unspecified" ? "-" : word;
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows,
                        std::string_view indent) {
  constexpr size_t kGap = 2;
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      line.append(row[i]).append(widths[i] - Width(row[i]) + kGap, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
    table.append(line).push_back('\n');
  }
  return table;
}

}  // namespace expertd::cli

#pragma once

#include <array>
#include <string>
#include <string_view>

#include "absl/strings/string_view.h"

namespace expertd {

/// Named as --log-level names them, and in spdlog's order.
enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };
inline constexpr std::array<std::string_view, 5> kLogLevelNames = {"debug", "info", "warning",
                                                                   "error", "off"};

/// Sends the log to standard error, with `role` and the pid on each line.
void StartLog(const std::string& role, LogLevel level);

/// Control characters are escaped, so no name that a user chose can forge a line.
void Log(LogLevel level, absl::string_view message);

/// A name that a user chose, in quotes and escaped.
std::string Quoted(absl::string_view name);

}  // namespace expertd

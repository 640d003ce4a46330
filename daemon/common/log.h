#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"

namespace expertd {

/// Named as --log-level names them, and in spdlog's order.
enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };
inline constexpr std::array<std::string_view, 5> kLogLevelNames = {"debug", "info", "warning",
                                                                   "error", "off"};

enum class LogFormat { kText, kJson };
inline constexpr std::array<std::string_view, 2> kLogFormatNames = {"text", "json"};

/// A machine-readable field of a log line. Only the JSON format shows it.
struct LogField {
  std::string_view key;
  std::variant<int64_t, std::string> value;
};
using LogFields = std::vector<LogField>;

/// Sends the log to standard error, with `role` and the pid on each line. It starts a thread, so
/// the child of a fork() must not log. A process that has not called it logs nothing.
void StartLog(const std::string& role, LogLevel level, LogFormat format = LogFormat::kText);
/// Adds fields to every later line.
void AddToLog(const LogFields& fields);

/// It never waits for the log's reader, so any lock may be held. Control characters are escaped, so
/// no name that a user chose can forge a line.
void Log(LogLevel level, absl::string_view message, const LogFields& fields = {});
/// Gives the last lines a moment to be written. Call it before every exit.
void FlushLog();
/// How many lines have been dropped because the reader did not take them.
uint64_t DroppedLogLines();

/// A name that a user chose, in quotes and escaped.
std::string Quoted(absl::string_view name);

}  // namespace expertd

#include "daemon/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err, spdlog::level::off};
  return kLevels[static_cast<size_t>(level)];
}

}  // namespace

void StartLog(const std::string& role, LogLevel level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt(role));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %n[%P] %v", spdlog::pattern_time_type::utc);
  spdlog::set_level(ToSpdlog(level));
}

void Log(LogLevel level, absl::string_view message) {
  std::string line;
  for (const char byte : message) {
    if (absl::ascii_iscntrl(byte)) {
      line += absl::CHexEscape({&byte, 1});
    } else {
      line += byte;
    }
  }
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

std::string Quoted(absl::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
}

}  // namespace expertd

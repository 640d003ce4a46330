#include "daemon/common/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/control_character.h"
#include "daemon/common/json_text.h"

namespace expertd {
namespace {

constexpr char kTextPattern[] = "%Y-%m-%dT%H:%M:%S.%eZ %l %n[%P] %v";
constexpr char kJsonPattern[] =
    R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","role":"%n","pid":%P,"message":%v})";

LogFormat log_format = LogFormat::kText;
std::string common_fields;

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err, spdlog::level::off};
  return kLevels[static_cast<size_t>(level)];
}

std::string ToJson(const LogFields& fields) {
  std::string json;
  for (const auto& [key, value] : fields) {
    const auto* text = std::get_if<std::string>(&value);
    absl::StrAppend(&json, ",\"", std::string(key), "\":",
                    text != nullptr ? JsonText(*text) : absl::StrCat(std::get<int64_t>(value)));
  }
  return json;
}

std::string WithoutControls(absl::string_view message) {
  std::string line;
  for (size_t i = 0; i < message.size(); ++i) {
    if (const size_t bytes = ControlCharacterBytes(message, i); bytes != 0) {
      line += absl::CHexEscape(message.substr(i, bytes));
      i += bytes - 1;
    } else {
      line += message[i];
    }
  }
  return line;
}

}  // namespace

void StartLog(const std::string& role, LogLevel level, LogFormat format) {
  log_format = format;
  spdlog::set_default_logger(spdlog::stderr_logger_mt(role));
  spdlog::set_pattern(format == LogFormat::kJson ? kJsonPattern : kTextPattern,
                      spdlog::pattern_time_type::utc);
  spdlog::set_level(ToSpdlog(level));
}

void AddToLog(const LogFields& fields) { common_fields += ToJson(fields); }

void Log(LogLevel level, absl::string_view message, const LogFields& fields) {
  const std::string line = log_format == LogFormat::kJson
                               ? absl::StrCat(JsonText(message), common_fields, ToJson(fields))
                               : WithoutControls(message);
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

std::string Quoted(absl::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
}

}  // namespace expertd

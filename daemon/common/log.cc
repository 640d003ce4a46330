#include "daemon/common/log.h"

#include <spdlog/pattern_formatter.h>
#include <unistd.h>

#include <mutex>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/control_character.h"
#include "daemon/common/json_text.h"
#include "daemon/common/log_queue.h"

namespace expertd {
namespace {

constexpr char kTextPattern[] = "%Y-%m-%dT%H:%M:%S.%eZ %l %n[%P] %v";
constexpr char kJsonPattern[] =
    R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","role":"%n","pid":%P,"message":%v})";

constexpr size_t kQueueBytes = 1 << 20;
constexpr absl::Duration kFlushLimit = absl::Seconds(1);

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

class Logger {
 public:
  Logger(std::string role, LogLevel level, LogFormat format)
      : role_(std::move(role)),
        level_(level),
        json_(format == LogFormat::kJson),
        formatter_(json_ ? kJsonPattern : kTextPattern, spdlog::pattern_time_type::utc),
        queue_(STDERR_FILENO, kQueueBytes, [this](uint64_t lines) {
          return Line(
              LogLevel::kWarning,
              absl::StrCat("dropped ", lines, " lines, which the log's reader did not take"),
              {{"event", "dropped"}, {"lines", static_cast<int64_t>(lines)}});
        }) {}

  void AddFields(const LogFields& fields) {
    const std::scoped_lock lock(mutex_);
    common_fields_ += ToJson(fields);
  }
  void Log(LogLevel level, absl::string_view message, const LogFields& fields) {
    if (level >= level_) queue_.Add(Line(level, message, fields));
  }
  LogQueue& queue() { return queue_; }

 private:
  std::string Line(LogLevel level, absl::string_view message, const LogFields& fields) {
    const std::scoped_lock lock(mutex_);
    const std::string text = json_ ? absl::StrCat(JsonText(message), common_fields_, ToJson(fields))
                                   : WithoutControls(message);
    spdlog::memory_buf_t line;
    formatter_.format(spdlog::details::log_msg(role_, ToSpdlog(level), text), line);
    return {line.data(), line.size()};
  }

  const std::string role_;
  const LogLevel level_;
  const bool json_;
  std::mutex mutex_;
  std::string common_fields_;
  spdlog::pattern_formatter formatter_;
  LogQueue queue_;
};

/// Null until StartLog(). It is never destroyed, since its thread may be stuck in a write.
Logger* logger = nullptr;

}  // namespace

void StartLog(const std::string& role, LogLevel level, LogFormat format) {
  logger = new Logger(role, level, format);
}

void AddToLog(const LogFields& fields) {
  if (logger != nullptr) logger->AddFields(fields);
}

void Log(LogLevel level, absl::string_view message, const LogFields& fields) {
  if (logger != nullptr) logger->Log(level, message, fields);
}

void FlushLog() {
  if (logger != nullptr) logger->queue().Flush(kFlushLimit);
}

uint64_t DroppedLogLines() { return logger == nullptr ? 0 : logger->queue().dropped(); }

std::string Quoted(absl::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
}

}  // namespace expertd

#include <algorithm>
#include <csignal>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "daemon/common/link.h"
#include "daemon/common/log.h"
#include "daemon/engine/options.h"
#include "daemon/engine/run.h"
#include "daemon/flags.h"
#include "daemon/init.h"
#include "daemon/supervisor/run.h"
#include "daemon/transport/transport.h"

namespace expertd {
namespace {

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  Log(LogLevel::kError, status.message());
  return 1;
}

int Main(int argc, char** argv) {
  // A log that nobody reads any more must not end the process.
  std::signal(SIGPIPE, SIG_IGN);

  if (argc == 3 && std::string_view(argv[1]) == kEngineArgument) {
    const auto* name = std::find(kLogLevelNames.begin(), kLogLevelNames.end() - 1, argv[2]);
    StartLog("engine", static_cast<LogLevel>(name - kLogLevelNames.begin()),
             EngineOptions::Inherited().log_format);
    return ExitStatus(RunEngine(Fd(kEngineLinkFd)));
  }

  const std::variant<Settings, int> parsed = ParseFlags(argc, argv);
  const auto* settings = std::get_if<Settings>(&parsed);
  if (settings == nullptr) return *std::get_if<int>(&parsed);
  if (settings->init && !IsUnderInit()) {
    StartLog("init", settings->log_level, settings->log_format);
    const absl::StatusOr<int> status = RunInit(argv);
    return status.ok() ? *status : ExitStatus(status.status());
  }
  StartLog("expertd", settings->log_level, settings->log_format);
  // Only that transport is lost, so the daemon starts. But `auto` would pass it over in silence.
  if (const absl::Status checked = CheckTransportOptions(settings->transport_options);
      !checked.ok()) {
    Log(LogLevel::kWarning, absl::StrCat(checked.message(), "; no group can use that transport"));
  }
  EngineOptions{settings->log_format, !settings->no_record}.PassOn();
  return ExitStatus(RunSupervisor(*settings));
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) { return expertd::Main(argc, argv); }

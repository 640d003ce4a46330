#include <algorithm>
#include <csignal>
#include <iostream>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "daemon/common/link.h"
#include "daemon/common/log.h"
#include "daemon/engine/options.h"
#include "daemon/engine/run.h"
#include "daemon/flags.h"
#include "daemon/init.h"
#include "daemon/run_supervisor.h"
#include "daemon/supervisor/handover/rehearsal.h"
#include "daemon/supervisor/library_logs.h"
#include "daemon/transport/kinds.h"

namespace expertd {
namespace {

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  Log(LogLevel::kError, status.message());
  return 1;
}

/// Takes the arguments after `--rehearse PORTS`. The running supervisor reads the output.
int RunRehearsal(const char* held_ports, int argc, char** argv) {
  const std::variant<Settings, int> parsed = ParseFlags(argc, argv);
  const auto* settings = std::get_if<Settings>(&parsed);
  if (settings == nullptr) return *std::get_if<int>(&parsed);
  const absl::StatusOr<Successor> successor = Rehearse(*settings, held_ports);
  std::cout << (successor.ok() ? successor->ToLine() : std::string(successor.status().message()));
  return successor.ok() ? 0 : 1;
}

int Main(int argc, char** argv) {
  // Writing to a log whose reader has gone must not kill the process.
  std::signal(SIGPIPE, SIG_IGN);

  if (argc == 3 && std::string_view(argv[1]) == kEngineArgument) {
    const auto* name = std::find(kLogLevelNames.begin(), kLogLevelNames.end() - 1, argv[2]);
    StartLog("engine", static_cast<LogLevel>(name - kLogLevelNames.begin()),
             EngineOptions::Inherited().log_format);
    return ExitStatus(RunEngine(Fd(kEngineLinkFd)));
  }

  if (argc >= 3 && std::string_view(argv[1]) == kRehearsalArgument) {
    return RunRehearsal(argv[2], argc - 2, argv + 2);
  }

  SettingFiles files;
  if (const absl::Status recalled = RecallFiles(files); !recalled.ok()) {
    StartLog("expertd", LogLevel::kError);
    return ExitStatus(recalled);
  }
  const std::variant<Settings, int> parsed = ParseFlags(argc, argv, std::move(files));
  const auto* settings = std::get_if<Settings>(&parsed);
  if (settings == nullptr) return *std::get_if<int>(&parsed);
  if (settings->init && !IsUnderInit()) {
    StartLog("init", settings->log_level, settings->log_format);
    const absl::StatusOr<int> status = RunInit(argv);
    return status.ok() ? *status : ExitStatus(status.status());
  }
  StartLog("expertd", settings->log_level, settings->log_format);
  CaptureLibraryLogs();
  // A bad option disables only its transport, so the daemon starts. Warn, since `auto` would skip
  // that transport silently.
  if (const absl::Status checked = CheckTransportOptions(settings->transport_options);
      !checked.ok()) {
    Log(LogLevel::kWarning, absl::StrCat(checked.message(), "; no group can use that transport"));
  }
  EngineOptions{settings->log_format, !settings->no_record}.PassOn();
  Invocation invocation{.command = {argv, argv + argc},
                        .reload_error = InheritedReloadError(),
                        .on_start = [settings] { ReportStart(*settings->files); }};
  invocation.command[0] = InstalledProgram();
  return ExitStatus(RunSupervisor(*settings, invocation));
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  const int status = expertd::Main(argc, argv);
  expertd::FlushLog();
  return status;
}

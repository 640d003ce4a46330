#include "daemon/flags.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "proto/unix_socket.h"

namespace expertd {
namespace {

constexpr int kUsageError = 2;

void AddDuration(CLI::App& app, const std::string& name, absl::Duration& value,
                 absl::Duration least, const std::string& help) {
  const auto parse = [name, &value, least](const std::string& text) {
    if (!absl::ParseDuration(text, &value) || value == absl::InfiniteDuration()) {
      throw CLI::ValidationError(name, text + " is not a duration such as 50us, 250ms or 100s");
    }
    if (value < least) {
      throw CLI::ValidationError(name, text + " is less than " + absl::FormatDuration(least));
    }
  };
  app.add_option_function<std::string>(name, parse, help)
      ->type_name("DURATION")
      ->default_str(absl::FormatDuration(value));
}

void AddLogLevel(CLI::App& app, LogLevel& level) {
  const std::vector<std::string> names(kLogLevelNames.begin(), kLogLevelNames.end());
  const auto parse = [names, &level](const std::string& name) {
    level = static_cast<LogLevel>(std::ranges::find(names, name) - names.begin());
  };
  app.add_option_function<std::string>("--log-level", parse, "The least level that is logged")
      ->check(CLI::IsMember(names))
      ->default_str(names[static_cast<size_t>(level)]);
}

}  // namespace

std::variant<Settings, int> ParseFlags(int argc, char** argv) {
  Settings settings;
  CLI::App app("Dispatches and combines mixture-of-experts tokens for the workers of one node.",
               "expertd");
  app.set_version_flag("--version", "expertd " EXPERTD_VERSION);
  app.add_option("--socket", settings.socket,
                 "Where to listen; default: $EXPERTD_SOCKET, else " + std::string(kDefaultSocket))
      ->type_name("PATH");
  app.add_option("--allow-uid", settings.allowed_uids,
                 "A user id to admit; repeat it for more. Default: the daemon's own, and root")
      ->type_name("UID");
  AddDuration(app, "--timeout", settings.timeout, absl::Milliseconds(1),
              "How long a rank waits for a peer, unless its worker says otherwise");
  AddDuration(app, "--park-after", settings.park_after, absl::ZeroDuration(),
              "How long a persistent kernel stays resident with nothing to do");
  AddLogLevel(app, settings.log_level);
  app.add_flag("--exit-with-parent", settings.exit_with_parent,
               "Stop, as on SIGTERM, when the parent process ends");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (settings.allowed_uids.empty()) settings.allowed_uids = {geteuid(), 0};
  return settings;
}

}  // namespace expertd

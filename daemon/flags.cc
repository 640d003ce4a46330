#include "daemon/flags.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/choice_flag.h"
#include "daemon/peer_flags.h"
#include "daemon/probe.h"
#include "daemon/settings_file.h"
#include "daemon/transport/kinds.h"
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

template <class Enum>
void AddChoiceWithDefault(CLI::App& app, const std::string& name, Enum& value,
                          std::span<const std::string_view> choices, const std::string& help) {
  AddChoice<Enum>(app, name, value, choices, help)
      ->default_str(std::string(choices[static_cast<size_t>(value)]));
}

/// Gives a flag the value from the file, unless the command line has given one.
void Apply(CLI::App& app, const FileSetting& setting) {
  constexpr std::array kOnlyFlags = {"config", "check-config", "help", "probe", "version"};
  CLI::Option* option = app.get_option_no_throw("--" + setting.key);
  if (option == nullptr || std::ranges::count(kOnlyFlags, setting.key) != 0) {
    throw CLI::ValidationError("unknown key " + Quoted(setting.key) +
                               "; the keys are the flags of `expertd --help`, without \"--\"");
  }
  if (setting.list && option->get_items_expected_max() <= 1) {
    throw CLI::ValidationError(Quoted(setting.key) + " takes one value, not a list");
  }
  if (option->count() != 0 || setting.values.empty()) return;
  if (option->get_items_expected_max() == 0) {
    if (setting.values[0] == "false") return;
    if (setting.values[0] != "true") {
      throw CLI::ValidationError(Quoted(setting.key) + " must be true or false");
    }
  }
  option->add_result(setting.values);
  option->run_callback();
}

/// Must be added before all other flags, so that the file's values are cross-checked too.
void AddSettingsFile(CLI::App& app, SettingFiles& files) {
  const auto read = [&app, &files](const std::string& path) {
    const absl::StatusOr<std::vector<FileSetting>> file = ReadSettingsFile(path, files);
    if (!file.ok()) throw CLI::ValidationError(std::string(file.status().message()));
    for (const FileSetting& setting : *file) {
      try {
        Apply(app, setting);
      } catch (const CLI::ParseError& error) {
        throw CLI::ValidationError(setting.place, error.what());
      }
    }
  };
  app.add_option_function<std::string>("--config", read,
                                       "A TOML file with these flags as keys; flags override it")
      ->type_name("FILE");
}

std::string CheckHostAndPort(const std::string& text) {
  const size_t colon = text.rfind(':');
  const std::string port = colon == std::string::npos ? "" : text.substr(colon + 1);
  int number = 0;
  const bool sound = colon != 0 && text.find_first_of(", ") == std::string::npos &&
                     std::ranges::all_of(port, absl::ascii_isdigit) &&
                     absl::SimpleAtoi(port, &number) && number <= 65535;
  return sound ? "" : Quoted(text) + " is not HOST:PORT, as in 0.0.0.0:9464";
}

void AddOperatorFlags(CLI::App& app, Settings& settings) {
  app.add_option("--admin-uid", settings.admin_uids,
                 "A user id to admit that may also mask, drain and set timeouts; repeat it for "
                 "more. Default: the daemon's own, and root")
      ->type_name("UID");
  app.add_option("--metrics", settings.metrics,
                 "Where to serve Prometheus metrics; default: nowhere")
      ->type_name("HOST:PORT")
      ->check(CheckHostAndPort);
  app.add_option("--trace-dir", settings.trace_dir,
                 "Where to write a group's trace when it fails; default: nowhere")
      ->type_name("DIR");
  app.add_flag("--no-record", settings.no_record,
               "Kernels record no operations or tokens for metrics, top and trace");
  AddChoiceWithDefault(app, "--log-level", settings.log_level, kLogLevelNames,
                       "The least level that is logged");
  AddChoiceWithDefault(app, "--log-format", settings.log_format, kLogFormatNames,
                       "How each line is written");
}

void PrintGiven(const CLI::App& app) {
  for (const CLI::Option* option : app.get_options()) {
    const std::string name = option->get_name();
    if (name == "--config" || name == "--check-config") continue;
    for (const std::string& value : option->results()) {
      std::cout << name << ' ' << Quoted(value) << '\n';
    }
  }
}

}  // namespace

std::variant<Settings, int> ParseFlags(int argc, char** argv, SettingFiles files) {
  Settings settings;
  *settings.files = std::move(files);
  CLI::App app("Dispatches and combines mixture-of-experts tokens for the workers of one node.",
               "expertd");
  app.set_version_flag("--version", "expertd " EXPERTD_VERSION);
  AddSettingsFile(app, *settings.files);
  bool only_check = false;
  app.add_flag("--check-config", only_check,
               "Print the settings that are given, if they are valid, and exit");
  std::string probe;
  app.add_option("--probe", probe, "Print what each transport would use with a backend, and exit")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--socket", settings.socket,
                 "Where to listen; default: $EXPERTD_SOCKET, else " + std::string(kDefaultSocket))
      ->type_name("PATH");
  app.add_option("--allow-uid", settings.allowed_uids,
                 "A user id to admit; repeat it for more. Default: the daemon's own, and root")
      ->type_name("UID");
  app.add_flag("--mix-users", settings.mix_users,
               "Let the workers of different users take ranks in one group");
  AddDuration(app, "--timeout", settings.timeout, absl::Milliseconds(1),
              "How long a rank waits for a peer, unless its worker says otherwise");
  AddDuration(app, "--park-after", settings.park_after, absl::ZeroDuration(),
              "How long a persistent kernel stays resident with nothing to do");
  AddOperatorFlags(app, settings);
  AddPeerFlags(app, settings);
  AddDuration(app, "--drain-grace", settings.drain_grace, absl::ZeroDuration(),
              "How long groups that run may go on after SIGTERM");
  AddDuration(app, "--adopt-within", settings.adopt_within, absl::ZeroDuration(),
              "How long engines wait for a new supervisor; 0 with --exit-with-parent");
  app.add_flag("--exit-with-parent", settings.exit_with_parent,
               "Stop, as on SIGINT, when the parent process ends");
  try {
    app.parse(argc, argv);
    CheckPeerFlags(settings);
    if (only_check) Require(CheckTransportOptions(settings.transport_options));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (settings.exit_with_parent && app.count("--adopt-within") == 0)
    settings.adopt_within = absl::ZeroDuration();
  if (settings.allowed_uids.empty()) settings.allowed_uids = {geteuid(), 0};
  std::ranges::copy(settings.admin_uids, std::back_inserter(settings.allowed_uids));
  if (settings.admin_uids.empty()) settings.admin_uids = {geteuid(), 0};
  if (only_check) {
    PrintGiven(app);
    return 0;
  }
  if (!probe.empty()) {
    const absl::Status status = PrintProbes(
        probe == "cuda" ? BackendKind::kCuda : BackendKind::kCpu, settings.transport_options);
    if (!status.ok()) std::cerr << status.message() << '\n';
    return status.ok() ? 0 : 1;
  }
  return settings;
}

}  // namespace expertd

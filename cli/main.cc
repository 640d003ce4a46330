// expertctl's command line and exit codes.
#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "cli/admin_flags.h"
#include "cli/bench/bench.h"
#include "cli/bench/flags.h"
#include "cli/common/admin_client.h"
#include "cli/completion.h"
#include "cli/find_daemon.h"
#include "cli/serving_flags.h"

namespace expertd::cli {
namespace {

enum ExitCode {
  kSuccess = 0,
  kFailure = 1,
  kBadUsage = 2,
  kNoDaemon = 3,
  kWrongResult = 4,
  kUnwell = 5,
  kInterrupted = 130,
};

ExitCode Conclude(const absl::Status& status) {
  if (!status.ok()) std::cerr << "expertctl: " << status.message() << '\n';
  switch (status.code()) {
    case absl::StatusCode::kOk: return kSuccess;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound: return kBadUsage;
    case absl::StatusCode::kUnavailable: return kNoDaemon;
    case absl::StatusCode::kDataLoss: return kWrongResult;
    case absl::StatusCode::kCancelled: return kInterrupted;
    default: return kFailure;
  }
}

absl::StatusOr<AdminClient> OpenDaemon(const AdminFlags& flags) {
  std::string socket = flags.options().socket;
  if (socket.empty() && !flags.is_about_node()) {
    EXPERTD_ASSIGN_OR_RETURN(socket, ChoosePrivateDaemon(flags.options().group));
    if (!socket.empty())
      std::cerr << "expertctl: asking the private daemon at " << Printable(socket) << '\n';
  }
  return AdminClient::Open(socket, flags.options().wait);
}

ExitCode RunChosen(const AdminFlags& flags) {
  const auto daemon = OpenDaemon(flags);
  const Result result = daemon.ok() ? flags.chosen()(*daemon, flags.options()) : daemon.status();
  if (!result.ok()) return Conclude(result.status());
  return *result == Outcome::kWell ? kSuccess : kUnwell;
}

/// CLI11 tells an option's choices only in the name of its type, as "TEXT:{cpu,cuda}".
std::vector<std::string> Choices(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  const size_t open = type.find('{');
  if (open == std::string::npos) return {};
  return absl::StrSplit(type.substr(open + 1), absl::ByAnyChar(",}"), absl::SkipEmpty());
}

Syntax SyntaxOf(const CLI::App& command) {
  Syntax syntax = {.name = command.get_name()};
  for (const CLI::App* inner : command.get_subcommands({})) {
    syntax.commands.push_back(SyntaxOf(*inner));
  }
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_positional()) {
      syntax.takes_group |= option->get_name() == "group";
      syntax.choices = Choices(*option);
    }
    for (const std::string& name : option->get_lnames()) {
      syntax.flags["--" + name] = {option->get_items_expected_max() > 0, Choices(*option)};
    }
  }
  return syntax;
}

std::vector<std::string> GroupNames(const std::string& socket) {
  std::vector<std::string> names = GroupNamesAt(socket);
  if (!socket.empty()) return names;
  for (const std::string& own : FindPrivateDaemons())
    std::ranges::move(GroupNamesAt(own), std::back_inserter(names));
  return names;
}

int Main(int argc, char** argv) {
  CLI::App app("Inspects, steers and measures expertd.", "expertctl");
  app.set_version_flag("--version", "expertctl " EXPERTD_VERSION);
  app.require_subcommand(1);
  ServingOptions serving;
  AddServing(app, serving);
  AdminFlags admin(app);
  BenchOptions bench_options;
  const CLI::App* bench = AddBench(app, bench_options);
  std::string shell;
  app.add_subcommand("completion", "Print a shell's completion script")
      ->add_option("shell", shell)
      ->required()
      ->check(CLI::IsMember(std::vector<std::string>(kShellNames.begin(), kShellNames.end())));

  const std::vector<std::string> words(argv + 1, argv + argc);
  if (!words.empty() && words[0] == "complete") {
    for (const auto& word : Complete(SyntaxOf(app), std::span(words).subspan(1), GroupNames)) {
      std::cout << word << '\n';
    }
    return kSuccess;
  }
  try {
    app.parse(static_cast<int>(1 + TakeCommandToRun(words, serving)), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadUsage;
  }
  if (admin.chosen()) return RunChosen(admin);
  if (bench_options.socket.empty()) bench_options.socket = admin.options().socket;
  if (bench->parsed()) return Conclude(RunBench(bench_options));
  if (serving.socket.empty()) serving.socket = admin.options().socket;
  if (!serving.command.empty()) return Conclude(RunServing(serving));
  std::cout << CompletionScript(shell);
  return kSuccess;
}

}  // namespace
}  // namespace expertd::cli

int main(int argc, char** argv) { return expertd::cli::Main(argc, argv); }

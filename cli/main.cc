// expertctl's command line and exit codes.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "cli/bench/bench.h"
#include "cli/status.h"
#include "kernels/protocol/limits.h"

namespace expertd::cli {
namespace {

enum ExitCode {
  kSuccess = 0,
  kFailure = 1,
  kBadUsage = 2,
  kNoDaemon = 3,
  kWrongResult = 4,
  kInterrupted = 130,
};

ExitCode ExitCodeFor(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk: return kSuccess;
    case absl::StatusCode::kInvalidArgument: return kBadUsage;
    case absl::StatusCode::kUnavailable: return kNoDaemon;
    case absl::StatusCode::kDataLoss: return kWrongResult;
    case absl::StatusCode::kCancelled: return kInterrupted;
    default: return kFailure;
  }
}

/// A flag that takes one of `names` and stores the enumerator of that index.
template <class Enum, class Target>
void AddChoice(CLI::App& command, const std::string& flag, Target& target, const auto& names,
               const std::string& help) {
  const std::vector<std::string> words(names.begin(), names.end());
  const auto store = [&target, words](const std::string& word) {
    target = static_cast<Enum>(std::ranges::find(words, word) - words.begin());
  };
  command.add_option_function<std::string>(flag, store, help)->check(CLI::IsMember(words));
}

CLI::App* AddStatus(CLI::App& app, StatusOptions& options) {
  CLI::App* command = app.add_subcommand("status", "Show a daemon's groups and ranks");
  command->add_option("--socket", options.socket, "The daemon's socket")->envname("EXPERTD_SOCKET");
  command->add_flag("--json", options.json, "Print JSON");
  return command;
}

void AddGroupFlags(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("The group");
  command.add_option("--socket", options.socket, "A daemon's socket [a private daemon]")
      ->envname("EXPERTD_SOCKET");
  AddChoice<expertd_backend>(command, "--backend", options.backend, kBackendNames,
                             "Where the rows lie [cpu]");
  command.add_option("--ranks", options.ranks, "Worker processes [4; 1 with --empty]")
      ->check(CLI::Range(1, kMaxNodeRanks));
  AddChoice<expertd_placement>(command, "--placement", options.placement, kPlacementNames,
                               "Who runs a command [auto]");
  AddChoice<expertd_entry>(command, "--entry", options.entry, kEntryNames,
                           "How commands leave the worker [doorbell]");
  command.add_option("--sms", options.sms, "SMs for each rank [16]")->check(CLI::Range(1, kMaxSms));
  command.add_option("--slot-bytes", options.slot_bytes, "A slot's size [enough for one round]")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description("SIZE"));
  command.add_option("--park-after-us", options.park_after_us,
                     "Idleness before the persistent kernel parks; negative parks it after every "
                     "command [the daemon's setting]");
  command.add_option("--timeout-ms", options.timeout_ms, "How long to wait for a peer [30000]")
      ->check(CLI::Range(1, 86'400'000));
}

void AddWorkFlags(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("The work");
  command
      .add_option("--tokens", options.tokens, "Tokens for each rank; one run for each value [128]")
      ->delimiter(',')
      ->take_all()
      ->check(CLI::Range(1, kMaxTokens));
  command.add_option("--hidden", options.hidden, "Values in a row, a multiple of 8 [7168]")
      ->check(CLI::Range(kHiddenMultiple, kMaxHidden));
  command.add_option("--experts", options.experts, "Experts in the group [256, or the log's]")
      ->check(CLI::Range(1, kMaxExperts));
  command.add_option("--topk", options.topk, "Experts for each token [8, or the log's]")
      ->check(CLI::Range(1, kMaxTopk));
  AddChoice<expertd_layout>(command, "--layout", options.layout, kLayoutNames,
                            "token for prefill, expert for decode [expert]");
  AddChoice<expertd_format>(command, "--format", options.format, kFormatNames,
                            "What dispatch moves [fp8 by token, cast by expert]");
  AddChoice<Buffers>(command, "--buffers", options.buffers, kBuffersNames,
                     "Where inputs and outputs lie [window by token, own by expert]");
  auto* routing = command.add_option("--routing", options.routing,
                                     "A vLLM routing log in JSON lines [random routing]");
  routing->type_name("FILE");
  auto* split = command.add_flag("--split", options.split, "Send and receive in two calls");
  command.add_flag("--empty", options.empty, "Time an empty command instead")
      ->excludes(routing, split);
  command.add_option("--seed", options.seed, "Seed of the inputs [1]");
}

CLI::App* AddBench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Verify and time dispatch and combine");
  // A later flag overrides an earlier one, so that a script can pass defaults first.
  command->option_defaults()->take_last();
  AddGroupFlags(*command, options);
  AddWorkFlags(*command, options);
  command->option_defaults()->group("The measurement");
  command->add_option("--iterations", options.iterations, "The most samples of a figure [1000]")
      ->check(CLI::Range(1, 10'000'000));
  command->add_option("--seconds", options.seconds, "The most time spent on a figure [1]")
      ->check(CLI::Range(0.0, 86'400.0));
  command->add_flag("--json", options.json, "Print one JSON object for each run");
  return command;
}

int Main(int argc, char** argv) {
  CLI::App app("Inspects and measures expertd.", "expertctl");
  app.set_version_flag("--version", "expertctl " EXPERTD_VERSION);
  app.require_subcommand(1);
  StatusOptions status_options;
  BenchOptions bench_options;
  const CLI::App* status = AddStatus(app, status_options);
  AddBench(app, bench_options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadUsage;
  }
  const absl::Status result =
      status->parsed() ? RunStatus(status_options) : RunBench(bench_options);
  if (!result.ok()) std::cerr << "expertctl: " << result.message() << '\n';
  return ExitCodeFor(result);
}

}  // namespace
}  // namespace expertd::cli

int main(int argc, char** argv) { return expertd::cli::Main(argc, argv); }

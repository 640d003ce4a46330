// The flags of `expertctl bench`. A header, since each file that includes CLI11 is slow to compile.
#pragma once

#include "base/choice_flag.h"
#include "cli/bench/options.h"
#include "kernels/abi/limits.h"

namespace expertd::cli {

inline void AddGroupFlags(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("The group");
  command.add_option("--socket", options.socket, "A daemon's socket [a private daemon]")
      ->envname("EXPERTD_SOCKET");
  AddChoice<expertd_backend>(command, "--backend", options.backend, kBackendNames,
                             "Where the rows lie [cpu]");
  command
      .add_option("--ranks", options.ranks,
                  "Worker processes in all [4, or 2 a node; with --empty, 1 a node]")
      ->check(CLI::Range(1, kMaxRanks));
  AddChoice<expertd_policy>(command, "--policy", options.policy, kPolicyNames,
                            "What the group would do about a lost rank [fail]");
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

inline void AddNodeFlags(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("The nodes");
  command.add_option("--nodes", options.nodes, "Daemons; all on this host without --node [1]")
      ->check(CLI::Range(1, kMaxRanks));
  command.add_option("--transport", options.transport, "What carries rows between them [auto]");
  auto* node = command.add_option("--node", options.node, "Which of them this host is, from 0")
                   ->check(CLI::Range(0, kMaxRanks - 1));
  command.add_option("--rendezvous", options.rendezvous, "Where node 0's daemon listens")
      ->type_name("HOST:PORT")
      ->needs(node);
  command
      .add_option("--peer-secret-file", options.peer_secret_file, "A secret that all hosts have")
      ->type_name("FILE")
      ->needs(node);
  command.add_option("--group", options.group, "The group's name [bench with --node, else random]");
  command
      .add_option("--daemon-flag", options.daemon_flags,
                  "For private daemons, as in --daemon-flag=--no-record; repeat it for more")
      ->allow_extra_args(false)
      ->take_all();
}

inline void AddWorkFlags(CLI::App& command, BenchOptions& options) {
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

inline CLI::App* AddBench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Verify and time dispatch and combine");
  // A later flag overrides an earlier one, so that a script can pass defaults first.
  command->option_defaults()->take_last();
  AddGroupFlags(*command, options);
  AddNodeFlags(*command, options);
  AddWorkFlags(*command, options);
  command->option_defaults()->group("The measurement");
  command->add_option("--iterations", options.iterations, "The most samples of a figure [1000]")
      ->check(CLI::Range(1, 10'000'000));
  command->add_option("--seconds", options.seconds, "The most time spent on a figure [1]")
      ->check(CLI::Range(0.0, 86'400.0));
  command->add_flag("--json", options.json, "Print one JSON object for each run");
  return command;
}

}  // namespace expertd::cli

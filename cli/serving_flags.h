// The flags of `expertctl run` and `expertctl recover`. A header, like bench/flags.h.
#pragma once

#include <algorithm>
#include <span>

#include "cli/admin_flags.h"
#include "cli/serving.h"

namespace expertd::cli {

/// Returns how many of the program's `words` are for CLI11, and stores the others: the command that
/// `run` is given. CLI11 would take a word such as [1,2] apart.
inline size_t TakeCommandToRun(std::span<const std::string> words, ServingOptions& options) {
  auto first = words.begin();
  while (first != words.end() && first->starts_with("--socket")) {
    first += *first == "--socket" && first + 1 != words.end() ? 2 : 1;
  }
  const auto mark = std::find(first, words.end(), "--");
  if (mark == words.end() || *first != "run") return words.size();
  options.words.assign(mark + 1, words.end());
  return mark - words.begin();
}

inline void AddServing(CLI::App& app, ServingOptions& options) {
  const auto add = [&](const std::string& name, const std::string& help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.callback([&options, name] {
      if (options.words.empty()) throw CLI::RequiredError("-- COMMAND");
      options.command = name;
    });
    AdminFlags::AddSocket(command, options.socket);
    AdminFlags::AddDuration(command, "--timeout", options.timeout,
                            "How long a rank waits for another [$EXPERTD_TIMEOUT, or 100s]");
    return command;
  };

  CLI::App& run = add("run", "Run a server on expertd, in place of DeepEP or NIXL's nixl_ep");
  run.footer("The command follows two dashes: expertctl run -- vllm serve MODEL ...");
  run.add_option("--survive", options.survive, "Keep `vllm serve` going if so many ranks are lost")
      ->check(CLI::Range(1, kMaxRanks - 1));
  run.add_option("--name", options.name, "What the groups' names begin with [the program's]");

  CLI::App& recover = add("recover", "Bring vLLM servers that run already through their faults");
  recover.add_option("--name", options.name, "The --name that they run under")->required();
  recover.add_option("--workers", options.workers, "Their --tensor-parallel-size [1]")
      ->check(CLI::Range(1, kMaxRanks));
  recover.add_option("url", options.words, "Each server's address, in the order of their ranks")
      ->required();
}

}  // namespace expertd::cli

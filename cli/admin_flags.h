// The flags of the commands that talk to a daemon. A header, like bench/flags.h.
#pragma once

#include <functional>

#include "absl/strings/numbers.h"
#include "base/choice_flag.h"
#include "cli/bench/options.h"
#include "cli/common/commands.h"
#include "cli/common/text.h"
#include "cli/doctor/doctor.h"
#include "kernels/abi/limits.h"

namespace expertd::cli {

class AdminFlags {
 public:
  using Run = std::function<Result(const AdminClient&, const AdminOptions&)>;

  explicit AdminFlags(CLI::App& app) {
    AddSocket(app, options_.socket);
    AddLooking(app);
    AddChanging(app);
    const Run doctor = [this](const AdminClient& daemon, const AdminOptions& options) {
      return RunDoctor(daemon, options, doctor_);
    };
    CLI::App& command =
        Add(app, "doctor", "Check this machine, with a remedy for each fault", doctor);
    AddChoice<expertd_backend>(command, "--backend", doctor_.backend, kBackendNames,
                               "What must work [a GPU, if there is one]");
    command.add_option("--config", doctor_.config, "The daemon's settings file")->type_name("FILE");
    AddHosts(command);
  }

  const AdminOptions& options() const { return options_; }
  /// Empty unless the command line names one of these commands.
  const Run& chosen() const { return chosen_; }
  /// Whether that command is about the node's daemon, for which no private one may stand in.
  bool is_about_node() const { return name_ == "drain" || name_ == "doctor"; }

  static CLI::Option* AddDuration(CLI::App& command, const std::string& name, absl::Duration& value,
                                  const std::string& help) {
    const auto parse = [name, &value](const std::string& text) {
      if (!absl::ParseDuration(text, &value) || value < absl::Milliseconds(1) ||
          value == absl::InfiniteDuration()) {
        throw CLI::ValidationError(
            name, Printable(text) + " is not a duration of 1ms or more, such as 250ms, 30s or 5m");
      }
    };
    return command.add_option_function<std::string>(name, parse, help)->type_name("DURATION");
  }

  static void AddSocket(CLI::App& command, std::string& socket) {
    // AdminClient reads the variable. With envname(), every other command would store it here too,
    // over the flag.
    command.add_option("--socket", socket, "The daemon's socket [$EXPERTD_SOCKET]")
        ->type_name("PATH");
  }

 private:
  void AddHosts(CLI::App& doctor) {
    auto* node = doctor
                     .add_option("--node", doctor_.node,
                                 "Check the links to other hosts too; which host this is, from 0")
                     ->check(CLI::Range(0, kMaxRanks - 1));
    for (CLI::Option* option :
         {doctor.add_option("--nodes", doctor_.nodes, "How many hosts take part [2]")
              ->check(CLI::Range(2, kMaxRanks)),
          doctor.add_option("--ranks", doctor_.ranks, "Ranks in all [one for each GPU]")
              ->check(CLI::Range(2, kMaxRanks)),
          doctor.add_option("--rendezvous", doctor_.rendezvous, "Where node 0's daemon listens")
              ->type_name("HOST:PORT"),
          doctor
              .add_option("--peer-secret-file", doctor_.peer_secret_file,
                          "Use private daemons, with a secret that all hosts have")
              ->type_name("FILE")}) {
      option->needs(node);
    }
  }

  CLI::App& Add(CLI::App& parent, const std::string& name, const std::string& help, Run run) {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.callback([this, name, run = std::move(run)] {
      chosen_ = run;
      name_ = name;
    });
    AddSocket(command, options_.socket);
    AddDuration(command, "--wait", options_.wait, "How long to wait for its answer [5s]");
    command.add_flag("--json", options_.json, "Print JSON");
    return command;
  }

  CLI::App& WithGroup(CLI::App& command, bool required) {
    command.add_option("group", options_.group, required ? "A group's name" : "One group [all]")
        ->required(required);
    return command;
  }

  void AddLooking(CLI::App& app) {
    CLI::App& health = Add(app, "health", "Exit with 0 if the daemon takes joins", RunHealth);
    health.add_flag("--live", options_.live, "A daemon that is draining is healthy too");
    health.add_flag("--groups", options_.groups, "A broken group or a lost rank is unhealthy");

    WithGroup(Add(app, "status", "Show a daemon's groups and ranks", RunStatus), false);
    Add(app, "why", "Show who waits for whom, and who is at fault", RunWhy)
        .add_option("group", options_.group, "A group's name [the only one]");

    CLI::App& top = WithGroup(Add(app, "top", "Show rates and latencies, live", RunTop), false);
    AddDuration(top, "--interval", options_.interval, "The time between two screens [1s]");
    top.add_option("--count", options_.count, "Stop after this many [never]")
        ->check(CLI::Range(1, 1'000'000'000));

    WithGroup(Add(app, "trace", "Save the last operations for Perfetto", RunTrace), false)
        .add_option("-o,--output", options_.output, "The file, or - [expertd-trace.json]")
        ->type_name("FILE");

    CLI::App& events =
        WithGroup(Add(app, "events", "Print what happens to groups and ranks", RunEvents), false);
    const auto parse_after = [this](const std::string& text) {
      if (!absl::SimpleAtoi(text, &options_.after.emplace()))
        throw CLI::ValidationError("--after", Printable(text) + " is not a sequence number");
    };
    events
        .add_option_function<std::string>("--after", parse_after,
                                          "Start behind this event; 0 for all that are kept [now]")
        ->type_name("SEQUENCE");
    events.add_flag("--no-follow", options_.no_follow, "Print those that are kept, and exit");
  }

  void AddChanging(CLI::App& app) {
    CLI::App& timeout = *app.add_subcommand("timeout", "Show or change how long ranks wait");
    timeout.require_subcommand(1);
    AddSocket(timeout, options_.socket);
    WithGroup(Add(timeout, "get", "Show it", RunGetTimeout), false);
    CLI::App& set = Add(timeout, "set", "Change it, also for waits in progress", RunSetTimeout);
    AddDuration(WithGroup(set, true), "duration", options_.timeout, "As in 30s")->required();

    for (CLI::App* command :
         {&Add(app, "mask", "Make a group go on without a rank", RunMask),
          &Add(app, "unmask", "Let a masked rank take part again", RunUnmask)}) {
      WithGroup(*command, true)
          .add_option("rank", options_.rank, "A rank of any node")
          ->required()
          ->check(CLI::Range(0, kMaxRanks - 1));
    }

    CLI::App& drain = Add(app, "drain", "Refuse new joins", RunDrain);
    AddDuration(drain, "--for", options_.drain_for, "Wait this long for all groups to end")
        ->excludes(drain.add_flag("--cancel", options_.cancel, "Accept joins again"));
  }

  AdminOptions options_;
  DoctorOptions doctor_;
  Run chosen_;
  std::string name_;
};

}  // namespace expertd::cli

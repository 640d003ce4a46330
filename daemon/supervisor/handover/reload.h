#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/handover/rehearsal.h"

namespace expertd {

/// The supervisor's side of a rehearsal: it runs one as a child, and never waits for it. Only the
/// loop's thread uses it.
class Reload {
 public:
  using OnResult = std::function<void(const absl::StatusOr<Successor>&)>;

  /// `command` is the program's path and the supervisor's arguments.
  Reload(EventLoop& loop, std::vector<std::string> command, OnResult on_result)
      : loop_(loop), command_(std::move(command)), on_result_(std::move(on_result)) {}
  ~Reload() { End(); }

  /// Starts a rehearsal, and kills any that still runs, as that may have read older files.
  void Begin(const std::vector<int>& held_ports);

 private:
  absl::Status Spawn(const std::vector<int>& held_ports);
  void Read();
  absl::StatusOr<Successor> Result() const;
  void Finish(const absl::StatusOr<Successor>& result);
  void End();

  EventLoop& loop_;
  const std::vector<std::string> command_;
  const OnResult on_result_;
  /// The rehearsal's process group, until the pipe closes. Children::Reap() reaps the process.
  pid_t group_ = 0;
  Fd pipe_;
  Fd timer_;
  std::string output_;
};

}  // namespace expertd

// The side effects that this folder's state machines request. The machines read no clock and touch
// no socket, process, board or log, so tests/simulation can run them as the supervisor does.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "daemon/common/log.h"
#include "daemon/supervisor/machines/group_state.h"

namespace expertd {
namespace action {

/// Writes to the board of one of this site's ranks.
struct Board {
  /// Makes the rank's operations fail as those of a masked rank. `detail` may be empty.
  struct Expel {
    std::string detail;
  };
  /// Forgets the last epoch.
  struct Clear {};
  struct Timeout {
    absl::Duration timeout;
  };
  struct Verdict {
    v1::Finding finding;
  };
  struct Gone {
    int peer;
  };
  struct Waiting {
    uint64_t ranks;
  };

  int rank;
  std::variant<Expel, Clear, Timeout, Verdict, Gone, Waiting> write;
};

/// Saves this report, the table and the event counters in the group's checkpoint file.
struct Save {
  v1::Report checkpoint;
};

/// Exchanges reports with a site. The outcome must go to GroupMachine::OnAnswer().
struct Call {
  struct Ticket {
    int site;
    uint64_t generation;
    uint64_t revision;
  };

  Ticket ticket;
  v1::Report report;
};

/// Sends a report to the group's rendezvous, whose answer does not matter.
struct Notify {
  v1::Report report;
};

/// A step for a rank's engine to run. The outcome must go to GroupMachine::OnTaskDone().
struct Task {
  enum class Kind { kQuiesce, kPrepare, kConnect };

  int rank;
  Kind kind;
  absl::Duration limit;
  /// For kPrepare.
  v1::Epoch epoch;
  /// For kConnect, by rank.
  std::vector<std::string> endpoint_addresses;
};

/// Ends a rank's join or reset.
struct Finish {
  int rank;
  absl::Status status;
};

struct Log {
  LogLevel level;
  std::string message;
  const char* event;
  /// -1 if it is about the whole group.
  int rank = -1;
};

}  // namespace action

/// Actions must take effect in order. A supervisor may die between any two.
using Actions = std::vector<std::variant<action::Board, action::Save, action::Call, action::Notify,
                                         action::Task, action::Finish, action::Log>>;

/// The state, the time and the actions so far, while the machines handle one event.
struct Turn {
  GroupState& state;
  absl::Time now;
  Actions actions;
};

/// Records a finding that this site has reached itself, and logs it if it breaks the group.
void Accuse(Turn& turn, v1::Finding finding);

}  // namespace expertd

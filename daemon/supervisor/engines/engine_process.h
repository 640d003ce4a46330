#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/synchronization/notification.h"
#include "daemon/common/settings.h"
#include "daemon/supervisor/engines/children.h"
#include "daemon/supervisor/engines/doors.h"
#include "daemon/supervisor/engines/engine_client.h"

namespace expertd {

class Member;

/// What members need of the supervisor to run their engines.
struct EngineHost {
  const Settings& settings;
  Children& children;
  const Doors& doors;
  /// Where other nodes reach this one.
  std::string address;
  /// Called with no lock held. `how` is as in "was killed by signal 9".
  std::function<void(Member& member, pid_t engine, const std::string& how)> on_exit;
};

/// One run of a rank's engine.
struct EngineProcess {
  EngineProcess(Fd link, const std::string& member)
      : client(std::move(link), "the engine of " + member) {}

  EngineClient client;
  pid_t pid = 0;
  /// Where a new supervisor finds it. The socket is the engine's once that is open.
  Doors::Door door;
  absl::Notification exited;
};

}  // namespace expertd

#include "client/watcher.h"

#include <optional>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "client/errors.h"
#include "client/group_table.h"

namespace expertd::client {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(500);

}  // namespace

// The thread knows the group only by its number, and ends once the group is gone. So the thread is
// never joined, and `function` may leave the group without a deadlock.
void Watcher::Start(expertd_group* group, expertd_watch_function function) {
  function_ = function;
  if (!started_.exchange(true)) std::thread(Watch, group).detach();
}

absl::Status Watcher::TakeUntold(int lane) {
  const absl::MutexLock lock(&mutex_);
  if (lane != kAllLanes && lane != untold_lane_) return absl::OkStatus();
  return std::exchange(untold_, absl::OkStatus());
}

void Watcher::Watch(expertd_group* group) {
  for (std::optional<FailureInbox::Waiting> seen;;) {
    absl::SleepFor(kInterval);
    expertd_watch_function function = nullptr;
    {
      const GroupTable::Use use(group);
      Member* member = use.member();
      if (member == nullptr) return;
      Watcher& watcher = member->watcher();
      function = watcher.function_;
      const auto oldest = function && watcher.pauses_ == 0 ? member->OldestFailure() : std::nullopt;
      if (std::exchange(seen, oldest) != oldest || !oldest) continue;
      // The program may have taken the failure in this very moment.
      const absl::MutexLock lock(&watcher.mutex_);
      watcher.untold_ = member->TakeFailure(oldest->lane);
      watcher.untold_lane_ = oldest->lane;
      if (Report(watcher.untold_) == EXPERTD_OK) continue;
    }
    function(group);
    const GroupTable::Use use(group);
    if (use.member() != nullptr) use.member()->watcher().TakeUntold(kAllLanes).IgnoreError();
  }
}

}  // namespace expertd::client

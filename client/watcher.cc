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

// The thread knows the group only by its number, and ends once that is gone. So nobody joins it,
// and the function that it calls is free to leave the group.
void Watcher::Start(expertd_group* group, expertd_watch_function function) {
  function_ = function;
  if (!started_.exchange(true)) std::thread(Watch, group).detach();
}

void Watcher::Watch(expertd_group* group) {
  for (std::optional<uint64_t> seen;;) {
    absl::SleepFor(kInterval);
    expertd_watch_function function = nullptr;
    {
      const GroupTable::Use use(group);
      Member* member = use.member();
      if (member == nullptr) return;
      const Watcher& watcher = member->watcher();
      function = watcher.function_;
      const auto oldest = function && watcher.pauses_ == 0 ? member->OldestFailure() : std::nullopt;
      if (std::exchange(seen, oldest) != oldest || !oldest) continue;
      // The program may have taken the failure in this very moment.
      if (Report(member->Check(kAllLanes)) == EXPERTD_OK || LastError().lane < 0) continue;
    }
    function(group);
  }
}

}  // namespace expertd::client

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

std::string Format(const v1::Event& event) {
  const std::string time = absl::FormatTime(
      "%Y-%m-%dT%H:%M:%E3SZ", absl::FromUnixMillis(event.time_ms()), absl::UTCTimeZone());
  const std::string group =
      event.group().empty() ? "" : absl::StrCat("group \"", Printable(event.group()), "\": ");
  return absl::StrFormat("%s  %-16s  %s%s\n", time,
                         Word(v1::EventKind_Name(event.kind()), "EVENT_KIND_"), group,
                         PrintableMessage(event.message()));
}

}  // namespace

Result RunEvents(const AdminClient& daemon, const AdminOptions& options) {
  v1::EventsRequest request;
  request.set_group(options.group);
  request.set_no_follow(options.no_follow);
  if (options.after || options.no_follow) request.set_after(options.after.value_or(0));
  // Once it has followed, it gives a new supervisor time to take the place of one that has ended.
  for (absl::Time deadline = absl::InfinitePast();; absl::SleepFor(kCancelCheck)) {
    bool answered = false;
    absl::Status status = daemon.Events(v1::EventsRequest(request), [&](const v1::Event& event) {
      answered = true;
      request.set_after(event.sequence());
      return Show(options.json, event, Format(event));
    });
    if (status.ok()) return Outcome::kWell;
    if (answered) deadline = SteadyNow() + options.wait;
    if (!absl::IsUnavailable(status) || SteadyNow() >= deadline) return status;
  }
}

}  // namespace expertd::cli

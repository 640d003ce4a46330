// The commands that change things. Each then prints what has come of it.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/status.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"
#include "reports.pb.h"

namespace expertd::cli {
namespace {

Result ShowMasks(const AdminClient& daemon, const AdminOptions& options, const std::string& note) {
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, daemon.Status(options.group));
  Masks masks;
  masks.set_group(options.group);
  for (const v1::RankStatus& rank : status.groups(0).ranks()) {
    if (!rank.masked().empty()) masks.add_masked(rank.rank());
  }
  const std::string ranks = masks.masked().empty() ? "none" : absl::StrJoin(masks.masked(), ", ");
  EXPERTD_RETURN_IF_ERROR(Show(options.json, masks,
                               absl::StrFormat("masked ranks of group \"%s\": %s\n%s",
                                               Printable(options.group), ranks, note)));
  return Outcome::kWell;
}

}  // namespace

Result RunGetTimeout(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, daemon.Status(options.group));
  Timeouts timeouts;
  std::vector<std::vector<std::string>> rows = {{"GROUP", "TIMEOUT"}};
  for (const v1::GroupStatus& group : status.groups()) {
    std::vector<int64_t> values;
    for (const v1::RankStatus& rank : group.ranks()) {
      if (rank.timeout_ms() > 0) values.push_back(rank.timeout_ms());
    }
    if (values.empty()) continue;
    const auto [least, greatest] = std::ranges::minmax(values);
    Timeouts::Group& entry = *timeouts.add_groups();
    entry.set_name(group.name());
    entry.set_timeout_ms(static_cast<double>(least));
    entry.set_longest_timeout_ms(static_cast<double>(greatest));
    std::string text = absl::FormatDuration(absl::Milliseconds(least));
    if (greatest != least) text += " to " + absl::FormatDuration(absl::Milliseconds(greatest));
    rows.push_back({Printable(group.name()), text});
  }
  EXPERTD_RETURN_IF_ERROR(
      Show(options.json, timeouts, rows.size() == 1 ? "no groups\n" : FormatTable(rows)));
  return Outcome::kWell;
}

Result RunSetTimeout(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_RETURN_IF_ERROR(daemon.SetTimeout(options.group, options.timeout));
  return RunGetTimeout(daemon, options);
}

Result RunMask(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_RETURN_IF_ERROR(daemon.Mask(options.group, options.rank));
  return ShowMasks(daemon, options, "");
}

Result RunUnmask(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_RETURN_IF_ERROR(daemon.Unmask(options.group, options.rank));
  return ShowMasks(
      daemon, options,
      absl::StrCat("rank ", options.rank, " may take part in the group's next reset\n"));
}

Result RunDrain(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_RETURN_IF_ERROR(daemon.Drain(options.cancel));
  const absl::Time deadline = SteadyNow() + options.drain_for;
  v1::StatusResponse status;
  for (;; absl::SleepFor(absl::Milliseconds(100))) {
    EXPERTD_ASSIGN_OR_RETURN(status, daemon.Status());
    if (status.groups().empty() || SteadyNow() >= deadline) break;
  }
  Drain drain;
  drain.set_draining(status.draining());
  std::string text = status.draining() ? "draining: joins are refused\n" : "joins are accepted\n";
  for (const v1::GroupStatus& group : status.groups()) {
    drain.add_groups(group.name());
    absl::StrAppend(&text, "group \"", Printable(group.name()), "\" is still running\n");
  }
  EXPERTD_RETURN_IF_ERROR(Show(options.json, drain, text));
  const bool overdue = options.drain_for > absl::ZeroDuration() && !status.groups().empty();
  return overdue ? Outcome::kUnwell : Outcome::kWell;
}

}  // namespace expertd::cli

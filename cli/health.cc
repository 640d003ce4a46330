#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"
#include "reports.pb.h"

namespace expertd::cli {
namespace {

void AddProblems(const v1::GroupStatus& group, Health& health) {
  const auto add = [&](const auto&... words) {
    health.add_problems(absl::StrCat("group \"", Printable(group.name()), "\"", words...));
  };
  if (!group.broken().empty()) add(" is broken: ", PrintableMessage(group.broken()));
  for (const v1::NodeStatus& node : group.nodes()) {
    if (!node.unreachable().empty()) add(" cannot reach node ", Printable(node.name()));
  }
  for (const v1::RankStatus& rank : group.ranks()) {
    // The group's other problems name the cause.
    if (rank.bystander()) continue;
    if (rank.has_stopped_ms()) {
      add(": rank ", rank.rank(), " is stopped or frozen",
          rank.masked().empty() ? "" : ", and masked");
    } else if (!rank.masked().empty()) {
      add(": rank ", rank.rank(), " is masked: ", PrintableMessage(rank.masked()));
    } else if (rank.state() == v1::RANK_STATE_LEFT) {
      add(": rank ", rank.rank(), " has left or died");
    } else if (rank.state() == v1::RANK_STATE_ENGINE_LOST) {
      add(": rank ", rank.rank(), " has lost its engine");
    }
  }
}

}  // namespace

Result RunHealth(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, daemon.Status());
  Health health;
  if (status.draining() && !options.live) health.add_problems("the daemon is draining");
  if (options.groups) {
    for (const v1::GroupStatus& group : status.groups()) AddProblems(group, health);
  }
  health.set_healthy(health.problems().empty());
  const std::string text = health.healthy() ? "healthy" : absl::StrJoin(health.problems(), "\n");
  EXPERTD_RETURN_IF_ERROR(Show(options.json, health, text + "\n"));
  return health.healthy() ? Outcome::kWell : Outcome::kUnwell;
}

}  // namespace expertd::cli

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

/// As in "5 (gpu-2)".
std::string RankAndNode(const v1::GroupStatus& group, int rank) {
  for (const v1::NodeStatus& node : group.nodes()) {
    if (group.nodes_size() > 1 && rank >= node.first_rank() &&
        rank - node.first_rank() < node.ranks()) {
      return absl::StrFormat("%d (%s)", rank, Printable(node.name()));
    }
  }
  return absl::StrCat(rank);
}

std::string FormatWaits(const v1::WhyResponse& why) {
  std::vector<std::vector<std::string>> rows = {
      {"RANK", "WAITS FOR", "IN", "LANE", "SINCE", "LINK"}};
  for (const v1::Wait& wait : why.waits()) {
    const std::string operation = Word(v1::Operation_Name(wait.operation()), "OPERATION_");
    const bool numbered = wait.operation() < v1::OPERATION_SEND;
    rows.push_back({RankAndNode(why.group(), wait.rank()), RankAndNode(why.group(), wait.peer()),
                    numbered ? absl::StrCat(operation, " ", wait.sequence()) : operation,
                    absl::StrCat(wait.lane()),
                    absl::FormatDuration(absl::Milliseconds(wait.waited_ms())) + " ago",
                    PrintableMessage(wait.link())});
  }
  return why.waits().empty() ? "" : FormatTable(rows, "  ");
}

}  // namespace

Result RunWhy(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const v1::WhyResponse why, daemon.Why(options.group));
  const v1::GroupStatus& group = why.group();
  std::string causes;
  if (!group.broken().empty()) causes += "broken: " + PrintableMessage(group.broken()) + "\n";
  for (const v1::Culprit& culprit : why.culprits()) {
    absl::StrAppend(&causes, "at fault: ", culprit.link() ? "the link from " : "", "rank ",
                    RankAndNode(group, culprit.rank()), "\n  ", PrintableMessage(culprit.reason()),
                    "\n");
  }
  for (const v1::Culprit& bystander : why.bystanders()) {
    absl::StrAppend(&causes, "held up: rank ", RankAndNode(group, bystander.rank()), "\n  ",
                    PrintableMessage(bystander.reason()), "\n");
  }
  for (const v1::NodeStatus& node : group.nodes()) {
    if (node.unreachable().empty()) continue;
    absl::StrAppendFormat(&causes, "node %s did not answer: %s\n", Printable(node.name()),
                          PrintableMessage(node.unreachable()));
  }
  const std::string name = "group \"" + Printable(group.name()) + "\"";
  const bool well = causes.empty() && why.waits().empty();
  EXPERTD_RETURN_IF_ERROR(
      Show(options.json, why,
           well ? "nothing holds up " + name + "\n" : name + "\n" + FormatWaits(why) + causes));
  return well ? Outcome::kWell : Outcome::kUnwell;
}

}  // namespace expertd::cli

#include "base/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

std::string Pid(int pid) { return pid == 0 ? "-" : absl::StrCat(pid); }

/// Abseil prints no unit for 0.
std::string FormatSeconds(int64_t seconds) {
  return seconds == 0 ? "0s" : absl::FormatDuration(absl::Seconds(seconds));
}

std::string Progress(const v1::RankStatus& rank) {
  std::vector<std::string> lanes;
  for (int index = 0; index < rank.lanes_size(); ++index) {
    const v1::LaneStatus& lane = rank.lanes(index);
    if (lane.operation() == v1::OPERATION_UNSPECIFIED) continue;
    lanes.push_back(absl::StrFormat(
        "lane %d: %s %d%s", index, Word(v1::Operation_Name(lane.operation()), "OPERATION_"),
        lane.sequence(),
        lane.has_waiting_for() ? absl::StrCat(", waits for rank ", lane.waiting_for()) : ""));
  }
  return lanes.empty() ? "-" : absl::StrJoin(lanes, "; ");
}

std::vector<std::string> Row(const v1::RankStatus& rank) {
  const std::string state =
      absl::StrCat(Word(v1::RankState_Name(rank.state()), "RANK_STATE_"),
                   rank.has_stopped_ms() ? ", stopped" : "",
                   rank.masked().empty() ? "" : ", masked", rank.slow() ? ", slow" : "");
  // Of a rank on another node, the daemon knows only the worker and its progress.
  if (rank.device().empty()) {
    return {absl::StrCat(rank.rank()),
            state,
            Pid(rank.worker_pid()),
            "-",
            "-",
            "-",
            "-",
            "-",
            "-",
            "-",
            Progress(rank)};
  }
  return {absl::StrCat(rank.rank()),
          state,
          Pid(rank.worker_pid()),
          Pid(rank.engine_pid()),
          Printable(rank.device()),
          Word(v1::Placement_Name(rank.placement()), "PLACEMENT_"),
          Word(v1::Entry_Name(rank.entry()), "ENTRY_"),
          absl::StrCat(rank.sms()),
          FormatBytes(rank.heap_used_bytes()),
          FormatBytes(rank.registered_bytes()),
          Progress(rank)};
}

std::string FormatNodes(const v1::GroupStatus& group) {
  if (group.nodes_size() < 2) return "";
  std::string text = absl::StrFormat("  transport %s: %s\n", Printable(group.transport()),
                                     PrintableMessage(group.transport_reason()));
  for (const v1::NodeStatus& node : group.nodes()) {
    absl::StrAppendFormat(
        &text, "  node %s at %s: ranks %d to %d%s%s%s\n", Printable(node.name()),
        Printable(node.address()), node.first_rank(), node.first_rank() + node.ranks() - 1,
        node.local() ? " (this one)" : "",
        node.unreachable().empty() ? "" : "; UNREACHABLE: ", PrintableMessage(node.unreachable()));
  }
  return text;
}

/// What does not fit the table.
std::string FormatRemarks(const v1::GroupStatus& group) {
  std::string text;
  const auto add = [&](const std::string& about, const std::string& remark) {
    if (!remark.empty()) absl::StrAppend(&text, "  ", about, ": ", PrintableMessage(remark), "\n");
  };
  for (const v1::RankStatus& rank : group.ranks()) {
    add(absl::StrCat("link of rank ", rank.rank()), rank.link());
  }
  for (const v1::RankStatus& rank : group.ranks()) {
    add(absl::StrCat("rank ", rank.rank(), " is masked"), rank.masked());
    add(absl::StrCat("last failure on rank ", rank.rank()), rank.last_failure().message());
  }
  add("BROKEN", group.broken());
  if (const v1::GroupEvents& e = group.events(); e.ByteSizeLong() != 0) {
    add("so far", absl::StrFormat("masks %d, resets %d, replacements %d, engine restarts %d, "
                                  "timeouts %d, link errors %d",
                                  e.masks(), e.resets(), e.replacements(), e.engine_restarts(),
                                  e.timeouts(), e.link_errors()));
  }
  return text;
}

std::string Format(const v1::GroupStatus& group) {
  std::vector<std::vector<std::string>> rows = {{"RANK", "STATE", "WORKER", "ENGINE", "DEVICE",
                                                 "PLACEMENT", "ENTRY", "SMS", "HEAP", "REGISTERED",
                                                 "LAST OPERATION"}};
  for (const v1::RankStatus& rank : group.ranks()) rows.push_back(Row(rank));
  const v1::WindowLayout& layout = group.layout();
  return absl::StrFormat(
      "\ngroup \"%s\": %s, ranks %d, window %s, slot %s, heap %s, policy %s\n%s%s%s",
      Printable(group.name()), Word(v1::Backend_Name(group.backend()), "BACKEND_"), layout.ranks(),
      FormatBytes(layout.window_bytes()), FormatBytes(layout.slot_bytes()),
      FormatBytes(layout.heap_bytes()), layout.policy() == v1::POLICY_MASK ? "mask" : "fail",
      FormatNodes(group), FormatTable(rows, "  "), FormatRemarks(group));
}

std::string Format(const v1::StatusResponse& daemon, const std::string& socket) {
  std::string text =
      absl::StrFormat("expertd %s at %s: pid %d, up %s%s\n", Printable(daemon.version()),
                      Printable(socket), daemon.pid(), FormatSeconds(daemon.uptime_ms() / 1000),
                      daemon.draining() ? ", DRAINING" : "");
  if (!daemon.peer_address().empty()) {
    absl::StrAppendFormat(&text, "node %s, with its peer service at %s\n", Printable(daemon.node()),
                          Printable(daemon.peer_address()));
  }
  if (!daemon.metrics_address().empty()) {
    absl::StrAppendFormat(&text, "metrics at http://%s/metrics\n",
                          Printable(daemon.metrics_address()));
  }
  if (!daemon.reload_error().empty()) {
    absl::StrAppend(&text, "the last reload was refused: ", PrintableMessage(daemon.reload_error()),
                    "\n");
  }
  for (const v1::GroupStatus& group : daemon.groups()) text += Format(group);
  return daemon.groups().empty() ? text + "no groups\n" : text;
}

}  // namespace

Result RunStatus(const AdminClient& daemon, const AdminOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, daemon.Status(options.group));
  EXPERTD_RETURN_IF_ERROR(Show(options.json, status, Format(status, daemon.socket())));
  return Outcome::kWell;
}

}  // namespace expertd::cli

#include "cli/status.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "cli/admin_client.h"
#include "cli/json.h"
#include "cli/text.h"

namespace expertd::cli {
namespace {

/// "RANK_STATE_ENGINE_LOST" becomes "engine lost".
std::string Word(const std::string& enumerator, absl::string_view prefix) {
  std::string word = absl::AsciiStrToLower(absl::StripPrefix(enumerator, prefix));
  std::ranges::replace(word, '_', ' ');
  return word == "unspecified" ? "-" : word;
}

std::string Pid(int pid) { return pid == 0 ? "-" : absl::StrCat(pid); }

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
  const std::string state = Word(v1::RankState_Name(rank.state()), "RANK_STATE_");
  if (rank.state() == v1::RANK_STATE_MISSING) return {absl::StrCat(rank.rank()), state};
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

std::string Format(const v1::GroupStatus& group) {
  std::vector<std::vector<std::string>> rows = {{"RANK", "STATE", "WORKER", "ENGINE", "DEVICE",
                                                 "PLACEMENT", "ENTRY", "SMS", "HEAP", "REGISTERED",
                                                 "LAST OPERATION"}};
  std::string failures;
  for (const v1::RankStatus& rank : group.ranks()) {
    rows.push_back(Row(rank));
    if (!rank.has_last_failure()) continue;
    absl::StrAppendFormat(&failures, "  last failure on rank %d: %s\n", rank.rank(),
                          Printable(rank.last_failure().message()));
  }
  const v1::WindowLayout& layout = group.layout();
  return absl::StrFormat("\ngroup \"%s\": %s, ranks %d, window %s, slot %s, heap %s\n%s%s",
                         Printable(group.name()),
                         Word(v1::Backend_Name(group.backend()), "BACKEND_"), layout.ranks(),
                         FormatBytes(layout.window_bytes()), FormatBytes(layout.slot_bytes()),
                         FormatBytes(layout.heap_bytes()), FormatTable(rows, "  "), failures);
}

std::string Format(const v1::StatusResponse& daemon, const std::string& socket) {
  std::string text = absl::StrFormat(
      "expertd %s at %s: pid %d, up %s\n", Printable(daemon.version()), Printable(socket),
      daemon.pid(), absl::FormatDuration(absl::Seconds(daemon.uptime_ms() / 1000)));
  for (const v1::GroupStatus& group : daemon.groups()) text += Format(group);
  return daemon.groups().empty() ? text + "no groups\n" : text;
}

}  // namespace

absl::Status RunStatus(const StatusOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const AdminClient client, AdminClient::Open(options.socket));
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse daemon, client.Status());
  EXPERTD_ASSIGN_OR_RETURN(const std::string text,
                           options.json ? ToJsonLine(daemon) : Format(daemon, client.socket()));
  std::cout << text;
  return absl::OkStatus();
}

}  // namespace expertd::cli

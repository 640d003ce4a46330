#include "daemon/supervisor/joining/transport_choice.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/common/log.h"
#include "daemon/transport/kinds.h"

namespace expertd {
namespace {

/// Names the first rank that cannot use the transport, and why. Empty if all can.
std::string FindObstacle(const TransportKind& kind, std::span<const v1::Enrolment> claims) {
  for (const v1::Enrolment& claim : claims) {
    const auto probe = std::ranges::find(claim.probes(), kind.name, &v1::Probe::transport);
    std::string why;
    if (kind.needs_daemon_placement && claim.join().placement() == v1::PLACEMENT_INLINE) {
      why = "it needs the daemon placement, and the worker asks for inline";
    } else if (kind.needs_daemon_placement && claim.join().transport() == "auto" &&
               claim.join().placement() != v1::PLACEMENT_DAEMON) {
      why = "it needs the daemon placement, which is slow without MPS and was not asked for";
    } else if (probe == claim.probes().end()) {
      why = "its build of expertd lacks it";
    } else if (!probe->works()) {
      why = probe->detail();
    } else {
      continue;
    }
    return absl::StrFormat("rank %d (node %s) cannot use %s: %s", claim.join().rank(),
                           claim.site().name(), std::string(kind.name), why);
  }
  return "";
}

}  // namespace

absl::Status CheckTransportName(const char* what, const std::string& name) {
  if (name == "auto" || FindTransport(name) != nullptr) return absl::OkStatus();
  std::string names = "auto";
  for (const TransportKind& kind : TransportKinds()) names.append(", ").append(kind.name);
  return absl::InvalidArgumentError(absl::StrFormat("%s is %s, but this build of expertd has: %s",
                                                    what, Quoted(name.substr(0, 64)), names));
}

absl::Status ChooseTransport(std::span<const v1::Enrolment> claims, v1::Table& table) {
  const std::string& wanted = claims[0].join().transport();
  std::vector<const TransportKind*> kinds;
  for (const TransportKind& kind : TransportKinds()) {
    if (wanted == "auto" ? kind.preference > 0 : wanted == kind.name) kinds.push_back(&kind);
  }
  std::ranges::sort(kinds, std::greater(), &TransportKind::preference);

  std::vector<std::string> obstacles;
  for (const TransportKind* kind : kinds) {
    if (std::string obstacle = FindObstacle(*kind, claims); !obstacle.empty()) {
      obstacles.push_back(std::move(obstacle));
      continue;
    }
    obstacles.insert(obstacles.begin(),
                     wanted == "auto" ? "it is the best that all ranks have" : "it was asked for");
    table.set_transport(std::string(kind->name));
    table.set_transport_reason(absl::StrJoin(obstacles, "; "));
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat("no transport serves all the ranks of group ",
                                                    Quoted(claims[0].join().group()), ": ",
                                                    absl::StrJoin(obstacles, "; ")));
}

}  // namespace expertd

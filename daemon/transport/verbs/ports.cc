#include "daemon/transport/verbs/ports.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/transport/options.h"
#include "daemon/transport/topology.h"

namespace expertd::verbs {
namespace {

std::string Text(const GidBytes& gid) {
  char text[INET6_ADDRSTRLEN] = "";
  inet_ntop(AF_INET6, gid.data(), text, sizeof text);
  return text;
}

bool IsHost(const Gid& gid, const std::string& host) {
  const std::string text = Text(gid.bytes);
  return text == host || text == "::ffff:" + host || "[" + text + "]" == host;
}

/// How likely other nodes are to reach the address.
int Merit(const Gid& gid, const std::string& host) {
  const std::string text = Text(gid.bytes);
  if (text.starts_with("fe80:") || text.starts_with("::ffff:169.254.")) return 0;
  if (IsHost(gid, host)) return 3;
  return text.starts_with("::ffff:") ? 2 : 1;
}

/// `index` is -1 unless the operator has named one.
const Gid* ChooseGid(const Port& port, int index, const std::string& host) {
  const Gid* best = nullptr;
  for (const Gid& gid : port.gids) {
    if (index >= 0 ? gid.index != index : port.ethernet && !gid.roce_v2) continue;
    if (best == nullptr || (port.ethernet && Merit(gid, host) > Merit(*best, host))) best = &gid;
  }
  return best;
}

const Route& Nearest(std::vector<Route>& routes, const Whereabouts& whereabouts) {
  const auto has_host = [&](const Route& route) { return IsHost(route.gid, whereabouts.host); };
  const auto own = std::ranges::find_if(routes, has_host);
  if (whereabouts.gpu.empty() && own != routes.end()) return *own;
  // A port that is up but was never given an address leads nowhere.
  const auto unaddressed = [](const Route& route) {
    return route.port.ethernet && Merit(route.gid, "") == 0;
  };
  if (!std::ranges::all_of(routes, unaddressed)) std::erase_if(routes, unaddressed);
  std::vector<std::string> devices;
  for (const Route& route : routes) devices.push_back(route.port.device);
  return routes[NearestNic(devices, whereabouts.gpu, whereabouts.turn)];
}

struct Numbers {
  int port;
  int gid_index;
  int service_level;
  int traffic_class;
};

absl::StatusOr<Numbers> ReadNumbers(const TransportOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const int port, NumberOption(options, "verbs-port", 0, 1, 255));
  EXPERTD_ASSIGN_OR_RETURN(const int index, NumberOption(options, "verbs-gid-index", -1, 0, 255));
  EXPERTD_ASSIGN_OR_RETURN(const int level, NumberOption(options, "verbs-service-level", 0, 0, 15));
  EXPERTD_ASSIGN_OR_RETURN(const int mark, NumberOption(options, "verbs-traffic-class", 0, 0, 255));
  return Numbers{port, index, level, mark};
}

}  // namespace

std::string Route::name() const {
  const std::string address = port.ethernet
                                  ? absl::StrCat(gid.roce_v2 ? "RoCE v2" : "RoCE v1", ", GID ",
                                                 gid.index, ", ", Text(gid.bytes))
                                  : absl::StrCat("InfiniBand, LID ", port.lid);
  return absl::StrCat(port.nic, " port ", port.number, " (", address, ")");
}

absl::StatusOr<Route> ChooseRoute(std::span<const Port> ports, const TransportOptions& options,
                                  const Whereabouts& whereabouts) {
  const std::string named = TextOption(options, "verbs-device");
  const std::vector<std::string> nics = absl::StrSplit(named, ',', absl::SkipEmpty());
  EXPERTD_ASSIGN_OR_RETURN(const Numbers numbers, ReadNumbers(options));
  const auto [number, index, level, mark] = numbers;
  if (ports.empty()) return absl::FailedPreconditionError("there is no InfiniBand or RoCE NIC");

  std::vector<Route> routes;
  std::vector<std::string> reasons;
  for (const Port& port : ports) {
    const Gid* gid = ChooseGid(port, index, whereabouts.host);
    std::string reason;
    if (!nics.empty() && std::ranges::count(nics, port.nic) == 0) {
      reason = absl::StrCat("is not in --verbs-device ", absl::CEscape(named));
    } else if (number != 0 && port.number != number) {
      reason = absl::StrCat("is not --verbs-port ", number);
    } else if (!port.active) {
      reason = "is down";
    } else if (gid == nullptr) {
      reason = index < 0 ? "has no RoCE v2 GID" : absl::StrCat("has no GID ", index);
    } else {
      routes.push_back({port, *gid, level, mark});
    }
    reasons.push_back(absl::StrCat(port.nic, " port ", port.number, " ", reason));
  }
  if (!routes.empty()) return Nearest(routes, whereabouts);
  return absl::FailedPreconditionError("no RDMA port works: " + absl::StrJoin(reasons, "; "));
}

std::vector<std::pair<std::string_view, std::string_view>> RouteOptions() {
  return {{"verbs-device", "The RDMA NICs to choose from, with commas between (default: all)"},
          {"verbs-port", "The NIC's port (default: one that is up)"},
          {"verbs-gid-index", "The port's GID (default: its best RoCE v2 address)"},
          {"verbs-service-level", "The service level, 0 (default) to 15"},
          {"verbs-traffic-class", "The traffic class (DSCP times 4), 0 (default) to 255"}};
}

absl::Status CheckRouteOptions(const TransportOptions& options) {
  return ReadNumbers(options).status();
}

}  // namespace expertd::verbs

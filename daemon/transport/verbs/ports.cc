#include "daemon/transport/verbs/ports.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/transport/common/options.h"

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
  if (IsHost(gid, host)) return 5;
  return (gid.ours ? 3 : 1) + (text.starts_with("::ffff:") ? 1 : 0);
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

/// Drops the ports that are not on the RDMA fabric, such as a host's front-end network.
void KeepFabric(std::vector<Route>& routes) {
  // A port that is up but was never given an address leads nowhere.
  const auto unaddressed = [](const Route& route) {
    return route.port.ethernet && Merit(route.gid, "") == 0;
  };
  if (!std::ranges::all_of(routes, unaddressed)) std::erase_if(routes, unaddressed);

  // The fabric is the link layer with more bandwidth in all.
  double lead_of_ethernet = 0;
  for (const Route& route : routes) {
    lead_of_ethernet += Max(route.port.rate, 1.0) * (route.port.ethernet ? 1 : -1);
  }
  std::erase_if(routes,
                [&](const Route& route) { return route.port.ethernet != (lead_of_ethernet > 0); });

  // Keep ports at half the top rate: a near one still beats a faster one across the host's PCIe.
  double top = 0;
  for (const Route& route : routes) top = Max(top, route.port.rate);
  std::erase_if(routes, [&](const Route& route) { return route.port.rate < top / 2; });
}

std::vector<Route> Nearest(std::vector<Route> routes, const Whereabouts& whereabouts, int count) {
  const auto has_host = [&](const Route& route) { return IsHost(route.gid, whereabouts.host); };
  const auto own = std::ranges::find_if(routes, has_host);
  if (whereabouts.gpu.empty() && count <= 1 && own != routes.end()) return {*own};
  KeepFabric(routes);
  std::vector<NicPlace> places;
  for (const Route& route : routes) places.push_back({route.port.device, route.port.rate});
  std::vector<Route> nearest;
  for (const size_t index : NearestNics(places, whereabouts, count)) {
    nearest.push_back(routes[index]);
  }
  return nearest;
}

/// Where a setting is not given, `gid_index` is -1 and the others are 0.
struct Numbers {
  int nics;
  int port;
  int gid_index;
  int service_level;
  int traffic_class;
  int pkey_index;
  int timeout_exponent;
};

struct NumberSetting {
  int Numbers::*field;
  const char* option;
  int least;
  int most;
  const char* variable = "";
  /// NCCL ignores the variable on InfiniBand, so clusters have it set to anything there.
  bool only_roce = false;
};

constexpr NumberSetting kNumberSettings[] = {
    {&Numbers::nics, "verbs-nics", 1, kMaxStripes},
    {&Numbers::port, "verbs-port", 1, 255},
    {&Numbers::gid_index, "verbs-gid-index", 0, 255, "NCCL_IB_GID_INDEX", true},
    {&Numbers::service_level, "verbs-service-level", 0, 15, "NCCL_IB_SL"},
    {&Numbers::traffic_class, "verbs-traffic-class", 0, 255, "NCCL_IB_TC", true},
    {&Numbers::pkey_index, "verbs-pkey-index", 0, 65535, "NCCL_IB_PKEY"},
    {&Numbers::timeout_exponent, "verbs-timeout", 1, 31}};

absl::StatusOr<Numbers> ReadNumbers(const TransportOptions& options, const NcclSettings& nccl,
                                    bool ethernet) {
  Numbers numbers{.gid_index = -1};
  for (const auto& [field, option, least, most, variable, only_roce] : kNumberSettings) {
    int& value = numbers.*field;
    const std::string text = TextOption(nccl, variable);
    if (!text.empty() && text != "-1" && (ethernet || !only_roce) &&
        TextOption(options, option).empty()) {
      char* end = nullptr;
      const int64_t given = std::strtoll(text.c_str(), &end, 0);
      if (*end != '\0' || given < least || given > most) {
        return absl::FailedPreconditionError(absl::StrCat(variable, " is \"", absl::CEscape(text),
                                                          "\", not a number from ", least, " to ",
                                                          most, "; mend it, or give --", option));
      }
      value = static_cast<int>(given);
    }
    EXPERTD_ASSIGN_OR_RETURN(value, NumberOption(options, option, value, least, most));
  }
  return numbers;
}

}  // namespace

std::string Route::name() const {
  const std::string address = port.ethernet
                                  ? absl::StrCat(gid.roce_v2 ? "RoCE v2" : "RoCE v1", ", GID ",
                                                 gid.index, ", ", Text(gid.bytes))
                                  : absl::StrCat("InfiniBand, LID ", port.lid);
  return absl::StrCat(port.nic, " port ", port.number, " (", address, ")");
}

absl::StatusOr<std::vector<Route>> ChooseRoutes(std::span<const Port> ports,
                                                const TransportOptions& options,
                                                const Whereabouts& whereabouts,
                                                const NcclSettings& nccl) {
  const std::string devices = TextOption(options, "verbs-device");
  const NamedNics named(devices, whereabouts);
  const std::string hca_list = devices.empty() ? TextOption(nccl, "NCCL_IB_HCA") : "";
  EXPERTD_ASSIGN_OR_RETURN(const Numbers asked, ReadNumbers(options, {}, true));
  if (ports.empty()) return absl::FailedPreconditionError("there is no InfiniBand or RoCE NIC");

  std::vector<Route> routes;
  std::vector<std::string> reasons;
  for (const Port& port : ports) {
    EXPERTD_ASSIGN_OR_RETURN(const Numbers numbers, ReadNumbers(options, nccl, port.ethernet));
    const int index = numbers.gid_index;
    const Gid* gid = ChooseGid(port, index, whereabouts.host);
    std::string reason;
    if (!named.Admits(port.nic)) {
      reason = absl::StrCat("is not in --verbs-device ", absl::CEscape(devices));
    } else if (!HcaListAdmits(hca_list, port.nic, port.number)) {
      reason = absl::StrCat("is ruled out by NCCL_IB_HCA=", absl::CEscape(hca_list));
    } else if (asked.port != 0 && port.number != asked.port) {
      reason = absl::StrCat("is not --verbs-port ", asked.port);
    } else if (!port.active) {
      reason = "is down";
    } else if (gid == nullptr) {
      reason = index < 0 ? "has no RoCE v2 GID" : absl::StrCat("has no GID ", index);
      if (index != asked.gid_index) reason += ", which NCCL_IB_GID_INDEX names";
    } else {
      routes.push_back({port, *gid, numbers.service_level, numbers.traffic_class,
                        numbers.pkey_index, numbers.timeout_exponent});
    }
    reasons.push_back(absl::StrCat(port.nic, " port ", port.number, " ", reason));
  }
  if (routes.empty()) {
    return absl::FailedPreconditionError("no RDMA port works: " + absl::StrJoin(reasons, "; "));
  }
  if (!named.own) return Nearest(std::move(routes), whereabouts, asked.nics);
  std::ranges::sort(routes, {}, [&](const Route& route) {
    return std::pair(std::ranges::find(named.names, route.port.nic), route.port.number);
  });
  return routes;
}

std::vector<std::pair<std::string_view, std::string_view>> RouteOptions() {
  return {{"verbs-device",
           "The RDMA NICs to choose from, as a,b; or those of each GPU, as a,b/c,d (default: "
           "$NCCL_IB_HCA, else all)"},
          {"verbs-nics", "How many NICs a rank uses, 1 to 8 (default: its GPU's share, up to 4)"},
          {"verbs-port", "The NIC's port (default: those that are up)"},
          {"verbs-gid-index",
           "The port's GID (default: $NCCL_IB_GID_INDEX, else its best RoCE v2 address)"},
          {"verbs-service-level", "The service level, 0 to 15 (default: $NCCL_IB_SL, else 0)"},
          {"verbs-traffic-class",
           "The traffic class (DSCP times 4), 0 to 255 (default: $NCCL_IB_TC, else 0)"},
          {"verbs-pkey-index", "The partition's index (default: $NCCL_IB_PKEY, else 0)"},
          {"verbs-timeout",
           "A packet is sent again after 4 us times 2 to this power (default: 16 to 20, by the "
           "group's timeout)"}};
}

absl::Status CheckRouteOptions(const TransportOptions& options) {
  return ReadNumbers(options, {}, true).status();
}

}  // namespace expertd::verbs

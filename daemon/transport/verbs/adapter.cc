#include "daemon/transport/verbs/adapter.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "absl/strings/str_cat.h"

namespace expertd::verbs {
namespace {

struct Found {
  Owned<ibv_context> context;
  ibv_device_attr limits;
};

/// The addresses of this network namespace, as RoCE spells them.
std::vector<GidBytes> OwnGids() {
  std::vector<GidBytes> gids;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return gids;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    const int family = one->ifa_addr == nullptr ? AF_UNSPEC : one->ifa_addr->sa_family;
    if (family == AF_INET6) {
      const auto& address = *reinterpret_cast<const sockaddr_in6*>(one->ifa_addr);
      gids.push_back(std::bit_cast<GidBytes>(address.sin6_addr));
    } else if (family == AF_INET) {
      const auto& address = *reinterpret_cast<const sockaddr_in*>(one->ifa_addr);
      gids.push_back(std::bit_cast<GidBytes>(
          std::array<uint32_t, 4>{0, 0, htonl(0xffff), address.sin_addr.s_addr}));
    }
  }
  return gids;
}

/// From sysfs, since ibv_port_attr of older headers has no room for the newest speeds.
double Rate(const ibv_device& device, int port) {
  double rate = 0;
  std::ifstream(absl::StrCat(device.ibdev_path, "/ports/", port, "/rate")) >> rate;
  return rate;
}

void AddPorts(const Library& library, const Found& nic, std::span<const GidBytes> own,
              std::vector<Port>& ports) {
  const ibv_device& device = *nic.context->device;
  const size_t first = ports.size();
  size_t gid_count = 0;
  for (int number = 1; number <= nic.limits.phys_port_cnt; ++number) {
    ibv_port_attr port{};
    if (library.query_port(nic.context.get(), number, &port) != 0) continue;
    gid_count += port.gid_tbl_len;
    ports.push_back({.nic = device.name,
                     .device = absl::StrCat(device.ibdev_path, "/device"),
                     .number = number,
                     .active = port.state == IBV_PORT_ACTIVE,
                     .ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET,
                     .lid = port.lid,
                     .mtu = static_cast<uint8_t>(port.active_mtu),
                     .rate = Rate(device, number),
                     .needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0});
  }
  std::vector<ibv_gid_entry> gids(gid_count);
  const ssize_t valid = library.query_gid_table(nic.context.get(), gids.data(), gids.size(), 0,
                                                sizeof(ibv_gid_entry));
  for (const ibv_gid_entry& gid : std::span(gids).first(Max<ssize_t>(valid, 0))) {
    for (Port& port : std::span(ports).subspan(first)) {
      if (port.number != static_cast<int>(gid.port_num)) continue;
      const auto bytes = std::bit_cast<GidBytes>(gid.gid);
      port.gids.push_back({static_cast<int>(gid.gid_index), bytes,
                           gid.gid_type == IBV_GID_TYPE_ROCE_V2,
                           std::ranges::count(own, bytes) != 0});
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<Adapter>> Adapter::Open(const TransportOptions& options,
                                                   const Whereabouts& whereabouts) {
  EXPERTD_ASSIGN_OR_RETURN(const Library* library, Library::Load());
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(library->get_device_list(&count),
                                                                  library->free_device_list);
  std::map<std::string, Found> nics;
  absl::Status refusal;
  for (ibv_device* device : std::span(list.get(), list ? count : 0)) {
    // Skip iWARP, which connects only through a connection manager, and EFA, which has no RC.
    if (device->transport_type != IBV_TRANSPORT_IB) continue;
    const auto context = Own(library->open_device(device), library->close_device, "open a NIC");
    refusal.Update(context.status());
    if (ibv_device_attr limits{};
        context.ok() && library->query_device(context->get(), &limits) == 0) {
      nics[device->name] = {*context, limits};
    }
  }
  if (nics.empty()) EXPERTD_RETURN_IF_ERROR(refusal);
  std::vector<Port> ports;
  const std::vector<GidBytes> own = OwnGids();
  for (const auto& [name, nic] : nics) AddPorts(*library, nic, own, ports);

  EXPERTD_ASSIGN_OR_RETURN(std::vector<Route> routes,
                           ChooseRoutes(ports, options, whereabouts, ReadNcclSettings()));
  std::vector<Adapter> adapters;
  for (Route& route : routes) {
    const Found& nic = nics[route.port.nic];
    if (fcntl(nic.context->async_fd, F_SETFL, O_NONBLOCK) != 0) return LastError("watch a NIC");
    EXPERTD_ASSIGN_OR_RETURN(auto domain, Own(library->alloc_pd(nic.context.get()),
                                              library->dealloc_pd, "make a protection domain"));
    adapters.push_back({library, std::move(route), nic.limits, nic.context, std::move(domain)});
  }
  return adapters;
}

std::vector<std::string> Adapter::TakeEvents() const {
  constexpr std::array kOfPort = {IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_LID_CHANGE,
                                  IBV_EVENT_PKEY_CHANGE};
  constexpr std::array kFatal = {IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR,
                                 IBV_EVENT_SRQ_ERR,      IBV_EVENT_QP_FATAL,
                                 IBV_EVENT_QP_REQ_ERR,   IBV_EVENT_QP_ACCESS_ERR};
  std::vector<std::string> events;
  for (ibv_async_event event; library->get_async_event(context.get(), &event) == 0;) {
    const ibv_event_type type = event.event_type;
    if (std::ranges::count(kOfPort, type) != 0) {
      // Name the port: a NIC's ports share its context, so the event may be for another port.
      events.push_back(
          absl::StrCat(library->event_type_str(type), " (port ", event.element.port_num, ")"));
    } else if (std::ranges::count(kFatal, type) != 0) {
      events.emplace_back(library->event_type_str(type));
    }
    library->ack_async_event(&event);
  }
  return events;
}

}  // namespace expertd::verbs

#include "daemon/transport/fabric/provider.h"

#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "daemon/transport/common/options.h"
#include "daemon/transport/common/own_address.h"
#include "daemon/transport/fabric/later.h"

namespace expertd::fabric {
namespace {

bool UsesSockets(const std::string& provider) {
  return provider.starts_with("tcp") || provider.starts_with("net") || provider == "sockets";
}

Info Hints(const Library& library, const std::string& provider, bool gpu) {
  Info hints(library.dupinfo(nullptr), library.freeinfo);
  hints->caps =
      FI_RMA | FI_WRITE | FI_REMOTE_WRITE | FI_MSG | FI_SEND | FI_RECV | (gpu ? FI_HMEM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                FI_MR_ENDPOINT | FI_MR_HMEM;
  hints->fabric_attr->prov_name = strdup(provider.c_str());
  return hints;
}

/// Lists the provider's NICs that `named` admits. If `host` is not empty, it lists only the NIC
/// with that address.
std::vector<Provider> List(const Library& library, const std::string& provider, bool gpu,
                           const NamedNics& named, const std::string& host) {
  fi_info* first = nullptr;
  library.getinfo(Min(library.version(), kInterface), host.empty() ? nullptr : host.c_str(),
                  host.empty() ? nullptr : "0", host.empty() ? 0 : FI_SOURCE,
                  Hints(library, provider, gpu).get(), &first);
  const Info list(first, library.freeinfo);
  std::vector<Provider> found;
  for (fi_info* info = first; info != nullptr; info = info->next) {
    const Provider next{&library, Info(list, info)};
    const auto same = [&](const Provider& other) { return other.name() == next.name(); };
    if (!named.Admits(std::string(absl::NullSafeStringView(info->domain_attr->name)))) continue;
    // Later entries are other layers over the same provider, or other addresses of a NIC.
    if (!found.empty() && next.protocol() != found[0].protocol()) continue;
    if (std::ranges::none_of(found, same)) found.push_back(next);
  }
  return found;
}

std::vector<Provider> Nearest(std::vector<Provider> found, const NamedNics& named,
                              const Whereabouts& whereabouts, int count) {
  if (named.own) {
    std::ranges::sort(found, {}, [&](const Provider& provider) {
      return std::ranges::find(named.names, provider.info->domain_attr->name);
    });
    found.resize(Min<size_t>(found.size(), kMaxStripes));
    return found;
  }
  if (found[0].uses_sockets()) return {found[0]};
  std::vector<NicPlace> places;
  for (const Provider& provider : found) places.push_back({provider.device()});
  std::vector<Provider> nearest;
  for (const size_t index : NearestNics(places, whereabouts, count)) {
    nearest.push_back(found[index]);
  }
  return nearest;
}

}  // namespace

absl::StatusOr<int> Provider::NicCount(const TransportOptions& options) {
  return NumberOption(options, "fabric-nics", 0, 1, kMaxStripes);
}

absl::StatusOr<std::vector<Provider>> Provider::Choose(const TransportOptions& options,
                                                       const NicAccess& access,
                                                       const Whereabouts& whereabouts,
                                                       std::span<const std::string> others) {
  EXPERTD_ASSIGN_OR_RETURN(const int count, NicCount(options));
  EXPERTD_ASSIGN_OR_RETURN(const Library* library, Library::Load());
  const std::string asked = TextOption(options, "fabric-provider");
  const std::string domain = TextOption(options, "fabric-domain");
  const NamedNics named(domain, whereabouts);
  const std::vector<std::string> names =
      asked.empty() ? std::vector<std::string>{"efa", "cxi", "tcp"} : std::vector{asked};
  std::string address;
  for (const std::string& name : names) {
    if (UsesSockets(name) && domain.empty()) {
      const absl::string_view host = absl::StripPrefix(whereabouts.host, "[");
      address = OwnAddress(std::string(absl::StripSuffix(host, "]")), others);
    }
    std::vector<Provider> found;
    if (access.gpu >= 0 && access.direct && !UsesSockets(name)) {
      found = List(*library, name, true, named, "");
    }
    if (found.empty()) found = List(*library, name, false, named, address);
    if (!found.empty()) return Nearest(std::move(found), named, whereabouts, count);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("libfabric has no provider ", absl::CEscape(absl::StrJoin(names, " or ")),
                   " with remote writes", domain.empty() ? "" : " on ", absl::CEscape(domain),
                   address.empty() ? "" : " at the address ", absl::CEscape(address),
                   "; see fi_info, --fabric-provider and --fabric-domain"));
}

std::string Provider::protocol() const {
  const fi_fabric_attr& fabric = *info->fabric_attr;
  return absl::NullSafeStringView(fabric.name) == "efa-direct" ? fabric.name : fabric.prov_name;
}

bool Provider::uses_sockets() const { return UsesSockets(protocol()); }

std::string Provider::name() const {
  const std::string provider = protocol();
  const char* domain = info->domain_attr->name;
  return absl::StrCat(provider.substr(0, provider.find(';')), " on ", domain ? domain : "any NIC");
}

std::string Provider::device() const {
  const fi_bus_attr* bus = info->nic != nullptr ? info->nic->bus_attr : nullptr;
  if (bus != nullptr && bus->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = bus->attr.pci;
    return PciDevice(absl::StrFormat("%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id,
                                     pci.function_id));
  }
  const char* domain = info->domain_attr->name;
  return domain == nullptr ? "" : absl::StrCat("/sys/class/net/", domain, "/device");
}

}  // namespace expertd::fabric

#include "tests/transport/network.h"

#include <algorithm>

#include "daemon/transport/fabric/fabric.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/verbs/verbs.h"

namespace expertd::test {

std::vector<Way> Ways() {
  // The two working devices of scripts/soft-roce.
  const TransportOptions one = {{"verbs-device", "rxe1"}};
  const TransportOptions other = {{"verbs-device", "rxe2"}};
  const TransportOptions tuned = {{"verbs-device", "rxe2"},
                                  {"verbs-threads", "2"},
                                  {"verbs-service-level", "3"},
                                  {"verbs-traffic-class", "106"}};
  const TransportOptions bounce = {{"fabric-memory", "bounce"}};
  return {
      {"fabric", "fabric"},
      {"fabric_gpu", "fabric", {{}}, false, true},
      {"fabric_mixed", "fabric", {bounce, {{"fabric-threads", "4"}}, {{"fabric-threads", "2"}}}},
      {"fabric_tags_by_message", "fabric", {{{"fabric-tags", "message"}}}},
      {"fabric_reordered", "fabric", {{}}, true},
      {"fabric_reordered_gpu", "fabric", {{}}, true, true},
      {"rdma_verbs", "verbs", {one, tuned}},
      {"rdma_verbs_gpu", "verbs", {one, other}, false, true},
      // This provider wants local descriptors, addresses for offsets, and keys of its own.
      {"rdma_fabric", "fabric", {{{"fabric-provider", "verbs"}, {"fabric-domain", "rxe1"}}}},
  };
}

Way WayNamed(std::string_view name) {
  const std::vector<Way> ways = Ways();
  return *std::ranges::find(ways, name, &Way::name);
}

bool HasSoftRoce() { return access("/sys/class/infiniband/rxe2", F_OK) == 0; }

Network::Network(Way way, NicAccess access) : way(std::move(way)), gpu(std::move(access)) {
  mischief.reorders = this->way.reorders;
}

TransportContext Network::Adapt(const TransportContext& context) {
  return {way.gpu ? gpu : context.backend,
          context.view,
          context.board,
          context.window_fd,
          way.options[context.view.rank % way.options.size()],
          context.host,
          context.on_link_error};
}

Opener Network::opener() {
  if (way.reorders) return unruly_opener();
  return [this](const TransportContext& context) {
    return FindTransport(way.kind)->open(Adapt(context));
  };
}

Opener Network::unruly_opener() {
  return [this](const TransportContext& plain) -> absl::StatusOr<std::unique_ptr<Transport>> {
    const TransportContext context = Adapt(plain);
    EXPERTD_ASSIGN_OR_RETURN(const auto settings, proxy::Settings::From(context.options, way.kind));
    EXPERTD_ASSIGN_OR_RETURN(auto nic, (way.kind == "verbs" ? verbs::OpenNic : fabric::OpenNic)(
                                           context, settings.threads));
    return proxy::Open(context, settings,
                       MakeUnruly(std::move(nic), settings.threads, mischief, context.view.rank));
  };
}

}  // namespace expertd::test

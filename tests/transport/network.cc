#include "tests/transport/network.h"

#include <dlfcn.h>

#include <algorithm>

#include "daemon/transport/fabric/fabric.h"
#include "daemon/transport/kinds.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/verbs/verbs.h"

namespace expertd::test {

std::vector<Way> Ways() {
  // Two devices on one cable of scripts/soft-roce.
  const TransportOptions one = {{"verbs-device", "rxe1"}, {"verbs-queue-pairs", "2"}};
  const TransportOptions other = {{"verbs-device", "rxe2"}};
  const TransportOptions tuned = {{"verbs-device", "rxe2"},
                                  {"verbs-threads", "2"},
                                  {"verbs-queue-pairs", "3"},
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
      {"striped_in_order", "fabric", {{}}, true, false, {3, 2}, true},
      {"striped_in_order_mixed", "fabric", {bounce, {}}, true, false, {2}, true},
      {"modelled_efa", "fabric", {{{"fabric-provider", "efa"}}}, false, true},
      {"modelled_cxi", "fabric", {{{"fabric-provider", "cxi"}}}, false, true},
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

bool HasSoftRoce() { return access("/sys/class/infiniband/rxe4", F_OK) == 0; }

fabric::Model* FabricModel() {
  void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return nullptr;
  const auto find =
      reinterpret_cast<decltype(&expertd_fabric_model)>(dlsym(library, "expertd_fabric_model"));
  if (find == nullptr) return nullptr;
  find()->has_context = FakeGpu::IsCurrent;
  return find();
}

Network::Network(Way way, NicAccess access) : way(std::move(way)), gpu(std::move(access)) {
  mischief.reorders = this->way.reorders;
  mischief.ordered = this->way.ordered;
}

TransportContext Network::Adapt(const TransportContext& context) {
  return {way.gpu ? gpu : context.backend,
          context.view,
          context.board,
          context.window_fd,
          way.options[context.view.rank % way.options.size()],
          context.host,
          context.on_link_error,
          context.other_daemons,
          context.warn};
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
    const int rank = context.view.rank;
    proxy::Nics nics;
    for (int copy = 0; copy < way.copies[rank % way.copies.size()]; ++copy) {
      EXPERTD_ASSIGN_OR_RETURN(auto real,
                               (way.kind == "verbs" ? verbs::OpenNics : expertd::fabric::OpenNics)(
                                   context, settings.threads));
      for (auto& nic : real) {
        const auto stripe = static_cast<int>(nics.size());
        nics.push_back(MakeUnruly(std::move(nic), settings.threads, mischief, rank, stripe));
      }
    }
    return proxy::Open(context, settings, std::move(nics));
  };
}

}  // namespace expertd::test

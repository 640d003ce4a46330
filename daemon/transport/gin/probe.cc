#include "daemon/transport/gin/probe.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/transport/gin/network.h"
#include "daemon/transport/verbs/adapter.h"

namespace expertd::gin {
namespace {

constexpr absl::Duration kTrialLimit = absl::Seconds(30);

/// Loading NCCL takes seconds and GPU memory, which a machine that cannot have GIN is spared.
absl::Status RequireNetwork(Backend& backend) {
  for (const char* name : {"NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN", "NCCL_RMA_PLUGIN"}) {
    if (std::getenv(name) != nullptr) return absl::OkStatus();
  }
  std::error_code error;
  if (std::filesystem::is_empty("/dev/infiniband", error) || error) {
    return absl::FailedPreconditionError(
        "there is no RDMA device in /dev/infiniband, and NCCL_NET_PLUGIN names no plugin");
  }
  // NCCL too takes the ports nearest the GPU. Where we find none that we could use, it must judge.
  const auto adapters = verbs::Adapter::Open({}, Whereabouts::Of(backend.nic_access().pci_address));
  if (!adapters.ok()) return absl::OkStatus();
  const char* gin_type = std::getenv("NCCL_GIN_TYPE");
  for (const verbs::Adapter& adapter : *adapters)
    EXPERTD_RETURN_IF_ERROR(CheckMtu(adapter.route, gin_type == nullptr ? "" : gin_type));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckMtu(const verbs::Route& route, std::string_view gin_type) {
  constexpr std::string_view kProxyBackend = "2";
  if (route.port.mtu >= IBV_MTU_4096 || gin_type == kProxyBackend) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      route.name(), " has an MTU of ", 128 << route.port.mtu,
      " bytes, and NCCL's GDAKI backend needs 4096; raise it, or choose NCCL's proxy backend with "
      "NCCL_GIN_TYPE=2"));
}

absl::Status RequireGpu(const Backend& backend) {
  if (backend.device() != "cpu") return absl::OkStatus();
  return absl::FailedPreconditionError("gin needs the CUDA backend");
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(RequireGpu(backend));
  EXPERTD_ASSIGN_OR_RETURN(const Settings settings, Settings::From(options));
  EXPERTD_RETURN_IF_ERROR(RequireNetwork(backend));
  EXPERTD_ASSIGN_OR_RETURN(const Library library, Library::Load(settings.library));
  EXPERTD_ASSIGN_OR_RETURN(const Fd memory, backend.CreateShared(kWindowAlignment));
  EXPERTD_ASSIGN_OR_RETURN(Communicator::Plan plan,
                           PlanFor(backend, memory.get(), kWindowAlignment, 1));
  EXPERTD_ASSIGN_OR_RETURN(plan.ids.emplace_back(), library.NewId());
  EXPERTD_RETURN_IF_ERROR(
      Communicator::Create(library, std::move(plan), SteadyNow() + kTrialLimit).status());
  return absl::StrCat("NCCL ", VersionText(library.version));
}

}  // namespace expertd::gin

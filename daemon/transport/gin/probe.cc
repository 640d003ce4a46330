#include "daemon/transport/gin/probe.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/transport/gin/network.h"

namespace expertd::gin {
namespace {

constexpr absl::Duration kTrialLimit = absl::Seconds(30);

/// Loading NCCL takes seconds and GPU memory, which a machine that cannot have GIN is spared.
absl::Status RequireNetwork() {
  for (const char* name : {"NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN", "NCCL_RMA_PLUGIN"}) {
    if (std::getenv(name) != nullptr) return absl::OkStatus();
  }
  std::error_code error;
  if (!std::filesystem::is_empty("/dev/infiniband", error) && !error) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "there is no RDMA device in /dev/infiniband, and NCCL_NET_PLUGIN names no plugin");
}

}  // namespace

absl::Status RequireGpu(const Backend& backend) {
  if (backend.device() != "cpu") return absl::OkStatus();
  return absl::FailedPreconditionError("gin needs the CUDA backend");
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(RequireGpu(backend));
  EXPERTD_ASSIGN_OR_RETURN(const Settings settings, Settings::From(options));
  EXPERTD_RETURN_IF_ERROR(RequireNetwork());
  EXPERTD_ASSIGN_OR_RETURN(const Library library, Library::Load(settings.library));
  EXPERTD_ASSIGN_OR_RETURN(const Fd memory, backend.CreateShared(kWindowAlignment));
  EXPERTD_ASSIGN_OR_RETURN(Communicator::Plan plan,
                           PlanFor(backend, memory.get(), kWindowAlignment, 1));
  EXPERTD_ASSIGN_OR_RETURN(plan.ids.emplace_back(), library.NewId());
  EXPERTD_RETURN_IF_ERROR(
      Communicator::Create(library, std::move(plan), SteadyNow() + kTrialLimit).status());
  return absl::StrCat("NCCL ", VersionText(NCCL_VERSION_CODE));
}

}  // namespace expertd::gin

#include "daemon/engine/device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/convert.h"

namespace expertd {
namespace {

constexpr int kDefaultSms = 16;

/// Must come before CUDA starts, and before the engine has threads.
void ConfigureCuda(const v1::JoinRequest& join) {
  // Lazy loading waits for an idle device, which never comes while a persistent kernel runs.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  // A waiting stream must not share a hardware queue with the stream that releases it. But all
  // clients of an MPS server draw their queues from one pool, so an engine takes only what it
  // needs. A transport adds streams of its own, and may yet require the daemon placement. Beside
  // the waiting streams of that placement, each of up to four proxy threads needs a queue.
  const bool may_span = !join.rendezvous().empty();
  const bool may_serve = join.placement() == v1::PLACEMENT_DAEMON ||
                         (may_span && join.placement() == v1::PLACEMENT_UNSPECIFIED);
  const int for_transport = !may_span ? 0 : may_serve ? 4 : 2;
  const int queues = (may_serve ? 8 : join.entry() == v1::ENTRY_GRPC ? 4 : 2) + for_transport;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", std::to_string(queues).c_str(), 1);
}

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(BackendKind kind,
                                                     const v1::JoinRequest& join) {
  auto backend = Backend::Open(kind, join.device());
  if (!absl::IsNotFound(backend.status())) return backend;
  return absl::NotFoundError(absl::StrFormat(
      "the daemon cannot see the GPU of rank %d: %s. A daemon needs all of its ranks' GPUs, and a "
      "private one has only those of the rank that started it. Start expertd where it has them "
      "all, and set EXPERTD_SOCKET; or, under Slurm, use --gpus-per-node in place of "
      "--gpus-per-task",
      join.rank(), backend.status().message()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const wire::Open& request, int board) {
  const v1::JoinRequest& join = request.join();
  const BackendKind kind =
      join.backend() == v1::BACKEND_CUDA ? BackendKind::kCuda : BackendKind::kCpu;
  if (kind == BackendKind::kCuda) ConfigureCuda(join);
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(board));
  EXPERTD_ASSIGN_OR_RETURN(auto backend, OpenBackend(kind, join));
  std::unique_ptr<Device> device(new Device(std::move(page), std::move(backend)));

  EXPERTD_ASSIGN_OR_RETURN(
      device->sms_,
      device->ChooseSms(join.sms(), std::min(kDefaultSms, device->backend().max_sms())));
  EXPERTD_ASSIGN_OR_RETURN(device->pinned_board_,
                           device->backend().Pin(&device->page_.board(), kBoardBytes));
  device->view_.rank = join.rank();
  device->view_.board = At<Board>(device->pinned_board_.get(), 0);
  device->park_after_ = absl::Microseconds(std::max<int64_t>(join.park_after_us(), 0));
  return device;
}

absl::Status Device::Settle(const wire::Settle& terms) {
  view_.layout = FromProto(terms.layout());
  view_.window_bytes = view_.layout.bytes();
  node_starts_.assign(terms.node_starts().begin(), terms.node_starts().end());
  const auto next = std::ranges::upper_bound(node_starts_, view_.rank);
  view_.ranks_before = *std::prev(next);
  view_.ranks_behind = view_.ranks() - *next;
  if (terms.serves()) serve_options_ = {.sms = sms_, .park_after = park_after_};
  return backend_->LoadKernels(view_.layout);
}

absl::Status Device::MapWindows(const wire::Windows& windows, std::span<const Fd> files) {
  const std::vector<uint64_t> ids(windows.ids().begin(), windows.ids().end());
  if (std::ssize(ids) != view_.locals()) {
    return absl::InternalError(
        absl::StrFormat("%d windows came for %d ranks", ids.size(), view_.locals()));
  }
  if (windows_) return windows_->Update(ids, files);
  EXPERTD_ASSIGN_OR_RETURN(windows_, WindowMap::Create(*backend_, ids, files, view_.window_bytes));
  view_.SetWindows(windows_->start());
  return absl::OkStatus();
}

absl::Status Device::Initialize(const v1::Epoch& epoch) const {
  // Only a relayed group has touched the pages of its rings.
  if (view_.layout.relayed()) std::memset(page_.board().rings, 0, sizeof(Board::rings));
  const std::vector<int> absent(epoch.absent().begin(), epoch.absent().end());
  return InitializeWindow(
      *backend_, view_, epoch.first_sequence(),
      {.node_starts = node_starts_, .masked = absent, .origin = epoch.origin()});
}

absl::StatusOr<int> Device::ChooseSms(int asked, int fallback) const {
  if (asked < 0 || asked > backend_->max_sms()) {
    return absl::InvalidArgumentError(absl::StrFormat("`sms` is %d, but %s allows 1 to %d", asked,
                                                      backend_->name(), backend_->max_sms()));
  }
  return asked == 0 ? fallback : asked;
}

}  // namespace expertd

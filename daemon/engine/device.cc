#include "daemon/engine/device.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/convert.h"

namespace expertd {
namespace {

constexpr int kDefaultSms = 16;

/// Must come before CUDA starts, and before the engine has threads.
void ConfigureCuda(const v1::JoinRequest& join) {
  // Loading a kernel lazily waits for an idle device, which it is not under a persistent kernel.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  // A stream that waits must not share its hardware queue with the one that releases it. But all
  // clients of an MPS server draw their queues from one pool, so an engine takes what it needs.
  const char* queues = join.placement() == v1::PLACEMENT_DAEMON ? "8"
                       : join.entry() == v1::ENTRY_GRPC         ? "4"
                                                                : "2";
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues, 1);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const wire::Open& request, int board) {
  const v1::JoinRequest& join = request.join();
  const BackendKind kind =
      join.backend() == v1::BACKEND_CUDA ? BackendKind::kCuda : BackendKind::kCpu;
  if (kind == BackendKind::kCuda) ConfigureCuda(join);
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(board));
  EXPERTD_ASSIGN_OR_RETURN(auto backend, Backend::Open(kind, join.device()));
  std::unique_ptr<Device> device(new Device(std::move(page), std::move(backend)));

  EXPERTD_ASSIGN_OR_RETURN(
      device->sms_,
      device->ChooseSms(join.sms(), std::min(kDefaultSms, device->backend().max_sms())));
  EXPERTD_ASSIGN_OR_RETURN(device->pinned_board_,
                           device->backend().Pin(&device->page_.board(), kBoardBytes));
  const WindowLayout layout = FromProto(request.layout());
  device->view_ = {.window_bytes = layout.bytes(),
                   .layout = layout,
                   .rank = join.rank(),
                   .board = At<Board>(device->pinned_board_.get(), 0)};
  device->first_sequence_ = join.first_sequence();
  if (join.placement() == v1::PLACEMENT_DAEMON) {
    device->serve_options_ = {
        .sms = device->sms_,
        .park_after = absl::Microseconds(std::max<int64_t>(join.park_after_us(), 0))};
  }
  return device;
}

absl::StatusOr<Fd> Device::CreateWindow() {
  EXPERTD_ASSIGN_OR_RETURN(Fd window, backend_->CreateShared(view_.window_bytes));
  const int fd = window.get();
  EXPERTD_ASSIGN_OR_RETURN(const Mapping mapping,
                           backend_->MapShared({&fd, 1}, view_.window_bytes));
  EXPERTD_RETURN_IF_ERROR(InitializeWindow(*backend_, mapping.get(), first_sequence_));
  return window;
}

absl::Status Device::MapWindows(std::span<const Fd> windows) {
  if (std::ssize(windows) != view_.ranks()) {
    return absl::InternalError(
        absl::StrFormat("%d windows came for %d ranks", windows.size(), view_.ranks()));
  }
  std::vector<int> fds;
  for (const Fd& window : windows) fds.push_back(window.get());
  EXPERTD_ASSIGN_OR_RETURN(windows_, backend_->MapShared(fds, view_.window_bytes));
  view_.windows = windows_.get();
  return absl::OkStatus();
}

absl::StatusOr<int> Device::ChooseSms(int asked, int fallback) const {
  if (asked < 0 || asked > backend_->max_sms()) {
    return absl::InvalidArgumentError(absl::StrFormat("`sms` is %d, but %s allows 1 to %d", asked,
                                                      backend_->name(), backend_->max_sms()));
  }
  return asked == 0 ? fallback : asked;
}

}  // namespace expertd

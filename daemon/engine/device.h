#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "daemon/common/board_page.h"
#include "daemon/common/engine.pb.h"
#include "kernels/host/window_map.h"

namespace expertd {

/// A rank's backend, and the board and windows as its kernels see them.
class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const wire::Open& request, int board);

  /// Takes the layout and the placement, which depend on the whole group.
  absl::Status Settle(const wire::Settle& terms);
  absl::StatusOr<Fd> CreateWindow() const { return backend_->CreateShared(view_.window_bytes); }
  /// The first call completes view(), and later ones map the windows that are new.
  absl::Status MapWindows(const wire::Windows& windows, std::span<const Fd> files);
  /// Makes the rank's window and rings ready for an epoch.
  absl::Status Initialize(const v1::Epoch& epoch) const;

  Backend& backend() const { return *backend_; }
  const BoardPage& page() const { return page_; }
  const View& view() const { return view_; }
  int sms() const { return sms_; }
  /// Set only in the daemon placement.
  const std::optional<ServeOptions>& serve_options() const { return serve_options_; }

  /// Returns `asked`, or `fallback` if `asked` is 0. Fails if the device has too few SMs.
  absl::StatusOr<int> ChooseSms(int asked, int fallback) const;

 private:
  Device(BoardPage page, std::unique_ptr<Backend> backend)
      : page_(std::move(page)), backend_(std::move(backend)) {}

  const BoardPage page_;
  const std::unique_ptr<Backend> backend_;
  Mapping pinned_board_;
  std::optional<WindowMap> windows_;
  View view_{};
  int sms_ = 0;
  absl::Duration park_after_;
  std::vector<int> node_starts_;
  std::optional<ServeOptions> serve_options_;
};

}  // namespace expertd

#pragma once

#include <memory>
#include <optional>
#include <span>

#include "daemon/board_page.h"
#include "daemon/engine.pb.h"
#include "kernels/host/backend.h"

namespace expertd {

/// A rank's backend, and the board and windows as its kernels see them.
class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const wire::Open& request, int board);

  /// Creates this rank's window, ready for peers to write to.
  absl::StatusOr<Fd> CreateWindow();
  /// Completes view(), from every rank's window in order.
  absl::Status MapWindows(std::span<const Fd> windows);

  Backend& backend() const { return *backend_; }
  const BoardPage& page() const { return page_; }
  const View& view() const { return view_; }
  int sms() const { return sms_; }
  /// Present in the daemon placement.
  const std::optional<ServeOptions>& serve_options() const { return serve_options_; }

  /// `asked` if the device has that many SMs, or `fallback` if it is 0.
  absl::StatusOr<int> ChooseSms(int asked, int fallback) const;

 private:
  Device(BoardPage page, std::unique_ptr<Backend> backend)
      : page_(std::move(page)), backend_(std::move(backend)) {}

  const BoardPage page_;
  const std::unique_ptr<Backend> backend_;
  Mapping pinned_board_;
  Mapping windows_;
  View view_{};
  int sms_ = 0;
  uint64_t first_sequence_ = 0;
  std::optional<ServeOptions> serve_options_;
};

}  // namespace expertd

#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// Calls handlers when descriptors are ready. Only the supervisor's main thread uses it.
class EventLoop {
 public:
  static absl::StatusOr<EventLoop> Create();

  /// `events` are epoll's, level-triggered.
  absl::Status Watch(int fd, uint32_t events, std::function<void()> handler);
  /// Call it before closing `fd`. A handler may forget its own descriptor.
  void Forget(int fd);

  /// Sleeps until one descriptor is ready, and calls its handler.
  void RunOne();

 private:
  explicit EventLoop(Fd epoll) : epoll_(std::move(epoll)) {}

  Fd epoll_;
  std::map<int, std::function<void()>> handlers_;
};

}  // namespace expertd

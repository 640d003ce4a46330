#include "daemon/supervisor/event_loop.h"

#include <sys/epoll.h>

#include <cerrno>

namespace expertd {

absl::StatusOr<EventLoop> EventLoop::Create() {
  Fd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll.valid()) return absl::ErrnoToStatus(errno, "cannot create an epoll instance");
  return EventLoop(std::move(epoll));
}

absl::Status EventLoop::Watch(int fd, uint32_t events, std::function<void()> handler) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return absl::ErrnoToStatus(errno, "cannot watch a descriptor");
  }
  handlers_[fd] = std::move(handler);
  return absl::OkStatus();
}

void EventLoop::Forget(int fd) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  handlers_.erase(fd);
}

void EventLoop::RunOne() {
  // One event at a time, so that none is for a descriptor that an earlier handler has closed.
  epoll_event event{};
  if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) return;
  // Copied, since the handler may call Forget() on itself.
  const std::function<void()> handler = handlers_.at(event.data.fd);
  handler();
}

}  // namespace expertd

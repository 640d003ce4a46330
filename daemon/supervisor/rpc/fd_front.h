#pragma once

#include <list>

#include "daemon/common/settings.h"
#include "daemon/supervisor/callers/listener.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/registry.h"

namespace expertd {

/// The daemon's side of the fd socket, which proto/fd_socket.h describes. It never waits for a
/// client.
class FdFront {
 public:
  FdFront(const Settings& settings, EventLoop& loop, Registry& registry)
      : settings_(settings), loop_(loop), registry_(registry) {}
  ~FdFront();

  void Adopt(Accepted accepted);

 private:
  using Clients = std::list<Accepted>;

  void Answer(const Accepted& client);
  void Drop(Clients& clients, Clients::iterator client);

  const Settings& settings_;
  EventLoop& loop_;
  Registry& registry_;
  // Connections whose request has not come, oldest first. Each list is bounded on its own, so users
  // who are not admitted cannot crowd out those who are.
  Clients admitted_;
  Clients denied_;
};

}  // namespace expertd

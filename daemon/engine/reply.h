#pragma once

#include <span>
#include <string>

#include "daemon/common/engine.pb.h"
#include "daemon/common/link.h"

namespace expertd {

/// Answers request `id`. Sending fails only once the supervisor is gone, which the engine's main
/// thread finds out for itself.
inline void SendReply(Link& link, uint64_t id, const absl::Status& status, wire::Reply reply = {},
                      std::span<const int> fds = {}) {
  reply.set_id(id);
  if (!status.ok()) {
    reply.set_code(static_cast<int32_t>(status.code()));
    reply.set_message(std::string(status.message()));
  }
  link.Send(reply, fds).IgnoreError();
}

}  // namespace expertd

#pragma once

#include <sys/socket.h>

#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/status.h"
#include "daemon/common/refusal_log.h"

namespace expertd {

/// A connection, which does not block, and who made it.
struct Accepted {
  Fd socket;
  ucred peer;
};

/// A listening Unix socket. The destructor removes its file.
class Listener {
 public:
  /// Creates the folder, and replaces a socket on which nobody listens. Anyone may connect: it is
  /// for the caller to admit by user id. `type` is SOCK_STREAM or SOCK_SEQPACKET.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::string& path, int type);
  ~Listener();

  /// Fails if Bind() would, even once the daemon that listens at `path` has gone.
  static absl::Status CheckReplaceable(const std::string& path);

  int fd() const { return socket_.get(); }

  /// Does not wait.
  std::optional<Accepted> Accept();

 private:
  Listener(std::string path, Fd socket);

  const std::string path_;
  const Fd socket_;
  /// Given up when descriptors run out, to turn away a connection that would otherwise keep the
  /// socket ready and the daemon spinning.
  Fd spare_;
  RefusalLog refusals_;
};

}  // namespace expertd

// Where a daemon's sockets are, and descriptors over Unix sockets.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

inline constexpr std::string_view kDefaultSocket = "/run/expertd/expertd.sock";

/// `given` unless it is empty, else $EXPERTD_SOCKET, else the default. Fails if the path leaves no
/// room in a socket address for the fd socket's.
absl::StatusOr<std::string> SocketPath(std::string_view given = {});

/// The fd socket that lies beside the gRPC socket `socket`.
std::string FdSocketPath(std::string_view socket);

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path);

/// Connects without waiting, and hangs up. Returns 0, or the errno of the failure; EAGAIN means a
/// listener whose queue is full.
int TryConnect(const sockaddr_un& address, int type = SOCK_STREAM);

/// Whether a connection that has failed with this errno may succeed once a daemon has started.
bool MayYetListen(int error);

/// Sends all of `data`, which is not empty, with `fds` on its first byte. Raises no SIGPIPE.
absl::Status SendWithFds(int socket, std::string_view data, std::span<const int> fds = {});

/// The same for as many bytes as the socket takes without waiting. Returns their number, and if
/// that is 0, has not sent `fds`.
absl::StatusOr<size_t> SendWhatFits(int socket, std::string_view data,
                                    std::span<const int> fds = {});

/// Receives once into `data`, and appends any descriptors to `fds`. Returns the number of bytes,
/// which is 0 when the peer has closed.
absl::StatusOr<size_t> ReceiveWithFds(int socket, std::span<char> data, std::vector<Fd>& fds);

}  // namespace expertd

// The fd socket, which carries the descriptors that gRPC cannot. It is a SOCK_SEQPACKET socket with
// one exchange on each connection. The request is a one-time token from gRPC. The reply is one byte
// of status code and then a message. Descriptors ride on either as SCM_RIGHTS.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The most bytes in a request or a reply.
constexpr size_t kMaxFdPacket = 512;

struct GroupFds {
  /// In order of rank.
  std::vector<Fd> windows;
  /// A memfd of kBoardBytes.
  Fd board;
};

/// Is asked again and again while the daemon has not answered, and ends the wait with its error.
using FdPatience = std::function<absl::Status()>;

/// Redeems the token of a JoinResponse. `socket` is the path of the gRPC socket.
absl::StatusOr<GroupFds> FetchGroupFds(std::string_view socket, std::string_view token,
                                       const FdPatience& patience = {});

/// Gives the daemon copies of `fds`, against a token from CreateFdToken. Register or Share names
/// the same token afterwards.
absl::Status DepositFds(std::string_view socket, std::string_view token, std::span<const int> fds,
                        const FdPatience& patience = {});

/// The daemon's reply for `status`.
std::string EncodeFdReply(const absl::Status& status);

}  // namespace expertd

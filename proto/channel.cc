#include "proto/channel.h"

#include <grpcpp/create_channel.h>

#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace expertd {
namespace {

/// gRPC reads its target as a URI, in which a path's '%', '?' and '#' would mean something else.
std::string Target(const std::string& socket) {
  std::string target = "unix:";
  for (const unsigned char byte : socket) {
    if (absl::ascii_isalnum(byte) || (byte == '/' && target.back() != '/')) {
      target += static_cast<char>(byte);
    } else {
      absl::StrAppendFormat(&target, "%%%02X", byte);
    }
  }
  return target;
}

}  // namespace

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& socket) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, INT_MAX);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Neither helps on a Unix socket, and both cost time in every call.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  return grpc::CreateCustomChannel(Target(socket), grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace expertd

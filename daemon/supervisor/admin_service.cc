#include "daemon/supervisor/admin_service.h"

#include <unistd.h>

namespace expertd {

grpc::Status AdminService::Status(grpc::ServerContext* /*context*/,
                                  const v1::StatusRequest* request, v1::StatusResponse* response) {
  response->set_version(EXPERTD_VERSION);
  response->set_protocol_version(kProtocolVersion);
  response->set_pid(getpid());
  response->set_uptime_ms(
      absl::ToInt64Milliseconds(absl::FromChrono(std::chrono::steady_clock::now() - started_)));
  const std::string& wanted = request->group();
  for (v1::GroupStatus& group : registry_.Describe()) {
    if (wanted.empty() || group.name() == wanted) *response->add_groups() = std::move(group);
  }
  if (!wanted.empty() && response->groups().empty()) {
    // gRPC limits the length of a status message.
    return {grpc::StatusCode::NOT_FOUND, "there is no group " + Quoted(wanted.substr(0, 256))};
  }
  return grpc::Status::OK;
}

}  // namespace expertd

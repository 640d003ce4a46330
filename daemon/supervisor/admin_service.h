#pragma once

#include <chrono>

#include "daemon/supervisor/registry.h"
#include "expertd/v1/admin.grpc.pb.h"

namespace expertd {

/// proto/expertd/v1/admin.proto has the contract of each call.
class AdminService final : public v1::AdminService::Service {
 public:
  explicit AdminService(const Registry& registry) : registry_(registry) {}

  grpc::Status Status(grpc::ServerContext* context, const v1::StatusRequest* request,
                      v1::StatusResponse* response) override;

 private:
  const Registry& registry_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

}  // namespace expertd

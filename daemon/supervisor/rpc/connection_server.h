#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>

#include <memory>

#include "base/fd.h"
#include "daemon/supervisor/rpc/admin_service.h"
#include "daemon/supervisor/rpc/worker_service.h"

namespace expertd {

/// A gRPC server for exactly one connection.
///
/// gRPC promises a handler nothing that tells connections on a Unix socket apart: the text of
/// peer() differs between releases, and in newer ones the client chooses it. It does promise that a
/// call reaches only the services of the server that was given its socket. So each connection gets
/// its own, with services that are made knowing their caller.
class ConnectionServer {
 public:
  /// Serves these two, and health and reflection.
  ConnectionServer(std::unique_ptr<WorkerService> worker, std::unique_ptr<AdminService> admin);
  /// Answers every call with `denial`. It has no other service, so none can forget a check.
  explicit ConnectionServer(const absl::Status& denial);

  /// Takes the connection. It is called once.
  void Serve(Fd socket);
  /// Makes the health service answer NOT_SERVING.
  void ReportStopping();
  /// Cancels the calls that do not end within `grace`, and waits for their handlers.
  void Shutdown(absl::Duration grace);

 private:
  const std::unique_ptr<WorkerService> worker_;
  const std::unique_ptr<AdminService> admin_;
  const std::unique_ptr<grpc::CallbackGenericService> denial_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace expertd

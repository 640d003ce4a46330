#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>

#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "daemon/supervisor/callers/connections.h"

namespace expertd {

/// A gRPC server that answers every call with PERMISSION_DENIED. Users who are not admitted are
/// connected to it and never to the real one, so no service can forget the check.
class DenialServer {
 public:
  /// Must be created before gRPC's default health service is enabled.
  explicit DenialServer(const Connections& connections);
  ~DenialServer();

  grpc::Server& server() { return *server_; }

 private:
  struct Call;

  void AwaitCall();
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);

  const Connections& connections_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  absl::Mutex mutex_;
  /// Nothing may be added to a queue that has been shut down.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace expertd

#pragma once

#include <sys/socket.h>

#include <chrono>
#include <map>
#include <memory>

#include "daemon/admin/metrics.h"
#include "daemon/admin/trace_files.h"
#include "daemon/common/refusal_log.h"
#include "daemon/supervisor/handover/state_file.h"
#include "daemon/supervisor/registry.h"
#include "expertd/v1/admin.grpc.pb.h"

namespace expertd {

/// All that serves the operator and outlasts a connection.
class Admin {
 public:
  Admin(const Settings& settings, Registry& registry, StateFile& state_file)
      : settings_(settings), registry_(registry), state_file_(state_file) {}

  /// Starts the metrics server and the writer of trace files, if the settings ask for them. It
  /// comes before the first call.
  absl::Status Start();
  /// Called once a rank has joined, before its worker learns of it.
  void OnJoin() const {
    if (trace_files_ != nullptr) trace_files_->Notice();
  }
  void SetReloadError(absl::string_view error) ABSL_LOCKS_EXCLUDED(mutex_);
  int metrics_port() const { return metrics_ == nullptr ? 0 : metrics_->port(); }

 private:
  friend class AdminService;

  /// Each takes one group, which must exist, or all if the name is empty.
  absl::StatusOr<std::vector<v1::GroupStatus>> Groups(const std::string& name) const;
  absl::StatusOr<std::vector<RankBoard>> Ranks(const std::string& group) const;

  /// Returns how many of the user's calls of Events are then under way.
  int CountFollower(uid_t uid, int change) ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Duration uptime() const;
  std::string reload_error() const ABSL_LOCKS_EXCLUDED(mutex_);

  const Settings& settings_;
  Registry& registry_;
  StateFile& state_file_;
  RefusalLog denials_;
  mutable absl::Mutex mutex_;
  std::string reload_error_ ABSL_GUARDED_BY(mutex_);
  /// By user: the calls of Events that are under way.
  std::map<uid_t, int> followers_ ABSL_GUARDED_BY(mutex_);
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<TraceFiles> trace_files_;
};

/// Serves one connection. proto/expertd/v1/admin.proto has the contract of each call.
class AdminService final : public v1::AdminService::Service {
 public:
  AdminService(Admin& admin, const ucred& caller)
      : admin_(admin), registry_(admin.registry_), caller_(caller) {}

  grpc::Status Status(grpc::ServerContext* context, const v1::StatusRequest* request,
                      v1::StatusResponse* response) override;
  grpc::Status Why(grpc::ServerContext* context, const v1::WhyRequest* request,
                   v1::WhyResponse* response) override;
  grpc::Status Activity(grpc::ServerContext* context, const v1::ActivityRequest* request,
                        v1::ActivityResponse* response) override;
  grpc::Status Trace(grpc::ServerContext* context, const v1::TraceRequest* request,
                     grpc::ServerWriter<v1::TraceResponse>* writer) override;
  grpc::Status Events(grpc::ServerContext* context, const v1::EventsRequest* request,
                      grpc::ServerWriter<v1::EventsResponse>* writer) override;
  grpc::Status SetTimeout(grpc::ServerContext* context, const v1::SetTimeoutRequest* request,
                          v1::SetTimeoutResponse* response) override;
  grpc::Status Mask(grpc::ServerContext* context, const v1::MaskRequest* request,
                    v1::MaskResponse* response) override;
  grpc::Status Unmask(grpc::ServerContext* context, const v1::UnmaskRequest* request,
                      v1::UnmaskResponse* response) override;
  grpc::Status Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override;

 private:
  /// Makes a change if the caller may, and logs who has asked. `what` continues "asked to ...".
  grpc::Status Change(grpc::ServerContext& context, const std::string& what, LogFields fields,
                      absl::FunctionRef<absl::Status()> change);

  Admin& admin_;
  Registry& registry_;
  const ucred caller_;
};

}  // namespace expertd

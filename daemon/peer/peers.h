#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "daemon/common/settings.h"
#include "daemon/peer/address.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

using IsCancelled = absl::FunctionRef<bool()>;

/// Both ends of the peer service; proto/expertd/v1/peer.proto has the contract of each call. Any
/// thread may call any method. The class is abstract so that only one file includes gRPC.
class Peers {
 public:
  /// Answers the calls of other daemons, once they are authenticated.
  class Host {
   public:
    virtual ~Host() = default;
    virtual absl::StatusOr<v1::Table> Enrol(const v1::Enrolment& claim,
                                            IsCancelled is_cancelled) = 0;
    virtual v1::Report Exchange(const v1::Report& report) = 0;
  };

  using OnReport = std::function<void(const absl::StatusOr<v1::Report>&)>;

  /// Listens, but refuses calls as UNAVAILABLE until Serve(). If the settings name port 0, it takes
  /// `preferred_port` if that is free.
  static absl::StatusOr<std::unique_ptr<Peers>> Start(const Settings& settings,
                                                      int preferred_port = 0);
  virtual ~Peers() = default;

  virtual void Serve(Host& host) = 0;
  /// Returns once no call to the Host or to an OnReport is running, and none can start.
  virtual void Stop() = 0;

  /// Where other daemons reach this one.
  virtual const Address& address() const = 0;
  /// The port on which it listens, which need not be that of address().
  virtual int port() const = 0;

  /// Retries an unreachable rendezvous until the claim's `patience_ms` runs out.
  virtual absl::StatusOr<v1::Table> Enrol(const std::string& rendezvous, v1::Enrolment claim,
                                          IsCancelled is_cancelled) = 0;
  /// Does not wait. Another thread calls `done`, within a few seconds.
  virtual void Exchange(const std::string& address, const v1::Report& report, OnReport done) = 0;
};

}  // namespace expertd

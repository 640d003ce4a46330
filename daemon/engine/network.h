#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/common/link.h"
#include "daemon/engine/device.h"
#include "daemon/transport/common/transport.h"

namespace expertd {

/// Adds to `opened` what each transport that the join allows says of this machine.
void ProbeTransports(Backend& backend, const wire::Open& request, wire::Opened& opened);

/// A rank's transport, which is opened anew for each epoch. On one node there is none, and every
/// method does nothing. Only counters() is thread-safe.
class Network {
 public:
  /// `window` is the rank's own. Link errors go to the supervisor over `link`, unsolicited.
  Network(const Device& device, Link& link, const wire::Open& request, const wire::Settle& terms,
          int window);
  ~Network() { Close(); }

  /// Returns the rank's endpoint address.
  absl::StatusOr<std::string> Open(uint64_t epoch);
  absl::Status Connect(const wire::Connect& request);
  /// Waits for sent data to arrive, then closes the transport. No kernel may run.
  void Close();

  /// Null while the transport is closed.
  Transport* transport() const { return transport_.get(); }
  /// What has been sent to each rank, summed over all epochs.
  std::vector<LinkCounters> counters() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Link& link_;
  const std::string kind_;
  TransportContext context_;
  std::unique_ptr<Transport> transport_;
  bool connected_ = false;

  mutable absl::Mutex mutex_;
  /// The transport while it is connected, and the summed counters of earlier epochs' transports.
  const Transport* counted_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::vector<LinkCounters> earlier_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd

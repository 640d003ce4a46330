// Measures the network's bandwidth without expertd's protocols, as the baseline for prefill.
#pragma once

#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd {

/// One end of a two-way stream of 1 MiB writes between buffers in host memory.
class RawLink {
 public:
  /// `transport` is "fabric" or "verbs", and `side` 0 at one end and 1 at the other. `options` and
  /// `host` are as in a TransportContext. With a `backend`, which must outlive the link, it uses
  /// the NICs that a rank on that device would.
  static absl::StatusOr<std::unique_ptr<RawLink>> Open(std::string_view transport,
                                                       const TransportOptions& options,
                                                       const std::string& host, int side,
                                                       Backend* backend = nullptr);

  std::string endpoint_address() const;
  absl::Status Connect(std::string_view endpoint_address);

  /// Sends `bytes` and receives as many, and returns the bytes a second that went one way. Both
  /// ends call it alike, once both have connected. The first call includes setting up.
  absl::StatusOr<double> Measure(uint64_t bytes, absl::Time deadline);

 private:
  RawLink() = default;

  int peer_ = 0;
  /// Writes that have arrived and that no measurement has counted.
  uint64_t arrived_ = 0;
  std::vector<std::byte> buffer_;
  proxy::Nics nics_;
};

/// The bytes a second that `pairs` such streams on this host move in all. It takes about a second.
absl::StatusOr<double> MeasureRawBandwidth(std::string_view transport,
                                           const TransportOptions& options, int pairs);

}  // namespace expertd

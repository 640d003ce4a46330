#pragma once

namespace expertd {

/// Sends gRPC's and Protobuf's messages to the daemon's log, at a bounded rate. Otherwise they
/// block on standard error, and any stranger can trigger them, as by a failed TLS handshake.
void CaptureLibraryLogs();

}  // namespace expertd

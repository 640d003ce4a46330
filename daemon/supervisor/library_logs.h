#pragma once

namespace expertd {

/// Sends what gRPC and Protobuf have to say to the daemon's log, at a bounded rate. They would wait
/// for standard error, and any stranger can make them speak, as by a failed TLS handshake.
void CaptureLibraryLogs();

}  // namespace expertd

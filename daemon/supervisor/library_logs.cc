#include "daemon/supervisor/library_logs.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>
#include <grpcpp/version_info.h>

#include <cstdlib>

// Protobuf logs through Abseil from release 22 on, and gRPC from 1.65 on.
#define EXPERTD_PROTOBUF_LOGS_ITSELF (GOOGLE_PROTOBUF_VERSION < 4022000)
#define EXPERTD_GRPC_LOGS_ITSELF (GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65)

#if EXPERTD_PROTOBUF_LOGS_ITSELF
#include <google/protobuf/stubs/logging.h>
#else
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#endif

#include "absl/strings/match.h"
#include "daemon/common/refusal_log.h"

namespace expertd {
namespace {

void Pass(absl::string_view library, absl::string_view message, bool fatal) {
  // Never destroyed, since the libraries' threads may outlast main().
  static auto& limited = *new RefusalLog;
  const std::string line = absl::StrCat(library, ": ", message);
  if (!fatal) return limited.Log(LogLevel::kWarning, line);
  Log(LogLevel::kError, line);
  FlushLog();
}

#if !EXPERTD_PROTOBUF_LOGS_ITSELF
class AbseilSink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const char* library =
        absl::StrContains(entry.source_filename(), "google/protobuf") ? "Protobuf" : "gRPC";
    const absl::LogSeverity severity = entry.log_severity();
    if (verbose_ && severity < absl::LogSeverity::kError) {
      return Log(LogLevel::kInfo, absl::StrCat(library, ": ", entry.text_message()));
    }
    // At the lowest severity gRPC tells of every closed connection, but its TLS layer also says
    // there why a handshake has failed.
    if (severity > absl::LogSeverity::kInfo ||
        absl::StrContains(entry.source_filename(), "/tsi/")) {
      Pass(library, entry.text_message(), severity == absl::LogSeverity::kFatal);
    }
  }

  /// Whoever sets the variable wants every line.
  const bool verbose_ = std::getenv("GRPC_VERBOSITY") != nullptr;
};
#endif

}  // namespace

void CaptureLibraryLogs() {
#if EXPERTD_GRPC_LOGS_ITSELF
  gpr_set_log_function([](gpr_log_func_args* line) {
    // Lower severities come only if $GRPC_VERBOSITY asks for them, so they have no rate limit.
    if (line->severity != GPR_LOG_SEVERITY_ERROR) {
      return Log(LogLevel::kInfo, absl::StrCat("gRPC: ", line->message));
    }
    Pass("gRPC", line->message, absl::StartsWithIgnoreCase(line->message, "assertion failed"));
  });
#endif
#if EXPERTD_PROTOBUF_LOGS_ITSELF
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel level, const char* /*file*/,
                                     int /*line*/, const std::string& message) {
    Pass("Protobuf", message, level == google::protobuf::LOGLEVEL_FATAL);
  });
#else
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  static auto& sink = *new AbseilSink;
  absl::AddLogSink(&sink);
#endif
}

}  // namespace expertd

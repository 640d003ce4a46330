#include "daemon/supervisor/library_logs.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>

#if GOOGLE_PROTOBUF_VERSION < 4022000
#include <google/protobuf/stubs/logging.h>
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

}  // namespace

void CaptureLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* line) {
    // Lower severities come only if $GRPC_VERBOSITY asks for them, so they have no rate limit.
    if (line->severity != GPR_LOG_SEVERITY_ERROR) {
      return Log(LogLevel::kInfo, absl::StrCat("gRPC: ", line->message));
    }
    Pass("gRPC", line->message, absl::StartsWithIgnoreCase(line->message, "assertion failed"));
  });
#if GOOGLE_PROTOBUF_VERSION < 4022000
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel level, const char* /*file*/,
                                     int /*line*/, const std::string& message) {
    Pass("Protobuf", message, level == google::protobuf::LOGLEVEL_FATAL);
  });
#endif
}

}  // namespace expertd

#include <cerrno>
#include <cstdio>
#include <memory>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"
#include "reports.pb.h"

namespace expertd::cli {

Result RunTrace(const AdminClient& daemon, const AdminOptions& options) {
  const bool to_file = options.output != "-";
  std::unique_ptr<FILE, int (*)(FILE*)> file(to_file ? nullptr : stdout,
                                             to_file ? std::fclose : std::fflush);
  uint64_t bytes = 0;
  EXPERTD_RETURN_IF_ERROR(daemon.Trace(options.group, [&](const std::string& piece) {
    // Only now, so that a refusal leaves an earlier trace in place.
    if (file == nullptr) file.reset(std::fopen(options.output.c_str(), "we"));
    if (file == nullptr || std::fwrite(piece.data(), 1, piece.size(), file.get()) != piece.size() ||
        std::fflush(file.get()) != 0) {
      return absl::InternalError(
          absl::ErrnoToStatus(errno, "cannot write " + Printable(options.output)).message());
    }
    bytes += piece.size();
    return absl::OkStatus();
  }));
  if (!to_file) return Outcome::kWell;
  TraceFile report;
  report.set_path(options.output);
  report.set_bytes(static_cast<double>(bytes));
  EXPERTD_RETURN_IF_ERROR(Show(options.json, report,
                               absl::StrFormat("wrote %s to %s; open it in Perfetto\n",
                                               FormatBytes(bytes), Printable(options.output))));
  return Outcome::kWell;
}

}  // namespace expertd::cli

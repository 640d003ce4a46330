#include "client/settings.h"

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "absl/strings/str_format.h"
#include "client/arguments.h"
#include "kernels/host/commands.h"
#include "proto/unix_socket.h"

namespace expertd::client {
namespace {

constexpr size_t kMaxNameBytes = 128;
/// The daemon's default timeout, repeated here since an absent daemon cannot be asked for it.
constexpr absl::Duration kDefaultDaemonWait = absl::Seconds(100);

template <class Enum>
absl::Status CheckEnum(const char* name, const Enum& value, Enum last) {
  return CheckRange(name, ReadEnum<int32_t>(value), 0, last);
}

absl::Status CheckOptions(const expertd_join_options& options) {
  EXPERTD_RETURN_IF_ERROR(CheckNotNull(options.group, "options->group"));
  if (const size_t bytes = std::strlen(options.group); bytes == 0 || bytes > kMaxNameBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the name in `group` has %d bytes; it must have from 1 to %d", bytes, kMaxNameBytes));
  }
  EXPERTD_RETURN_IF_ERROR(
      MakeWindowLayout(options.ranks, options.slot_bytes, options.heap_bytes).status());
  EXPERTD_RETURN_IF_ERROR(CheckRange("rank", options.rank, 0, options.ranks - 1));
  EXPERTD_RETURN_IF_ERROR(CheckEnum("backend", options.backend, EXPERTD_BACKEND_CUDA));
  EXPERTD_RETURN_IF_ERROR(CheckEnum("placement", options.placement, EXPERTD_PLACEMENT_DAEMON));
  EXPERTD_RETURN_IF_ERROR(CheckEnum("entry", options.entry, EXPERTD_ENTRY_GRPC));
  if (options.staging_bytes > kMaxHeapBytes) {
    return absl::InvalidArgumentError(absl::StrFormat("`staging_bytes` is %d; the most is %d",
                                                      options.staging_bytes, kMaxHeapBytes));
  }
  if (options.timeout_ms >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`timeout_ms` is %d; it must not be negative", options.timeout_ms));
}

absl::StatusOr<expertd_placement> ChoosePlacement(expertd_placement given) {
  const char* variable = std::getenv("EXPERTD_PLACEMENT");
  if (variable == nullptr || *variable == '\0') return given;
  const std::string_view name = variable;
  if (name == "auto") return EXPERTD_PLACEMENT_AUTO;
  if (name == "inline") return EXPERTD_PLACEMENT_INLINE;
  if (name == "daemon") return EXPERTD_PLACEMENT_DAEMON;
  return absl::InvalidArgumentError(
      absl::StrFormat("$EXPERTD_PLACEMENT is \"%s\"; it must be auto, inline or daemon", variable));
}

std::string GivenOrVariable(const char* given, const char* variable) {
  const char* text = given != nullptr && *given != '\0' ? given : std::getenv(variable);
  return text == nullptr ? "" : text;
}

}  // namespace

absl::StatusOr<Settings> MakeSettings(const expertd_join_options& options) {
  EXPERTD_RETURN_IF_ERROR(CheckOptions(options));
  const bool on_gpu = options.backend == EXPERTD_BACKEND_CUDA;
  Settings settings{.options = options,
                    .backend = on_gpu ? BackendKind::kCuda : BackendKind::kCpu,
                    .device = options.device == nullptr ? "" : options.device};
  EXPERTD_ASSIGN_OR_RETURN(settings.options.placement, ChoosePlacement(options.placement));
  EXPERTD_ASSIGN_OR_RETURN(settings.socket, SocketPath(options.socket ? options.socket : ""));
  settings.rendezvous = GivenOrVariable(options.rendezvous, "EXPERTD_RENDEZVOUS");
  settings.transport = GivenOrVariable(options.transport, "EXPERTD_TRANSPORT");
  settings.daemon_wait =
      options.timeout_ms == 0 ? kDefaultDaemonWait : absl::Milliseconds(options.timeout_ms);
  return settings;
}

}  // namespace expertd::client

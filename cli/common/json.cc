#include "cli/common/json.h"

#include <cerrno>
#include <cstdio>

#include "base/status.h"
#include "google/protobuf/stubs/common.h"
#include "google/protobuf/util/json_util.h"

namespace expertd::cli {

absl::StatusOr<std::string> ToJsonLine(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  options.preserve_proto_field_names = true;
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  return json + "\n";
}

absl::Status Show(bool json, const google::protobuf::Message& message, const std::string& text) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string output, json ? ToJsonLine(message) : text);
  if (std::fputs(output.c_str(), stdout) == EOF || std::fflush(stdout) == EOF) {
    return absl::ErrnoToStatus(errno, "cannot write the report");
  }
  return absl::OkStatus();
}

}  // namespace expertd::cli

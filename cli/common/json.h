#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

namespace expertd::cli {

/// One line, with the field names of the .proto. Only unset messages and `optional` fields are
/// left out, so that a script finds zeros, `false` and empty lists.
absl::StatusOr<std::string> ToJsonLine(const google::protobuf::Message& message);

/// Prints the message if `json` is set, and otherwise the text.
absl::Status Show(bool json, const google::protobuf::Message& message, const std::string& text);

}  // namespace expertd::cli

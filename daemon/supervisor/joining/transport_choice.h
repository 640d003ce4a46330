#pragma once

#include <span>
#include <string>

#include "daemon/transport/common/transport.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// Accepts "auto" too. `what` names the text in an error.
absl::Status CheckTransportName(const char* what, const std::string& name);

/// Sets the table's transport and its reason, from what each rank has asked for and found.
absl::Status ChooseTransport(std::span<const v1::Enrolment> claims, v1::Table& table);

}  // namespace expertd

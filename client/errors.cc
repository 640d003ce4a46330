#include "client/errors.h"

#include <string>

#include "absl/strings/cord.h"
#include "kernels/host/failures.h"

namespace expertd::client {
namespace {

constexpr char kFailurePayload[] = "expertd/Failure";

struct ThreadError {
  std::string message;
  std::string operation;
  expertd_error error{EXPERTD_OK, "", "", -1, -1, -1};
};

thread_local ThreadError last;

}  // namespace

absl::Status WithFailure(absl::Status status, const Failure& failure) {
  const absl::string_view bytes(reinterpret_cast<const char*>(&failure), sizeof failure);
  status.SetPayload(kFailurePayload, absl::Cord(bytes));
  return status;
}

expertd_code Report(const absl::Status& status) {
  if (status.ok()) return EXPERTD_OK;
  last.message = std::string(status.message());
  last.error = {static_cast<expertd_code>(status.code()), last.message.c_str(), "", -1, -1, -1};
  if (const auto payload = status.GetPayload(kFailurePayload)) {
    Failure failure;
    std::string(*payload).copy(reinterpret_cast<char*>(&failure), sizeof failure);
    last.operation = OpName(failure.op);
    last.error.operation = last.operation.c_str();
    last.error.lane = failure.lane;
    last.error.rank = failure.fault.rank;
    last.error.sequence = static_cast<int64_t>(failure.sequence);
  }
  return last.error.code;
}

const expertd_error& LastError() { return last.error; }

}  // namespace expertd::client

#include "client/errors.h"

#include <string>

#include "absl/strings/cord.h"
#include "kernels/host/failures.h"

namespace expertd::client {
namespace {

constexpr char kFailurePayload[] = "expertd/Failure";

struct Payload {
  Failure failure;
  int own_rank;
};

struct ThreadError {
  std::string message;
  std::string operation;
  std::string field;
  expertd_error error{EXPERTD_OK, "", "", -1, -1, -1, ""};
};

thread_local ThreadError last;

void NoteFailure(const Payload& payload) {
  const auto& [fault, op, lane, sequence] = payload.failure;
  expertd_error& error = last.error;
  last.operation = OpName(op);
  error.operation = last.operation.c_str();
  error.lane = lane;
  error.rank = fault.rank;
  error.sequence = static_cast<int64_t>(sequence);
  if (fault.cause != Cause::kMismatch) return;
  last.field = FieldName(static_cast<Field>(fault.subject));
  error.field = last.field.c_str();
  error.ranks[0] = payload.own_rank;
  error.ranks[1] = fault.rank;
  error.values[0] = fault.wanted;
  error.values[1] = fault.found;
}

}  // namespace

absl::Status WithFailure(absl::Status status, const Failure& failure, int own_rank) {
  const Payload payload{failure, own_rank};
  const absl::string_view bytes(reinterpret_cast<const char*>(&payload), sizeof payload);
  status.SetPayload(kFailurePayload, absl::Cord(bytes));
  return status;
}

expertd_code ReportFailure(const absl::Status& failure) {
  last.message = std::string(failure.message());
  last.error = {
      static_cast<expertd_code>(failure.code()), last.message.c_str(), "", -1, -1, -1, ""};
  if (const auto bytes = failure.GetPayload(kFailurePayload)) {
    Payload payload{};
    std::string(*bytes).copy(reinterpret_cast<char*>(&payload), sizeof payload);
    NoteFailure(payload);
  }
  return last.error.code;
}

const expertd_error& LastError() { return last.error; }

}  // namespace expertd::client

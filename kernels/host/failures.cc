#include "kernels/host/failures.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/protocol/signals.h"

namespace expertd {
namespace {

/// Boards and headers are shared memory, so an index may be anything.
template <size_t kCount>
const char* Pick(const std::array<const char*, kCount>& names, int64_t index,
                 const char* otherwise) {
  return InRange(index, kCount) ? names[index] : otherwise;
}

const char* OpText(int64_t op) {
  return Pick(std::array{"ping", "barrier", "count", "dispatch", "combine", "send", "receive"},
              op - 1, "command");
}

const char* BufferText(int64_t buffer) {
  constexpr std::array kNames{
      "x",          "x_scales",      "x_weights",     "ids",        "weights",    "biases[0]",
      "biases[1]",  "handle",        "out",           "out_scales", "out_ids",    "out_weights",
      "out_tokens", "expert_counts", "source_counts", "missing",    "expert_ends"};
  static_assert(kNames.size() == kBuffers);
  return Pick(kNames, buffer, "a buffer");
}

const char* FieldText(int64_t field) {
  constexpr std::array kNames{"the operation",
                              "layout",
                              "format",
                              "hidden",
                              "experts",
                              "topk",
                              "max_tokens",
                              "scale_words",
                              "the handle's origin",
                              "the handle's dispatch",
                              "x_weights",
                              "tag",
                              "phase",
                              "lane",
                              "tokens",
                              "capacity",
                              "id_type",
                              "scale_layout",
                              "x_stride",
                              "a stride of x_scales",
                              "ranks",
                              "peer",
                              "bytes",
                              "alignment",
                              "padding",
                              "sum",
                              "weights",
                              "its rank"};
  static_assert(kNames.size() == static_cast<size_t>(Field::kMagic));
  return Pick(kNames, field, "a field");
}

std::string ValueText(int64_t field, int64_t value) {
  const char* name = nullptr;
  switch (static_cast<Field>(field)) {
    case Field::kOp: return OpText(value);
    case Field::kLayout:
      name = Pick(std::array{"token", "expert", "expanded"}, value, nullptr);
      break;
    case Field::kFormat:
      name = Pick(std::array{"BF16", "FP8", "cast FP8", "cast FP8 with power-of-two scales",
                             "bytes", "cast NVFP4"},
                  value, nullptr);
      break;
    case Field::kSum:
      name = Pick(std::array{"biases last", "biases first", "round once"}, value, nullptr);
      break;
    case Field::kWeights:
    case Field::kXWeights:
      name = Pick(std::array{"not given", "given", "given with whole_weights"}, value, nullptr);
      break;
    case Field::kOrigin: return absl::StrFormat("%08x", value);
    case Field::kDispatch:
      if (value == 0) return "none";
      return absl::StrFormat("%d of lane %d", (value - 1) / kLanes, (value - 1) % kLanes);
    default: break;
  }
  return name != nullptr ? name : absl::StrCat(value);
}

std::string RuleText(int64_t field) {
  switch (static_cast<Field>(field)) {
    case Field::kHidden:
      return absl::StrFormat("it must be a multiple of %d up to %d, and of %d for the NVFP4 cast",
                             kHiddenMultiple, kMaxHidden, kFp4Block);
    case Field::kExperts: return absl::StrCat("it must be 1 to ", kMaxExperts);
    case Field::kTopk: return absl::StrCat("it must be 1 to ", kMaxTopk);
    case Field::kMaxTokens:
      return absl::StrFormat(
          "it may be up to %d, for an expert layout of under 2^31 rows; that layout, split "
          "calls and the policy mask need it",
          kMaxTokens);
    case Field::kScaleWords: return absl::StrCat("it must be 0 to ", kMaxScaleWords);
    case Field::kLane: return "it must be 0 or 1, and that of the doorbell rung";
    case Field::kTokens: return absl::StrCat("it must be 0 to ", kMaxTokens);
    case Field::kCapacity: return absl::StrCat("it must be 0 to ", kMaxCapacity);
    case Field::kScaleLayout: return "that is no layout, or UE8M0 without the power-of-two cast";
    case Field::kXStride:
      return absl::StrFormat(
          "it must be a multiple of 16 bytes (8 for FP8), from one row's size up to %d",
          kMaxStride);
    case Field::kAlignment: return absl::StrCat("it must be 0 to ", kMaxAlignment);
    case Field::kPadding: return "that is no padding, or the layout is not the expanded one";
    case Field::kTag: return "it must not be negative";
    case Field::kPeer: return "it must be another rank of the group";
    case Field::kBytes: return "it must be a multiple of 4, and not negative";
    case Field::kXScalesStride: return absl::StrCat("it must be 0 to ", kMaxStride);
    default: return "no such value exists";
  }
}

std::string InPlaceText(const Fault& f) {
  return absl::StrFormat(
      "an output overlaps the rows that are sent, so %d tokens must go in one round, and a slot "
      "holds %d. Give the output memory of its own, or join with larger slots",
      f.found, f.wanted);
}

std::string RefusalText(const Fault& f) {
  const char* buffer = BufferText(f.subject);
  switch (f.cause) {
    case Cause::kBadField:
      return absl::StrFormat("%s is %d; %s", FieldText(f.subject), f.found, RuleText(f.subject));
    case Cause::kTooManyTokens:
      return absl::StrFormat("it has %d tokens, and max_tokens is %d", f.found, f.wanted);
    case Cause::kSlotTooSmall:
      return absl::StrFormat("one token needs slot_bytes of %d, and the group joined with %d",
                             f.wanted, f.found);
    case Cause::kSplitTooLarge:
      return absl::StrFormat(
          "a split call must fit one slot: this one needs slot_bytes of %d, and the group joined "
          "with %d. Make it one call, or join with larger slots",
          f.wanted, f.found);
    case Cause::kMaskTooLarge:
      return absl::StrFormat(
          "under the policy mask, max_tokens must fit one slot: this call needs slot_bytes of %d, "
          "and the group joined with %d",
          f.wanted, f.found);
    case Cause::kPipeTooSmall:
      return absl::StrFormat("it has %d bytes, and the group joined with pipe_bytes of %d", f.found,
                             f.wanted);
    case Cause::kOverlap:
      return absl::StrFormat("%s overlaps %s; give each memory of its own", buffer,
                             BufferText(f.found));
    case Cause::kInPlaceRounds: return InPlaceText(f);
    case Cause::kCountFailed: return "the count before it has failed";
    case Cause::kMissingBuffer: return absl::StrCat(buffer, " is missing");
    case Cause::kUnusedBuffer:
      return absl::StrCat(buffer, " is given, but has no meaning in this layout and format");
    case Cause::kMisaligned:
      return absl::StrFormat("%s is not aligned to %d bytes", buffer, f.wanted);
    case Cause::kUnknownRegion:
      return absl::StrFormat("%s is in region %d, which this rank does not have", buffer, f.found);
    case Cause::kOutsideRegion:
      return absl::StrFormat("%s would end at byte %d of a region of %d bytes", buffer, f.found,
                             f.wanted);
    case Cause::kReceiveMissing: return "the lane still waits for the receive half of a split call";
    case Cause::kSendMissing: return "it is a receive half, and the lane has had no send half";
    case Cause::kBadDoorbell: return "the doorbell was overwritten, and has been reset";
    default: return absl::StrCat("unknown cause ", static_cast<int>(f.cause));
  }
}

std::string HandleText(const Fault& f, const std::string& culprit) {
  if (static_cast<Field>(f.subject) == Field::kMagic) {
    return absl::StrCat("the handle of ", culprit, " is not one that a dispatch has filled");
  }
  return absl::StrFormat("the handle of %s is from a dispatch where %s was %s, not %s", culprit,
                         FieldText(f.subject), ValueText(f.subject, f.found),
                         ValueText(f.subject, f.wanted));
}

/// Describes the missing signal, if the rank was waiting for a row's signal when it gave up.
std::string SignalText(const Fault& f) {
  if (f.wanted == 0) return "";
  const auto missed = BitCast<MissedSignal>(f.wanted);
  return absl::StrFormat(
      "; signal %d of its rows has never come, and stands at %d. The kernel that raises it must be "
      "able to run beside the combine",
      missed.number - 1, missed.found);
}

absl::Status Explain(const Fault& f, const std::string& culprit, int own_rank) {
  constexpr const char* kBroken =
      ". The group takes no more operations: reset it, or leave and join again";
  const double seconds = static_cast<double>(f.found) / 1000;
  switch (f.cause) {
    case Cause::kBadExpert:
      return absl::InvalidArgumentError(
          absl::StrFormat("failed: token %d of %s has the expert id %d; ids go from -1 to %d",
                          f.subject, culprit, f.found, f.wanted - 1));
    case Cause::kMismatch:
      return absl::InvalidArgumentError(absl::StrFormat(
          "failed: ranks disagree: %s is %s on rank %d, and %s on %s%s", FieldText(f.subject),
          ValueText(f.subject, f.wanted), own_rank, ValueText(f.subject, f.found), culprit,
          static_cast<Field>(f.subject) == Field::kOrigin
              ? "; the handles are from different groups, or from before and after a reset"
              : ""));
    case Cause::kUndispatched:
      return absl::InvalidArgumentError(absl::StrFormat(
          "failed: token %d of %s has the expert id %d, to which it was not dispatched; a combine "
          "may only leave out, repeat or reorder a token's ids",
          f.subject, culprit, f.found));
    case Cause::kInPlaceCombine:
      return absl::InvalidArgumentError(absl::StrCat("failed: on ", culprit, ", ", InPlaceText(f)));
    case Cause::kOverflow:
      return absl::ResourceExhaustedError(absl::StrFormat(
          "failed: %s receives %d rows, and its capacity is %d", culprit, f.found, f.wanted));
    case Cause::kBadHandle: return absl::InvalidArgumentError("failed: " + HandleText(f, culprit));
    case Cause::kPoisonedHandle:
      return absl::FailedPreconditionError(
          absl::StrCat("failed: the handle of ", culprit, " is from a dispatch that failed"));
    case Cause::kPipeMismatch:
      return absl::InvalidArgumentError(absl::StrFormat(
          "failed: %s sent %d bytes, and the receive is for %d", culprit, f.found, f.wanted));
    case Cause::kPeerMasked:
      return absl::UnavailableError(absl::StrCat("failed: ", culprit, " is masked"));
    case Cause::kLinkDown:
      return absl::UnavailableError(absl::StrFormat(
          "failed: the network does not reach %s from rank %d%s", culprit, f.subject, kBroken));
    case Cause::kOutOfStep:
      return absl::FailedPreconditionError(
          absl::StrCat("failed: the ranks are out of step: ", culprit,
                       " had too little capacity in a dispatch, and then left out the operation "
                       "that its peers made next",
                       kBroken));
    case Cause::kMasked:
      return absl::AbortedError(absl::StrCat(
          "failed: ", culprit, " is masked, and the others go on without it", SignalText(f)));
    case Cause::kTimeout:
      return absl::DeadlineExceededError(absl::StrFormat(
          "timed out: rank %d waited %g s for %s%s%s", f.subject, seconds,
          f.subject == f.rank ? "its own rows" : culprit + ", which has not posted its part",
          SignalText(f), kBroken));
    case Cause::kPeerLeft:
      return absl::UnavailableError(
          absl::StrCat("failed: ", culprit, " has left or died", kBroken));
    case Cause::kCancelled:
      return absl::CancelledError(absl::StrCat(
          "was cancelled: ", culprit, " left, or its daemon stopped, while it waited", kBroken));
    case Cause::kCorrupt:
      return absl::DataLossError(
          absl::StrFormat("failed: rank %d found routing out of range in a handle or slot of %s%s",
                          f.subject, culprit, kBroken));
    case Cause::kEngineSilent:
      return absl::DeadlineExceededError(
          absl::StrFormat("timed out: the engine of %s did not answer the doorbell in %g s%s",
                          culprit, seconds, kBroken));
    case Cause::kEngineLost:
      return absl::UnavailableError(
          absl::StrCat("failed: the engine of ", culprit, " has ended", kBroken));
    case Cause::kCountFailed:
    case Cause::kReceiveMissing:
    case Cause::kSendMissing:
      return absl::FailedPreconditionError("was refused: " + RefusalText(f));
    default: return absl::InvalidArgumentError("was refused: " + RefusalText(f));
  }
}

}  // namespace

std::string_view OpName(Op op) { return OpText(static_cast<int>(op)); }

std::string_view BufferName(Buffer buffer) { return BufferText(buffer); }

std::string_view FieldName(Field field) { return FieldText(static_cast<int>(field)); }

std::optional<Failure> ReadFailure(const Board& board, uint64_t number) {
  const Board::Entry& entry = board.failures[number % Board::kFailures];
  if (LoadAcquire(entry.number) != number + 1) return std::nullopt;
  return entry.failure;
}

std::optional<Failure> TakeFailure(Board& board) {
  // An attempt fails if another process takes the failure first. The loop is bounded in case a
  // worker keeps overwriting the board.
  for (int attempt = 0; attempt < Board::kFailures; ++attempt) {
    const uint64_t taken = LoadAcquire(board.failures_taken);
    const std::optional<Failure> first = ReadFailure(board, taken);
    if (!first) break;
    uint64_t end = taken + 1;
    while (ReadFailure(board, end)) ++end;
    if (Replace(board.failures_taken, taken, end)) return first;
  }
  return std::nullopt;
}

std::optional<Failure> LastFailure(const Board& board) {
  uint64_t count = 0;
  for (const Board::Entry& entry : board.failures) count = Max(count, LoadAcquire(entry.number));
  return count == 0 ? std::nullopt : ReadFailure(board, count - 1);
}

absl::Status FailureStatus(const Failure& failure, const GroupNames& names) {
  const int rank = failure.fault.rank;
  std::string culprit = absl::StrCat("rank ", rank);
  if (names.describe_rank && rank >= 0) {
    const std::string detail = names.describe_rank(rank);
    if (!detail.empty()) absl::StrAppend(&culprit, " (", detail, ")");
  }
  const absl::Status status = Explain(failure.fault, culprit, names.rank);
  return {status.code(),
          absl::StrFormat("%s %d on lane %d of group \"%s\" %s",
                          OpText(static_cast<int>(failure.op)), failure.sequence, failure.lane,
                          absl::Utf8SafeCEscape(std::string(names.group)), status.message())};
}

absl::Status RefusalStatus(Op op, const Fault& fault) {
  return absl::InvalidArgumentError(
      absl::StrCat(OpText(static_cast<int>(op)), " was refused: ", RefusalText(fault)));
}

}  // namespace expertd

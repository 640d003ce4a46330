#pragma once

#include "kernels/abi/command.h"

namespace expertd {

/// Why a command was refused or an operation failed. The comments name the fields of Fault.
enum class Cause : int32_t {
  kNone,

  // Refusals: the command takes no sequence number, and no peer learns of it.
  kBadField,        ///< `subject` is a Field with the value `found`.
  kTooManyTokens,   ///< `found` tokens, and max_tokens is `wanted`.
  kSlotTooSmall,    ///< Slots have `found` bytes; the command needs `wanted`.
  kSplitTooLarge,   ///< The same, for a split call.
  kMissingBuffer,   ///< `subject` is a Buffer.
  kUnusedBuffer,    ///< `subject` is a Buffer that means nothing to this command.
  kMisaligned,      ///< `subject` is a Buffer that is not aligned to `wanted`.
  kUnknownRegion,   ///< `subject` is a Buffer in the region `found`.
  kOutsideRegion,   ///< `subject` is a Buffer that ends at `found`, in a region of `wanted` bytes.
  kReceiveMissing,  ///< The lane waits for the receive half of a split call.
  kSendMissing,     ///< A receive half came with no send half.
  kBadDoorbell,     ///< The doorbell held something that no doorbell kernel writes.
  kMaskTooLarge,    ///< As kSlotTooSmall, for a whole batch under the policy `mask`.
  kPipeTooSmall,    ///< A message has `found` bytes, and pipe_bytes is `wanted`.
  kOverlap,         ///< `subject` is an output Buffer that overlaps the Buffer `found`.
  kInPlaceRounds,   ///< In place, `found` tokens must go in one round, which has `wanted`.
  kCountFailed,     ///< The command has `after_count`, and that count has failed.

  // Failures of one operation: the group stays usable.
  kBadExpert,       ///< Token `subject` of `rank` has the id `found`, of `wanted` experts.
  kMismatch,        ///< The Field `subject` is `found` on `rank`, and `wanted` here.
  kOverflow,        ///< `found` rows came for a capacity of `wanted`.
  kBadHandle,       ///< The handle on `rank` has `found` for the Field `subject`, not `wanted`.
  kPoisonedHandle,  ///< The handle on `rank` is from a dispatch that failed.
  kPipeMismatch,    ///< `rank` sent `found` bytes to a receive of `wanted`.
  kPeerMasked,      ///< `rank`, the other end of a pipeline, is masked.
  kUndispatched,    ///< Token `subject` of `rank` has the id `found` only in the combine.
  kInPlaceCombine,  ///< As kInPlaceRounds, but found from the handle on `rank`.

  // Failures that break the group. `subject` is the rank that found them.
  kTimeout,       ///< `rank` was awaited for `found` milliseconds.
  kPeerLeft,      ///< `rank` is gone.
  kCancelled,     ///< `rank` left, or the daemon stopped, during the operation.
  kCorrupt,       ///< Routing that `rank` published, or keeps in its handle, is out of range.
  kEngineSilent,  ///< The engine of `rank` did not answer the doorbell in `found` milliseconds.
  kEngineLost,    ///< The engine of `rank` has ended.
  kLinkDown,      ///< The network does not reach `rank`. Board::detail says why.
  kOutOfStep,     ///< `rank` overflowed in a dispatch, and then left out its peers' next operation.
  kMasked,        ///< `rank`, this one, is masked: the others go on without it.
};

/// The fields up to kTag are those of an Agreement.
enum class Field : int32_t {
  kOp,
  kLayout,
  kFormat,
  kHidden,
  kExperts,
  kTopk,
  kMaxTokens,
  kScaleWords,
  kOrigin,
  kDispatch,
  kXWeights,
  kTag,
  kPhase,
  kLane,
  kTokens,
  kCapacity,
  kIdType,
  kScaleLayout,
  kXStride,
  kXScalesStride,
  kRanks,
  kPeer,
  kBytes,
  kAlignment,
  kPadding,
  kSum,
  kWeights,
  kRank,
  kMagic,
};

struct Fault {
  Cause cause = Cause::kNone;
  /// The rank at fault; -1 in a refusal, where that is the caller.
  int32_t rank = -1;
  int64_t subject = 0;
  int64_t found = 0;
  int64_t wanted = 0;

  EXPERTD_HD explicit operator bool() const { return cause != Cause::kNone; }
  EXPERTD_HD bool breaks_group() const { return cause >= Cause::kTimeout; }
};

/// A fault, and the operation that it ended.
struct Failure {
  Fault fault;
  Op op{};
  int32_t lane = 0;
  uint64_t sequence = 0;
};

}  // namespace expertd

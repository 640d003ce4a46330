#include "client/tally.h"

#include "absl/strings/str_format.h"
#include "client/arguments.h"

namespace expertd::client {
namespace {

absl::Status CheckAligned(const void* buffer, const char* name, uintptr_t alignment) {
  if (reinterpret_cast<uintptr_t>(buffer) % alignment == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`%s` at %p is not aligned to %d bytes", name, buffer, alignment));
}

}  // namespace

absl::StatusOr<TallyJob> MakeTallyJob(const expertd_tally_args& args, int ranks) {
  const auto id_type = ReadEnum<int32_t>(args.id_type);
  EXPERTD_RETURN_IF_ERROR(CheckRange("tokens", args.tokens, 0, kMaxTokens));
  EXPERTD_RETURN_IF_ERROR(CheckRange("topk", args.topk, 1, kMaxTopk));
  EXPERTD_RETURN_IF_ERROR(CheckRange("experts", args.experts, 1, kMaxExperts));
  EXPERTD_RETURN_IF_ERROR(CheckRange("id_type", id_type, 0, EXPERTD_IDS_INT64));
  if (args.tokens != 0) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(args.ids, "ids"));
    EXPERTD_RETURN_IF_ERROR(CheckAligned(args.ids, "ids", id_type == EXPERTD_IDS_INT64 ? 8 : 4));
  }
  EXPERTD_RETURN_IF_ERROR(CheckAligned(args.rank_counts, "rank_counts", 4));
  EXPERTD_RETURN_IF_ERROR(CheckAligned(args.expert_counts, "expert_counts", 4));
  EXPERTD_RETURN_IF_ERROR(
      CheckAligned(args.checked_ids, "checked_ids", id_type == EXPERTD_IDS_INT64 ? 8 : 4));
  static_assert(kMiscountedId == EXPERTD_MISCOUNTED_ID);
  return TallyJob{.tokens = args.tokens,
                  .topk = args.topk,
                  .ranks = ranks,
                  .experts = args.experts,
                  .id_type = static_cast<IdType>(id_type),
                  .ids = args.ids,
                  .rank_counts = args.rank_counts,
                  .expert_counts = args.expert_counts,
                  .token_in_rank = args.token_in_rank,
                  .checked_ids = args.checked_ids};
}

}  // namespace expertd::client

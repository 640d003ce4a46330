#include "tests/soak/case.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/operations/combine.h"

namespace expertd::test {
namespace {

constexpr int kMaxTrips = 3;
constexpr int kMaxCallsOfATrip = 3;
static_assert(kMaxTrips * kMaxCallsOfATrip <= kMaxPieces);

/// The largest buffer of expert rows on any rank, as a combine takes it.
int64_t ExpertRowBytes(const reference::Batch& batch) {
  int64_t rows = 0;
  for (int rank = 0; rank < batch.ranks(); ++rank) {
    const int capacity = batch.by_expert() ? 0 : reference::MakePlan(batch, rank).capacity;
    rows = std::max(rows, reference::OutputRows(batch, rank, capacity));
  }
  return rows * 2 * batch.shape.hidden;
}

/// Most batches are small, since faults of order show in the number of operations and not in their
/// size. None needs SparseRows.
reference::Batch SmallRandomBatch(Dice& shared, Rank& rank) {
  const int bytes = shared.Below(16) == 0 ? 2 << 20 : (32 << 10) << shared.Below(4);
  while (true) {
    reference::Batch batch = RandomBatch(shared, rank, 4 * bytes);
    if (ExpertRowBytes(batch) <= bytes) return batch;
  }
}

/// Staging may leave anything in padding and in the tiles' unused words, so no two runs need agree.
Options Repeatable(Options options, const Rank& rank) {
  if (!rank.mode().staged) return options;
  if (options.padding == EXPERTD_PADDING_NONE) options.padding = EXPERTD_PADDING_ZERO;
  if (options.scale_layout == EXPERTD_SCALES_TILED) options.scale_layout = EXPERTD_SCALES_BY_ROW;
  return options;
}

Piece PieceOf(const Call& call) {
  const std::span<std::byte> memory = call.block().memory();
  Piece piece = {.live = reinterpret_cast<Word*>(memory.data()),
                 .words = static_cast<uint32_t>(memory.size() / sizeof(Word))};
  const auto* dispatch = dynamic_cast<const Dispatch*>(&call);
  if (dispatch != nullptr && dispatch->handle_bytes() != 0) {
    piece.handle_begin = static_cast<const Word*>(dispatch->args().handle) - piece.live;
    piece.handle_end = piece.handle_begin + CeilDiv(dispatch->handle_bytes(), sizeof(Word));
  }
  return piece;
}

}  // namespace

Case::Case(Checker& checker, uint32_t number, uint64_t seed, int lane)
    : checker_(checker), rank_(checker.rank()), lane_(lane), comparison_{.number = number} {
  Dice shared(seed);
  Dice own(shared.Bits() + rank_.id());
  for (int trips = 1 + shared.Below(kMaxTrips); trips > 0; --trips) AddTrip(shared, own);
  for (const std::unique_ptr<Call>& call : calls_) {
    const auto add = [&](expertd_phase phase) {
      steps_.push_back({call.get(), phase, own.Below(4) == 0});
    };
    add(call->options().split ? call->first_half() : EXPERTD_PHASE_BOTH);
    if (call->options().split) add(EXPERTD_PHASE_RECEIVE);
  }
}

/// Adds a dispatch, perhaps a second one by its handle, and a combine. Each takes a random place
/// behind the one before it, so the trips of a case interleave.
void Case::AddTrip(Dice& shared, Dice& own) {
  int place = 0;
  const auto add = [&](std::unique_ptr<Call> call) {
    place += shared.Below(static_cast<int>(calls_.size()) - place + 1);
    calls_.insert(calls_.begin() + place++, std::move(call));
  };
  reference::Batch batch = batches_.emplace_back(SmallRandomBatch(shared, rank_));
  const auto draw = [&] {
    return Repeatable(RandomOptions(shared, own, rank_, batch, lane_), rank_);
  };
  auto first = std::make_unique<Dispatch>(rank_, batch, draw());
  const Dispatch& routed = *first;
  add(std::move(first));
  if (shared.Below(4) == 0) {
    ++batch.seed;
    Options options = draw();
    options.spare_rows = routed.options().spare_rows;
    add(std::make_unique<Dispatch>(rank_, batch, options, &routed));
  }
  add(std::make_unique<Combine>(routed, batch, draw()));
}

absl::Status Case::Issue() {
  for (const Step& step : steps_) {
    if (step.delayed) EXPERTD_RETURN_IF_ERROR(checker_.Delay(lane_));
    EXPERTD_RETURN_IF_ERROR(step.call->Issue(step.phase));
  }
  return absl::OkStatus();
}

absl::StatusOr<const Word*> Case::Snapshot(const Piece& piece) {
  const uint64_t bytes = piece.words * sizeof(Word);
  EXPERTD_ASSIGN_OR_RETURN(Mapping copy, rank_.Take(Memory::kSharedFd, bytes));
  EXPERTD_RETURN_IF_ERROR(rank_.device().Copy(copy.get(), piece.live, bytes, rank_.stream(lane_)));
  return reinterpret_cast<const Word*>(snapshots_.emplace_back(std::move(copy)).get());
}

absl::Status Case::Prove() {
  for (const std::unique_ptr<Call>& call : calls_) {
    EXPERTD_RETURN_IF_ERROR(call->prepared());
    if (call->sparse()) return absl::InternalError("too large for a case: " + call->Describe());
    Piece& piece = comparison_.pieces[comparison_.count++] = PieceOf(*call);
    EXPERTD_ASSIGN_OR_RETURN(piece.before, Snapshot(piece));
  }
  EXPERTD_RETURN_IF_ERROR(Issue());
  EXPERTD_RETURN_IF_ERROR(rank_.Quiet(lane_));
  for (int index = 0; index < comparison_.count; ++index) {
    if (const absl::Status status = calls_[index]->Verify(); !status.ok()) {
      return {status.code(), absl::StrCat(status.message(), "\n  ", calls_[index]->Describe())};
    }
    Piece& piece = comparison_.pieces[index];
    EXPERTD_ASSIGN_OR_RETURN(piece.after, Snapshot(piece));
  }
  EXPERTD_RETURN_IF_ERROR(checker_.Compare(comparison_, lane_));
  const Calls run = [this] {
    EXPERTD_RETURN_IF_ERROR(Issue());
    return checker_.Compare(comparison_, lane_);
  };
  EXPERTD_ASSIGN_OR_RETURN(replay_, Record(rank_, lane_, run));
  return absl::OkStatus();
}

std::string Case::Describe(const Findings& findings) const {
  const Call& call = *calls_[findings.piece];
  return absl::StrCat("at ", call.block().Describe(findings.word * sizeof(Word)), " in call ",
                      findings.piece, " of case ", number(), ", a ",
                      dynamic_cast<const Dispatch*>(&call) != nullptr ? "dispatch" : "combine",
                      "\n  ", call.Describe());
}

}  // namespace expertd::test

#include "client/lane.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "absl/strings/str_format.h"
#include "client/commands.h"
#include "client/member.h"
#include "kernels/abi/geometry.h"

namespace expertd::client {
namespace {

/// Below this size, sending rows while the host awaits the counts does not repay the extra launch.
constexpr int64_t kLeastEarlyBytes = int64_t{2} << 20;

expertd_dispatch_args WithoutOutputs(expertd_dispatch_args args) {
  args.capacity = 0;
  args.out = args.out_scales = args.out_ids = args.out_weights = nullptr;
  args.out_tokens = args.expert_counts = args.source_counts = nullptr;
  args.missing = args.expert_ends = nullptr;
  args.launch.phase = EXPERTD_PHASE_BOTH;
  args.after_count = 1;
  return args;
}

bool PaysToSendEarly(const Member& member, const expertd_dispatch_args& args) {
  const Shape shape = ToShape(args.shape);
  const int64_t bytes = int64_t{args.tokens} * shape.hidden * (TakesBytes(shape.format) ? 1 : 2);
  if (args.handle == nullptr || shape.layout != Layout::kToken || bytes < kLeastEarlyBytes) {
    return false;
  }
  // Rows in the heap are better sent zero-copy, which only a fused call can do.
  const View& view = member.view();
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(args.x) - reinterpret_cast<uintptr_t>(view.heap());
  return !view.layout.relayed() && offset >= view.layout.heap_bytes;
}

absl::Status Held(int lane) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "lane %d waits for the receive half of a split call; each of the two lanes holds one such "
      "call, so run that half first",
      lane));
}

absl::Status NotBegun() {
  return absl::FailedPreconditionError(
      "the lane has no exact dispatch at that step; call expertd_begin_exact(), then "
      "expertd_await_counts() until the counts have landed, and then expertd_end_exact()");
}

}  // namespace

void Lane::Forget() {
  awaits_receive_ = false;
  exact_ = Exact::kNone;
}

absl::Status Lane::Submit(Member& member, const Command& command, const expertd_launch& launch,
                          const RowSignals& signals) {
  const bool is_operation = command.op != Op::kPing && !IsPipe(command.op);
  // A signalled combine bypasses the doorbell kernel, which is what would notice a command that has
  // started. So the host must check that the lane is free.
  const bool signalled = signals.words != nullptr;
  if ((order_ != nullptr || signalled) && is_operation && awaits_receive_ &&
      command.phase != Phase::kReceive) {
    return Held(command.lane);
  }
  const auto submit = [&] { return member.Submit(command, launch, signals); };
  EXPERTD_RETURN_IF_ERROR(order_ == nullptr ? submit()
                          : signalled       ? order_->Overtake(launch.stream, submit)
                                            : order_->Follow(launch.stream, submit));
  if (HasShape(command.op)) {
    awaits_receive_ = command.phase != Phase::kBoth && command.phase != Phase::kReceive;
  }
  return absl::OkStatus();
}

absl::Status Lane::BeginExact(Member& member, const expertd_dispatch_args& args) {
  if (exact_ == Exact::kCounting) return NotBegun();
  if (member.streams().IsCaptured(args.launch.stream)) {
    return absl::InvalidArgumentError(
        "a graph cannot capture a dispatch that waits for its counts; state the most rows in "
        "`capacity`");
  }
  if (awaits_receive_) return Held(args.launch.lane);
  exact_ = Exact::kNone;
  begun_ = WithoutOutputs(args);
  EXPERTD_RETURN_IF_ERROR(Count(member));
  exact_ = Exact::kCounting;
  expertd_dispatch_args half = begun_;
  half.launch.phase = EXPERTD_PHASE_SEND;
  // If the batch does not fit a slot, this send half is refused, and Deliver() sends it in rounds.
  sent_early_ =
      PaysToSendEarly(member, half) && Submit(member, DispatchCommand(half), half.launch).ok();
  return absl::OkStatus();
}

absl::Status Lane::Count(Member& member) {
  const View& view = member.view();
  const Shape shape = ToShape(begun_.shape);
  const bool by_source = shape.layout != Layout::kExpert;
  const auto experts = ExpertMap::For(std::clamp(shape.experts, 1, kMaxExperts), view.ranks());
  const int lane = begun_.launch.lane;
  const int sources = by_source ? view.ranks() : 0;
  landing_.Clear(member.board().counts[lane], sources, experts.count(view.rank));
  expertd_dispatch_args count = begun_;
  count.handle = nullptr;
  count.after_count = 0;
  count.source_counts = by_source ? view.board->counts[lane] : nullptr;
  count.expert_counts = view.board->counts[lane] + sources;
  return Submit(member, CountCommand(count), count.launch);
}

absl::StatusOr<expertd_counts> Lane::AwaitCounts(Member& member, absl::Duration limit,
                                                 int32_t* expert_counts) {
  if (exact_ == Exact::kNone) return NotBegun();
  EXPERTD_ASSIGN_OR_RETURN(const bool landed,
                           landing_.Await(member.streams(), begun_.launch.stream, limit));
  if (!landed) return expertd_counts{};
  exact_ = Exact::kCounted;
  const std::span by_source = landing_.by_source();
  const std::span by_expert = landing_.by_expert();
  const int32_t tokens = std::reduce(by_source.begin(), by_source.end());
  if (expert_counts != nullptr) std::ranges::copy(by_expert, expert_counts);
  int64_t rows = 0;
  for (const int32_t count : by_expert) rows += AlignUp(count, Max(begun_.alignment, 1));
  return expertd_counts{.landed = 1,
                        .tokens = tokens,
                        .rows = begun_.shape.layout == EXPERTD_LAYOUT_TOKEN ? tokens : rows};
}

absl::Status Lane::EndExact(Member& member, const expertd_dispatch_args* args) {
  if (exact_ != Exact::kCounted) return NotBegun();
  exact_ = Exact::kNone;
  if (args == nullptr) return KeepInStep(member);
  absl::Status status = Deliver(member, *args);
  if (!status.ok()) KeepInStep(member).IgnoreError();
  return status;
}

absl::Status Lane::Deliver(Member& member, expertd_dispatch_args args) {
  args.launch = begun_.launch;
  // The host cannot tell a failed count from an earlier failure, so the kernel checks.
  args.after_count = 1;
  if (sent_early_) {
    args.launch.phase = EXPERTD_PHASE_RECEIVE;
    if (args.handle != nullptr && args.handle != begun_.handle) {
      const uint64_t sent =
          HandleLayout::For(ToShape(begun_.shape), member.view().ranks(), begun_.tokens, 0).bytes;
      EXPERTD_RETURN_IF_ERROR(
          member.streams().Copy(args.handle, begun_.handle, sent, args.launch.stream));
    }
  }
  return Submit(member, DispatchCommand(args), args.launch);
}

// Keeps the ranks in step when this rank gives up an exact dispatch. After a successful count the
// peers go on to dispatch, and that must not pair with this rank's next call. If this rank has sent
// its rows, it runs the receive half with no capacity. Otherwise it runs an empty count, whose
// mismatch fails the peers at once.
absl::Status Lane::KeepInStep(Member& member) {
  expertd_dispatch_args args = begun_;
  if (sent_early_) return Deliver(member, args);
  args.tokens = 0;
  args.handle = nullptr;
  return Submit(member, CountCommand(args), args.launch);
}

}  // namespace expertd::client

#pragma once

#include <atomic>
#include <memory>

#include "client/landing.h"
#include "client/stream_order.h"
#include "expertd/expertd.h"
#include "kernels/protocol/signals.h"

namespace expertd::client {

class Member;

/// What the host knows of one of a rank's lanes: whether a split call holds it, the order of its
/// streams, and a dispatch that waits for its counts. The public header has each call's contract.
/// One thread at a time submits to it.
class Lane {
 public:
  /// From now on each command follows `order`, and none comes between the halves of a split call.
  void KeepOrder(std::shared_ptr<StreamOrder> order) { order_ = std::move(order); }
  bool awaits_receive() const { return awaits_receive_; }
  /// A reset forgets the calls that are half done.
  void Forget();

  /// Member::Submit(), in the lane's order.
  absl::Status Submit(Member& member, const Command& command, const expertd_launch& launch,
                      const RowSignals& signals = {});

  absl::Status BeginExact(Member& member, const expertd_dispatch_args& args);
  absl::StatusOr<expertd_counts> AwaitCounts(Member& member, absl::Duration limit,
                                             int32_t* expert_counts);
  /// `args` is null for a dispatch that the caller gives up.
  absl::Status EndExact(Member& member, const expertd_dispatch_args* args);

 private:
  enum class Exact { kNone, kCounting, kCounted };

  absl::Status Count(Member& member);
  absl::Status Deliver(Member& member, expertd_dispatch_args args);
  absl::Status KeepInStep(Member& member);

  std::shared_ptr<StreamOrder> order_;
  std::atomic<bool> awaits_receive_ = false;

  Exact exact_ = Exact::kNone;
  /// The exact dispatch's inputs and first handle, without outputs.
  expertd_dispatch_args begun_{};
  bool sent_early_ = false;
  Landing landing_;
};

}  // namespace expertd::client

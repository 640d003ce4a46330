#pragma once

#include <string>

#include "base/status.h"
#include "daemon/common/settings.h"
#include "expertd/v1/worker.pb.h"
#include "kernels/abi/window.h"

namespace expertd {

/// A join request that has been validated, but not yet compared with other ranks'.
struct JoinPlan {
  /// With the daemon's settings in place of defaults, except that of `sms`.
  v1::JoinRequest asked;
  /// `asked`, with the placement resolved.
  v1::JoinRequest request;
  WindowLayout layout{};
  std::string placement_reason;

  int rank() const { return request.rank(); }
  absl::Duration timeout() const { return absl::Milliseconds(request.timeout_ms()); }
};

/// The plan for a group that lies on one node.
absl::StatusOr<JoinPlan> PlanJoin(const v1::JoinRequest& request, const Settings& settings);
/// The plan for the request `asked`, in a group of `nodes` nodes that uses `transport`.
absl::StatusOr<JoinPlan> SettleJoin(const v1::JoinRequest& asked, int nodes = 1,
                                    const std::string& transport = "");

/// Fails if a node with `local_ranks` of the group could never hold their windows. The CPU backend
/// takes pages only as they are written, so it would otherwise run until a process is killed.
absl::Status CheckWindowsFit(const JoinPlan& plan, int local_ranks);

/// Fails, with both ranks and both values, if the two cannot be in one group.
absl::Status CheckAgreement(const JoinPlan& present, const JoinPlan& newcomer);

/// JoinResponse.warning, for a plan whose placement is settled.
std::string WarningOfPlacement(const JoinPlan& plan, bool engine_is_time_sliced);

}  // namespace expertd

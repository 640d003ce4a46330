#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/report.pb.h"
#include "cli/bench/gpu.h"
#include "cli/bench/hosts.h"
#include "cli/bench/options.h"
#include "cli/bench/team.h"
#include "cli/common/admin_client.h"
#include "expertd/client.h"
#include "kernels/host/backend.h"

namespace expertd::cli {

/// One rank of the bench's group, with its device, stream and memory.
class Member {
 public:
  /// `plan` and `team` outlive the member.
  static absl::StatusOr<std::unique_ptr<Member>> Join(const Plan& plan, const Team& team, int rank,
                                                      uint64_t heap_bytes);

  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  /// Lets what is queued end, leaves the group, and only then frees memory.
  ~Member();

  const Plan& plan() const { return plan_; }
  const Team& team() const { return team_; }
  int rank() const { return rank_; }
  /// Whether it is the first of its host.
  bool leads() const { return rank_ == plan_.first_rank(); }
  const AdminClient& daemon() const { return daemon_; }
  Backend& backend() { return *backend_; }
  Stream stream() const { return stream_.get(); }
  Group& group() { return *group_; }

  bool on_gpu() const { return plan_.options.backend == EXPERTD_BACKEND_CUDA; }
  /// Whether a call only queues its operation. Otherwise it has ended when the call returns.
  bool asynchronous() const { return on_gpu() && plan_.options.entry == EXPERTD_ENTRY_DOORBELL; }
  /// Whether the processes of an operation take turns on a GPU, at milliseconds a turn.
  bool time_sliced() const;

  /// Memory for operations, where the plan wants it. It lasts as long as the member.
  absl::StatusOr<std::byte*> Allocate(uint64_t bytes);

  /// Over the ranks of all hosts, which call them together with values that are not negative.
  absl::StatusOr<double> Max(double value);
  absl::StatusOr<double> Sum(double value);
  /// Only with --node.
  const Hosts& hosts() const { return *hosts_; }

  /// A report that describes the group and holds no result yet.
  Report NewReport() const;

 private:
  Member(const Plan& plan, const Team& team, int rank) : plan_(plan), team_(team), rank_(rank) {}

  absl::Status OpenDevice();
  absl::StatusOr<std::string> FindRendezvous() const;
  /// Folds each host's `value`, and gives all ranks the result.
  absl::StatusOr<double> AcrossHosts(double value, double (*fold)(double, double));
  bool engine_runs_commands() const;

  const Plan& plan_;
  const Team& team_;
  const int rank_;
  AdminClient daemon_;
  GpuUse gpu_use_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<void> stream_;
  std::vector<Mapping> own_memory_;
  std::optional<Group> group_;
  std::optional<Hosts> hosts_;
};

}  // namespace expertd::cli

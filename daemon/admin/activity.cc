#include "daemon/admin/activity.h"

#include <algorithm>
#include <array>

#include "kernels/abi/geometry.h"

namespace expertd {
namespace {

using Durations = std::vector<uint64_t>;

/// By Op: the kernels' time in each operation of the last ten seconds in which the rank ran any.
std::array<Durations, Records::kOps> RecentDurations(const Records& records) {
  constexpr uint64_t kRecentNs = 10'000'000'000;
  const std::vector<PastCommand> commands = PastCommands(records);
  uint64_t newest = 0;
  for (const PastCommand& command : commands) newest = std::max(newest, command.ended_ns);

  std::array<Durations, Records::kOps> durations;
  std::array<uint64_t, kLanes> send_half{};
  for (const PastCommand& command : commands) {
    const uint64_t own = command.ended_ns - command.began_ns;
    if (command.phase == Phase::kSend) {
      send_half[command.lane] = own;
    } else if (newest - command.ended_ns <= kRecentNs) {
      const uint64_t before = command.phase == Phase::kReceive ? send_half[command.lane] : 0;
      durations[static_cast<int>(command.op)].push_back(before + own);
    }
  }
  return durations;
}

void AddOperations(const Records& records, v1::RankActivity& activity) {
  std::array<Durations, Records::kOps> durations = RecentDurations(records);
  for (int op = v1::OPERATION_BARRIER; op <= v1::OPERATION_RECEIVE; ++op) {
    const OpTotals& totals = records.totals[op];
    if (totals.successes == 0 && totals.failures == 0) continue;
    v1::OperationActivity& operation = *activity.add_operations();
    operation.set_operation(static_cast<v1::Operation>(op));
    operation.set_successes(totals.successes);
    operation.set_failures(totals.failures);
    operation.set_busy_ns(totals.busy_ns);
    operation.set_tokens(totals.tokens);

    Durations& sorted = durations[op];
    if (sorted.empty()) continue;
    std::ranges::sort(sorted);
    const auto percentile = [&](size_t percent) {
      return sorted[(sorted.size() * percent + 99) / 100 - 1];
    };
    operation.set_p50_ns(percentile(50));
    operation.set_p99_ns(percentile(99));
    operation.set_max_ns(sorted.back());
  }
}

void AddExperts(const RankBoard& rank, const Records& records, v1::RankActivity& activity) {
  if (records.experts == 0 || records.experts > kMaxExperts) return;
  const auto experts = ExpertMap::For(static_cast<int>(records.experts), rank.ranks);
  activity.set_first_expert(experts.first(rank.rank));
  activity.mutable_expert_tokens()->Add(records.expert_tokens,
                                        records.expert_tokens + experts.count(rank.rank));
}

void AddPeers(const RankBoard& rank, const RecordsCopy& copy, v1::RankActivity& activity) {
  for (int other = 0; other < rank.ranks; ++other) {
    if (other == rank.rank) continue;
    v1::PeerActivity& peer = *activity.add_peers();
    peer.set_rank(other);
    peer.set_waited_ns(copy.waited_ns[other]);
    peer.set_put_bytes(copy.links[other].put_bytes);
    peer.set_puts(copy.links[other].puts);
    peer.set_signals(copy.links[other].signals);
  }
}

}  // namespace

v1::ActivityResponse GatherActivity(std::span<const RankBoard> ranks) {
  v1::ActivityResponse response;
  ForEachRecords(ranks, [&](const RankBoard& rank, const RecordsRead& read) {
    v1::RankActivity& activity = *response.add_ranks();
    activity.set_group(rank.group);
    activity.set_rank(rank.rank);
    activity.set_stale(read.stale);
    AddOperations(read.copy->records, activity);
    AddExperts(rank, read.copy->records, activity);
    AddPeers(rank, *read.copy, activity);
  });
  return response;
}

}  // namespace expertd

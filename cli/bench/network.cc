#include "cli/bench/network.h"

#include <array>
#include <set>

#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "daemon/transport/raw_bandwidth.h"

namespace expertd::cli {
namespace {

/// What all ranks have put since the join.
absl::StatusOr<double> BytesPut(Member& member) {
  // Once every rank's operations have ended, all their puts have been counted.
  EXPERTD_RETURN_IF_ERROR(member.group().Quiet(member.stream()));
  EXPERTD_RETURN_IF_ERROR(member.Sum(0).status());
  for (int attempt = 0; attempt < 10; ++attempt) {
    EXPERTD_ASSIGN_OR_RETURN(const auto activity, member.daemon().Activity(member.plan().group));
    for (const v1::RankActivity& rank : activity.ranks()) {
      if (rank.rank() != member.rank() || rank.stale()) continue;
      double bytes = 0;
      for (const v1::PeerActivity& peer : rank.peers())
        bytes += static_cast<double>(peer.put_bytes());
      return member.Sum(bytes);
    }
  }
  return absl::InternalError("the engine does not give its transport's counters");
}

/// How often the rank's tokens must cross to another node.
double Crossings(const Plan& plan, const reference::Batch& batch, int rank) {
  double crossings = 0;
  for (int token = 0; token < batch.tokens(rank); ++token) {
    std::set<int> nodes;
    for (const int32_t expert : batch.IdsOf(rank, token)) {
      if (expert >= 0) nodes.insert(plan.NodeOf(batch.RankOf(expert)));
    }
    nodes.erase(plan.NodeOf(rank));
    crossings += static_cast<double>(nodes.size());
  }
  return crossings;
}

/// The overrides that the private daemons were given.
TransportOptions Overrides(const BenchOptions& options) {
  TransportOptions overrides;
  for (const std::string& flag : options.daemon_flags) {
    if (flag.starts_with("--"))
      overrides.insert(absl::StrSplit(flag.substr(2), absl::MaxSplits('=', 1)));
  }
  return overrides;
}

/// The bytes a second that this rank sends while it trades with its counterpart on the next or the
/// previous host; 0 if it has none.
absl::StatusOr<double> TradeWithCounterpart(Member& member, const std::string& transport) {
  constexpr uint64_t kBytes = uint64_t{256} << 20;
  const Plan& plan = member.plan();
  const int other = *plan.options.node ^ 1;
  if (other >= plan.options.nodes) return 0;
  const int peer = plan.node_starts[other] + member.rank() - plan.first_rank();
  if (peer >= plan.node_starts[other + 1]) return 0;

  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse daemon, member.daemon().Status());
  std::string host = daemon.peer_address().substr(0, daemon.peer_address().rfind(':'));
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  EXPERTD_ASSIGN_OR_RETURN(const auto link, RawLink::Open(transport, Overrides(plan.options), host,
                                                          other % 2, &member.backend()));
  const std::array ends = {member.rank(), peer};
  EXPERTD_ASSIGN_OR_RETURN(const auto endpoint_addresses,
                           member.hosts().Gather(ends, link->endpoint_address()));
  EXPERTD_RETURN_IF_ERROR(link->Connect(endpoint_addresses[1]));
  EXPERTD_RETURN_IF_ERROR(member.hosts().Gather(ends, "connected").status());
  const absl::Time deadline = SteadyNow() + absl::Milliseconds(plan.options.timeout_ms);
  EXPERTD_RETURN_IF_ERROR(link->Measure(kBytes / 8, deadline).status());
  EXPERTD_ASSIGN_OR_RETURN(const double rate, link->Measure(kBytes, deadline));
  EXPERTD_RETURN_IF_ERROR(member.hosts().Gather(ends, "measured").status());
  return rate;
}

/// In bytes a second, for all ranks; 0 for a transport that has no provider.
absl::StatusOr<double> ProviderBandwidth(Member& member, Report& report) {
  const Plan& plan = member.plan();
  const std::string transport = member.group().info().transport;
  if (transport != "fabric" && transport != "verbs") return 0;
  double own = 0;
  if (!plan.options.node) {
    if (member.leads()) {
      EXPERTD_ASSIGN_OR_RETURN(
          own, MeasureRawBandwidth(transport, Overrides(plan.options), plan.ranks / 2));
    }
    return member.Sum(own);
  }
  EXPERTD_ASSIGN_OR_RETURN(own, TradeWithCounterpart(member, transport));
  EXPERTD_ASSIGN_OR_RETURN(const double all, member.Sum(own));
  EXPERTD_ASSIGN_OR_RETURN(const double traders, member.Sum(own > 0 ? 1 : 0));
  EXPERTD_ASSIGN_OR_RETURN(const double fastest, member.Max(own));
  EXPERTD_ASSIGN_OR_RETURN(const double gap, member.Max(own > 0 ? fastest - own : 0));
  const bool is_slowest = own > 0 && fastest - own == gap;
  EXPERTD_ASSIGN_OR_RETURN(const double slowest, member.Max(is_slowest ? member.rank() : 0));
  report.set_provider_slowest_rank(static_cast<int>(slowest));
  report.set_provider_slowest_gb_per_s((fastest - gap) / 1e9);
  return all / traders * plan.ranks;
}

absl::Status DescribeLinks(const Member& member, Report& report) {
  if (!member.leads()) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, member.daemon().Status());
  for (const v1::GroupStatus& group : status.groups()) {
    if (group.name() != member.plan().group) continue;
    for (const v1::RankStatus& rank : group.ranks()) {
      if (rank.link().empty()) continue;
      Report::Link& link = *report.add_links();
      link.set_rank(rank.rank());
      link.set_description(rank.link());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CountNetworkBytes(Member& member, std::span<InputSet> sets, Report& report) {
  EXPERTD_RETURN_IF_ERROR(DescribeLinks(member, report));
  EXPERTD_ASSIGN_OR_RETURN(const double at_first, BytesPut(member));
  for (InputSet& set : sets) EXPERTD_RETURN_IF_ERROR(set.Dispatch());
  EXPERTD_ASSIGN_OR_RETURN(const double dispatched, BytesPut(member));
  for (InputSet& set : sets) EXPERTD_RETURN_IF_ERROR(set.Combine());
  EXPERTD_ASSIGN_OR_RETURN(const double combined, BytesPut(member));

  double own = 0;
  for (const InputSet& set : sets) own += Crossings(member.plan(), set.batch(), member.rank());
  EXPERTD_ASSIGN_OR_RETURN(const double crossings, member.Sum(own));
  const reference::Batch& batch = sets[0].batch();
  const auto calls = static_cast<double>(sets.size());
  // A packed row has its scales, and an id and a weight for each choice.
  const int packed_bytes = batch.out_row_bytes() + 4 * batch.scale_words() + 8 * batch.shape.topk;
  report.set_dispatch_network_bytes((dispatched - at_first) / calls);
  report.set_combine_network_bytes((combined - dispatched) / calls);
  report.set_dispatch_least_bytes(crossings / calls * packed_bytes);
  report.set_combine_least_bytes(crossings / calls * 2 * batch.shape.hidden);
  if (crossings == 0) return absl::OkStatus();
  report.set_dispatch_over_least(report.dispatch_network_bytes() / report.dispatch_least_bytes());
  report.set_combine_over_least(report.combine_network_bytes() / report.combine_least_bytes());
  return absl::OkStatus();
}

absl::Status CompareWithProvider(Member& member, Report& report) {
  report.set_dispatch_network_gb_per_s(report.dispatch_network_bytes() / report.dispatch_us() /
                                       1e3);
  report.set_combine_network_gb_per_s(report.combine_network_bytes() / report.combine_us() / 1e3);
  if (member.plan().shape.layout != EXPERTD_LAYOUT_TOKEN) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const double bytes_per_second, ProviderBandwidth(member, report));
  if (bytes_per_second == 0) return absl::OkStatus();
  report.set_provider_gb_per_s(bytes_per_second / 1e9);
  report.set_dispatch_over_provider(report.dispatch_network_gb_per_s() /
                                    report.provider_gb_per_s());
  report.set_combine_over_provider(report.combine_network_gb_per_s() / report.provider_gb_per_s());
  return absl::OkStatus();
}

}  // namespace expertd::cli

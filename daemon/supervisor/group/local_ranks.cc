#include "daemon/supervisor/group/local_ranks.h"

#include <algorithm>

#include "daemon/common/process.h"
#include "proto/lifeline.h"

namespace expertd {
namespace {

/// How often /proc is asked whether an engine is stopped.
constexpr absl::Duration kEngineLook = absl::Milliseconds(100);

struct BoardEditor {
  void operator()(const action::Board::Expel& expel) const {
    page.SetDetail(expel.detail);
    page.SetAbort(Abort::kMasked);
  }
  void operator()(const action::Board::Clear&) const { page.Clear(); }
  void operator()(const action::Board::Timeout& order) const { page.SetTimeout(order.timeout); }
  void operator()(const action::Board::Verdict& verdict) const {
    page.SetDetail(verdict.finding.detail());
    page.SetVerdict(verdict.finding.revocation());
  }
  void operator()(const action::Board::Gone& gone) const { page.SetGone(gone.peer); }
  void operator()(const action::Board::Waiting& waiting) const {
    StoreRelease(page.board().waiting, waiting.ranks);
  }

  const BoardPage& page;
};

/// Whether to check for stopped engines: only if a local rank waits, or the group spans nodes.
bool EnginesMatter(const GroupState& state) {
  const auto waits = [&](int rank) {
    return std::ranges::any_of(state.rank(rank).lanes(), &v1::LaneReport::has_waiting_for);
  };
  return state.nodes() > 1 || std::ranges::any_of(state.own_ranks(), waits);
}

}  // namespace

LocalRanks::LocalRanks(const GroupState& state) {
  for (const int rank : state.own_ranks()) local_ranks_[rank];
}

const Member* LocalRanks::MemberOf(int rank) const {
  const auto local = local_ranks_.find(rank);
  return local == local_ranks_.end() ? nullptr : local->second.member.get();
}

void LocalRanks::Take(const std::shared_ptr<Member>& member) {
  LocalRank& local = at(member->rank());
  local = {.member = member,
           .window = local.window,
           .window_id = local.window_id,
           .device = local.device,
           .busy = true};
}

void LocalRanks::Adopt(Member::Adopted adopted) {
  auto file = adopted.windows.files.begin();
  int rank = adopted.first_local_rank;
  for (const uint64_t id : adopted.windows.ids) {
    LocalRank& owner = at(rank++);
    if (id > owner.window_id) std::tie(owner.window_id, owner.window) = std::pair(id, *file);
    if (id != 0) ++file;
  }
  v1::RankStatus described;
  adopted.member->Describe(described);
  LocalRank& local = at(adopted.member->rank());
  local.device = described.device();
  local.mapped = std::move(adopted.windows);
  local.member = std::move(adopted.member);
}

NodeWindows LocalRanks::WindowsBeside(const GroupState& state, int rank, bool alone) const {
  NodeWindows windows;
  const int node = state.node_of(rank);
  for (int other = state.node_starts()[node]; other < state.node_starts()[node + 1]; ++other) {
    windows.ids.push_back(alone && other != rank ? 0 : at(other).window_id);
    if (windows.ids.back() != 0) windows.files.push_back(at(other).window);
  }
  return windows;
}

void LocalRanks::Sample(GroupMachine& machine, absl::Time now) {
  const bool engines_matter = EnginesMatter(machine.state());
  for (auto& [rank, local] : local_ranks_) {
    if (local.member == nullptr) continue;
    Member& member = *local.member;
    if (engines_matter && now - local.engine_looked_at >= kEngineLook) {
      local.engine_looked_at = now;
      local.engine_stopped = !member.engine_exited() && IsStopped(member.engine_pid());
    }
    BoardSample sample = BoardSample::Of(member.page().board());
    sample.timeout = member.page().timeout();
    sample.engine_stopped = engines_matter && local.engine_stopped;
    sample.cancelled = member.cancelled();
    if (!sample.cancelled) {
      sample.worker_stopped = local.pulse.Look(LoadRelaxed(member.page().board().pulse),
                                               member.connection().peer.pid, now);
    }
    machine.Observe(rank, sample, now);
    for (const wire::LinkError& error : member.TakeLinkErrors()) {
      if (sample.cancelled) break;
      machine.OnLinkError({rank, error.peer(), error.epoch(), error.message()}, now);
    }
  }
}

void LocalRanks::Write(const action::Board& order) const {
  const Member& member = *at(order.rank).member;
  if (!member.cancelled()) std::visit(BoardEditor{member.page()}, order.write);
}

}  // namespace expertd

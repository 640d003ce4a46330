#include "daemon/supervisor/group/group.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/group/claims.h"
#include "daemon/supervisor/group/describe.h"
#include "daemon/supervisor/machines/epochs.h"
#include "daemon/supervisor/machines/succession.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// How long a call waits for other sites to hear of what it has done.
constexpr absl::Duration kNoticeLimit = absl::Seconds(2);
/// How long peers wait for a departing rank's sends to arrive. The hasty limit is for a worker that
/// has died under the policy `mask`, where the group goes on.
constexpr absl::Duration kFlushLimit = absl::Seconds(5);
constexpr absl::Duration kHastyFlushLimit = absl::Milliseconds(30);
/// The limit for each engine step of a standby rank, which waits for no peer.
constexpr absl::Duration kStandByLimit = absl::Minutes(2);

uint64_t WallStamp() { return absl::ToUnixMicros(WallNow()); }

absl::Status CheckMaskable(const GroupState& state, int rank) {
  if (!state.masks()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "group ", Quoted(state.name()), " has the policy fail, so it cannot go on without a rank"));
  }
  if (InRange(rank, state.ranks())) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`rank` is %d, but group %s has the ranks 0 to %d", rank,
                      Quoted(state.name()), state.ranks() - 1));
}

/// Gives the member the words with which its errors describe each rank.
void Introduce(const GroupState& state, Member& member) {
  std::vector<std::string> ranks(state.ranks());
  for (int rank = 0; rank < state.ranks(); ++rank) ranks[rank] = state.Describe(rank);
  member.Introduce(std::move(ranks));
}

template <class Response>
void FillRoster(const GroupState& state, Member& member, Response& response) {
  Introduce(state, member);
  for (int rank = 0; rank < state.ranks(); ++rank) {
    response.add_worker_pids(state.rank(rank).pid());
    if (state.sites() > 1) response.add_node_names(state.table().sites(state.site_of(rank)).name());
    if (state.absent(rank)) response.add_masked(rank);
  }
}

}  // namespace

Group::Group(v1::Table table, int site, Peers* peers, CheckpointFile checkpoint_file,
             EventLog& events)
    : id_(table.id()),
      spans_(table.sites_size() > 1),
      peers_(peers),
      file_(std::move(checkpoint_file)),
      machine_(std::move(table), site, SteadyNow()),
      local_ranks_(machine_.state()),
      chronicle_(machine_.state(), events) {}

std::vector<int> Group::Create(const std::map<int, std::shared_ptr<Member>>& members,
                               const std::map<int, v1::Enrolment>& claims) {
  const absl::MutexLock lock(&mutex_);
  std::vector<int> attached;
  std::map<int, int> pids;
  for (const auto& [rank, member] : members) {
    if (!CheckTerms(state(), member->plan(), claims.at(rank)).ok() || !state().is_own(rank))
      continue;
    // A rank that the group starts without must come back as a newcomer.
    if (state().epoch().number() != 0 && state().left_out(rank)) continue;
    local_ranks_.Take(member);
    pids[rank] = member->connection().peer.pid;
    attached.push_back(rank);
  }
  Perform(machine_.Attach(pids, /*newcomers=*/state().epoch().number() == 0, SteadyNow()));
  chronicle_.Create();
  return attached;
}

void Group::Restore(const wire::SavedGroup& saved, std::vector<Member::Adopted> adopted) {
  const absl::MutexLock lock(&mutex_);
  std::vector<int> ranks;
  for (Member::Adopted& one : adopted) {
    ranks.push_back(one.member->rank());
    local_ranks_.Adopt(std::move(one));
  }
  Perform(machine_.Restore(saved.report(), saved.events(), ranks,
                           peers_ == nullptr ? "" : peers_->address().ToString(), SteadyNow()));
  for (const int rank : ranks) Introduce(state(), *local_ranks_.at(rank).member);
  chronicle_.Adopt();
}

absl::Status Group::CheckNewcomer(const JoinPlan& plan, const v1::Enrolment& claim) const {
  const absl::MutexLock lock(&mutex_);
  return CheckReplacement(state(), local_ranks_, plan, claim);
}

void Group::AttachNewcomer(const std::shared_ptr<Member>& member) {
  const absl::MutexLock lock(&mutex_);
  local_ranks_.Take(member);
  Perform(machine_.Attach({{member->rank(), member->connection().peer.pid}}, /*newcomers=*/true,
                          Observe()));
}

absl::StatusOr<v1::Table> Group::CedeSite(const JoinPlan& plan, const v1::Enrolment& claim,
                                          absl::Time since) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Observe();
  const absl::Status obstacle = CheckSuccessor(state(), plan, claim);
  const int site = obstacle.ok() ? state().site_of(plan.rank()) : state().own_site();
  switch (JudgeClaim(state(), site, claim.site().daemon(), since, now)) {
    case Succession::kFree: Perform(machine_.Cede(site, claim.site(), WallStamp(), now)); break;
    case Succession::kGranted: break;
    case Succession::kUnconfirmed:
      Perform(machine_.Ask(site, kCancelCheck, now));
      return absl::UnavailableError(absl::StrCat("the daemon of ", state().Name(plan.rank()),
                                                 " has not said whether that still runs"));
    case Succession::kHeld:
      return Refusal(state(), local_ranks_, plan.rank(),
                     absl::StrCat("pid ", claim.pid(), " of node ", claim.site().name()), obstacle);
  }
  return state().table();
}

bool Group::Holds(const Member& member) const {
  const absl::MutexLock lock(&mutex_);
  return local_ranks_.Holds(member);
}

void Group::Retire(Member& member, v1::Absence absence, const std::string& reason) {
  const int rank = member.rank();
  absl::ReleasableMutexLock before(&mutex_);
  const bool flush =
      spans_ && local_ranks_.Holds(member) && state().stage(rank) == v1::STAGE_RUNNING;
  const bool hasty = state().masks() && absence == v1::ABSENCE_WORKER_LOST;
  if (flush) Perform(machine_.Close(rank, Observe()));
  before.Release();
  if (flush) member.Quiesce(hasty ? kHastyFlushLimit : kFlushLimit).IgnoreError();

  const absl::MutexLock lock(&mutex_);
  if (local_ranks_.Holds(member)) Perform(machine_.Vacate(rank, absence, reason, Observe()));
  if (local_ranks_.Holds(member)) local_ranks_.at(rank).mapped = {};
  // The daemon may exit once this engine has, so wait until its peers have heard the news.
  const uint64_t revision = state().owed_to_all();
  const absl::Time end = SteadyNow() + kNoticeLimit;
  while (!machine_.HasSpread(revision) && SteadyNow() < end) AwaitChange();
  member.Dismiss();
}

bool Group::LoseEngine(const Member& member) {
  const absl::MutexLock lock(&mutex_);
  if (!local_ranks_.Holds(member) || member.cancelled()) return false;
  // Restart once in an epoch, and not during a join or reset. Otherwise the next reset restarts it.
  const bool revive =
      !state().rank(member.rank()).engine_lost() && !local_ranks_.at(member.rank()).busy;
  Perform(machine_.LoseEngine(member.rank(), Observe()));
  return revive;
}

absl::Status Group::Revive(Member& member) {
  absl::ReleasableMutexLock before(&mutex_);
  const NodeFiles files{file_.fd(), local_ranks_.WindowsBeside(state(), member.rank())};
  before.Release();
  EXPERTD_ASSIGN_OR_RETURN(const bool revived, member.Revive(files));
  if (!revived) return absl::OkStatus();
  Log(LogLevel::kInfo,
      absl::StrFormat("%s has a new engine, pid %d", member.name(), member.engine_pid()),
      {{"group", member.plan().request.group()},
       {"rank", member.rank()},
       {"event", "engine_restarted"}});
  const absl::MutexLock lock(&mutex_);
  machine_.CountEngineRestart();
  return absl::OkStatus();
}

bool Group::Finished() const {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [rank, local] : local_ranks_) {
    if (local.member == nullptr) continue;
    if (state().stage(rank) != v1::STAGE_VACANT || !local.member->engine_exited()) return false;
  }
  return state().ended();
}

absl::StatusOr<v1::JoinResponse> Group::Enter(Member& member, const std::string& device,
                                              absl::Time deadline, IsCancelled is_cancelled) {
  const Caller caller{member, {Purpose::kJoin, member.plan().timeout(), deadline}, is_cancelled};
  absl::ReleasableMutexLock before(&mutex_);
  const bool stands_by = member.plan().request.standby() && state().rank(member.rank()).newcomer();
  before.Release();
  EXPERTD_RETURN_IF_ERROR(CreateWindows(caller, device, stands_by));
  EXPERTD_RETURN_IF_ERROR(MapWindows(member, /*alone=*/stands_by));
  EXPERTD_RETURN_IF_ERROR(stands_by ? StandBy(member) : Attend(caller));

  absl::ReleasableMutexLock after(&mutex_);
  const NodeWindows windows = local_ranks_.at(member.rank()).mapped;
  after.Release();
  v1::JoinResponse response;
  EXPERTD_RETURN_IF_ERROR(member.Enter(windows, response));
  const absl::MutexLock lock(&mutex_);
  FillRoster(state(), member, response);
  if (stands_by) *response.mutable_masked() = EpochAlone(state(), member.rank()).absent();
  response.set_first_local_rank(state().node_starts()[state().node_of(member.rank())]);
  response.set_local_ranks(static_cast<int32_t>(windows.ids.size()));
  response.set_transport(state().table().transport());
  response.set_transport_reason(state().table().transport_reason());
  if (local_ranks_.Holds(member)) local_ranks_.at(member.rank()).busy = false;
  return response;
}

absl::StatusOr<v1::ResetResponse> Group::Reset(Member& member, const v1::ResetRequest& request,
                                               IsCancelled is_cancelled) {
  const absl::Duration wait = absl::Milliseconds(request.wait_ms());
  const absl::Duration timeout = member.page().timeout() + wait;
  const absl::Time now = SteadyNow();
  Caller caller{member, {Purpose::kReset, timeout, now + timeout, now + wait}, is_cancelled};
  const int rank = member.rank();
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_RETURN_IF_ERROR(CheckWanted(caller));
    for (const int other : request.wanted()) {
      EXPERTD_RETURN_IF_ERROR(CheckMaskable(state(), other));
      caller.terms.wanted[other] = true;
    }
    if (std::exchange(local_ranks_.at(rank).busy, true))
      return absl::FailedPreconditionError(member.name() + " is in a reset already");
  }
  const absl::Status status = Attend(caller);

  const absl::MutexLock lock(&mutex_);
  if (local_ranks_.Holds(member)) local_ranks_.at(rank).busy = false;
  EXPERTD_RETURN_IF_ERROR(status);
  Log(LogLevel::kInfo, member.name() + " has taken part in a reset",
      {{"group", state().name()}, {"rank", rank}, {"event", "reset"}});
  v1::ResetResponse response;
  response.set_first_sequence(state().epoch().first_sequence());
  FillRoster(state(), member, response);
  return response;
}

NodeWindows Group::WindowsFor(const Member& member) const {
  const absl::MutexLock lock(&mutex_);
  if (!local_ranks_.Holds(member)) return {};
  const int rank = member.rank();
  return state().stage(rank) == v1::STAGE_RUNNING ? local_ranks_.at(rank).mapped
                                                  : local_ranks_.WindowsBeside(state(), rank);
}

absl::Status Group::CreateWindows(const Caller& caller, const std::string& device, bool stands_by) {
  const int rank = caller.member.rank();
  wire::Settle terms;
  {
    const absl::MutexLock lock(&mutex_);
    const std::vector<int>& starts = state().node_starts();
    const std::string& transport = state().table().transport();
    EXPERTD_ASSIGN_OR_RETURN(const JoinPlan plan,
                             SettleJoin(caller.member.plan().asked, state().nodes(), transport));
    *terms.mutable_layout() = ToProto(plan.layout);
    terms.mutable_node_starts()->Add(starts.begin(), starts.end());
    terms.set_transport(transport);
    for (const v1::Site& site : state().table().sites()) {
      if (state().is_peer(site.index())) terms.add_other_daemons(site.address());
    }
    // Peers may still read what an earlier worker published in the old window, so a standby rank,
    // which runs before they reset, needs a new one.
    const LocalRank& local = local_ranks_.at(rank);
    terms.set_create(local.window == nullptr || local.device != device || stands_by);
  }
  EXPERTD_ASSIGN_OR_RETURN(Fd window, caller.member.Settle(terms));

  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckWanted(caller));
  if (window.valid()) {
    LocalRank& local = local_ranks_.at(rank);
    local.window = std::make_shared<Fd>(std::move(window));
    local.window_id = std::max(local.window_id + 1, WallStamp());
    local.device = device;
    changed_.SignalAll();
  }
  // A newcomer maps later windows when it connects. Founders wait for all, and map each only once.
  if (state().rank(rank).newcomer()) return absl::OkStatus();
  const int node = state().node_of(rank);
  for (int other = state().node_starts()[node]; other < state().node_starts()[node + 1]; ++other) {
    // No deadline here, since a starting engine has its own limit.
    for (; local_ranks_.at(other).window == nullptr && !state().left_out(other); AwaitChange()) {
      EXPERTD_RETURN_IF_ERROR(CheckWanted(caller));
      if (state().stage(other) == v1::STAGE_VACANT)
        return FailedMeeting(state(), Purpose::kJoin, rank, other);
    }
  }
  return absl::OkStatus();
}

absl::Status Group::MapWindows(Member& member, bool alone) {
  absl::ReleasableMutexLock lock(&mutex_);
  const NodeFiles files{file_.fd(), local_ranks_.WindowsBeside(state(), member.rank(), alone)};
  if (local_ranks_.Holds(member) && !member.cancelled())
    local_ranks_.at(member.rank()).mapped = files.windows;
  lock.Release();
  return member.Map(files);
}

absl::Status Group::StandBy(Member& member) {
  absl::ReleasableMutexLock lock(&mutex_);
  const v1::Epoch epoch = EpochAlone(state(), member.rank());
  lock.Release();
  std::vector<std::string> endpoint_addresses(member.plan().layout.ranks);
  EXPERTD_ASSIGN_OR_RETURN(endpoint_addresses[member.rank()], member.Prepare(epoch, kStandByLimit));
  return member.Connect(std::move(endpoint_addresses), kStandByLimit);
}

absl::Status Group::Attend(const Caller& caller) {
  Member& member = caller.member;
  const int rank = member.rank();
  for (std::optional<absl::StatusOr<std::string>> result;;) {
    absl::ReleasableMutexLock lock(&mutex_);
    // The meeting of a member that is cancelled ends when its rank is vacated.
    if (member.cancelled()) return CheckWanted(caller);
    Perform(result ? machine_.OnTaskDone(rank, *std::move(result), Observe())
                   : machine_.Meet(rank, caller.terms, Observe()));
    LocalRank& local = local_ranks_.at(rank);
    for (; !local.task || local.outcome; AwaitChange()) {
      if (member.cancelled()) return CheckWanted(caller);
      if (!local.outcome && caller.is_cancelled())
        Perform(machine_.Withdraw(rank, CheckWanted(caller), Observe()));
      if (!local.outcome) continue;
      local.task.reset();
      return *std::exchange(local.outcome, std::nullopt);
    }
    if (member.cancelled()) return CheckWanted(caller);
    action::Task task = *std::exchange(local.task, std::nullopt);
    lock.Release();
    result = RunTask(member, std::move(task));
  }
}

absl::StatusOr<std::string> Group::RunTask(Member& member, action::Task task) {
  switch (task.kind) {
    case action::Task::Kind::kQuiesce:
      EXPERTD_RETURN_IF_ERROR(Revive(member));
      EXPERTD_RETURN_IF_ERROR(member.Quiesce(task.limit));
      break;
    case action::Task::Kind::kPrepare: return member.Prepare(task.epoch, task.limit);
    case action::Task::Kind::kConnect:
      // Map again, as every rank that takes part has its window by now.
      EXPERTD_RETURN_IF_ERROR(MapWindows(member));
      EXPERTD_RETURN_IF_ERROR(member.Connect(std::move(task.endpoint_addresses), task.limit));
  }
  return std::string();
}

absl::Status Group::CheckWanted(const Caller& caller) const {
  if (caller.member.cancelled() || caller.is_cancelled())
    return absl::CancelledError(
        absl::StrCat("the ", NameOf(caller.terms.purpose), " was cancelled"));
  return state().ended() ? GroupHasEnded(state(), caller.member.rank()) : absl::OkStatus();
}

absl::Duration Group::Tick() {
  const absl::MutexLock lock(&mutex_);
  Perform(machine_.Tick(Observe()));
  return machine_.tick_interval();
}

v1::Report Group::Exchange(const v1::Report& report) {
  const absl::MutexLock lock(&mutex_);
  Perform(machine_.OnReport(report, Observe()));
  return machine_.Answer(report);
}

absl::Status Group::Mask(int rank, int by) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckMaskable(state(), rank));
  Perform(machine_.Mask(rank, by, Observe()));
  AwaitGone(rank);
  return absl::OkStatus();
}

absl::Status Group::Bar(int rank, bool barred) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckMaskable(state(), rank));
  Perform(machine_.Bar(rank, barred, WallStamp(), Observe()));
  if (barred) AwaitGone(rank);
  return absl::OkStatus();
}

void Group::SetTimeout(absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  Perform(machine_.SetTimeout(timeout, WallStamp(), Observe()));
}

v1::GroupStatus Group::Describe() {
  const absl::MutexLock lock(&mutex_);
  return DescribeLocked();
}

v1::WhyResponse Group::Why() {
  const absl::MutexLock lock(&mutex_);
  const absl::Time start = SteadyNow();
  for (bool unheard = true; SteadyNow() < start + 2 * kSilence; AwaitChange()) {
    Perform(machine_.AskAll(start, unheard, Observe()));
    if (!unheard) break;
  }
  v1::GroupStatus status = DescribeLocked();
  v1::WhyResponse response = ExplainWaits(state(), SteadyNow());
  *response.mutable_group() = std::move(status);
  return response;
}

v1::GroupStatus Group::DescribeLocked() {
  Observe();
  v1::GroupStatus status = DescribeGroup(state());
  for (const auto& [rank, local] : local_ranks_) {
    if (local.member == nullptr) continue;
    v1::RankStatus& own = *status.mutable_ranks(rank);
    local.member->Describe(own);
    if (local.member->cancelled()) own.set_state(v1::RANK_STATE_LEFT);
  }
  return status;
}

absl::Time Group::Observe() {
  const absl::Time now = SteadyNow();
  local_ranks_.Sample(machine_, now);
  return now;
}

void Group::Perform(Actions actions) {
  for (auto& action : actions) {
    std::visit([this](auto& one) ABSL_NO_THREAD_SAFETY_ANALYSIS { Perform(one); }, action);
  }
  chronicle_.Update();
  if (!actions.empty()) changed_.SignalAll();
}

void Group::Perform(action::Board& order) { local_ranks_.Write(order); }

void Group::Perform(action::Save& save) {
  wire::SavedGroup saved;
  *saved.mutable_table() = state().table();
  *saved.mutable_report() = std::move(save.checkpoint);
  *saved.mutable_events() = state().events();
  file_.Write(saved);
}

void Group::Perform(action::Call& call) {
  const auto on_answer = [self = weak_from_this(),
                          ticket = call.ticket](const absl::StatusOr<v1::Report>& answer) {
    const std::shared_ptr<Group> group = self.lock();
    if (group == nullptr) return;
    const absl::MutexLock lock(&group->mutex_);
    group->Perform(group->machine_.OnAnswer(ticket, answer, group->Observe()));
    group->changed_.SignalAll();
  };
  peers_->Exchange(state().table().sites(call.ticket.site).address(), call.report, on_answer);
}

void Group::Perform(action::Notify& notify) {
  const std::string& rendezvous = state().table().terms().rendezvous();
  if (rendezvous == kOwnRendezvous) return;
  peers_->Exchange(rendezvous, notify.report, [](const absl::StatusOr<v1::Report>&) {});
}

void Group::Perform(action::Task& task) {
  LocalRank& local = local_ranks_.at(task.rank);
  local.task = std::move(task);
}

void Group::Perform(action::Finish& finish) {
  local_ranks_.at(finish.rank).outcome = finish.status;
}

void Group::Perform(action::Log& line) {
  LogFields fields = {{"group", state().name()}};
  if (line.rank >= 0) fields.push_back({"rank", line.rank});
  fields.push_back({"event", line.event});
  Log(line.level, line.message, fields);
}

void Group::AwaitChange() { changed_.WaitFor(mutex_, kCancelCheck); }

void Group::AwaitGone(int rank) {
  const uint64_t epoch = state().epoch().number();
  const absl::Time end = SteadyNow() + kNoticeLimit;
  while (!state().gone(rank) && state().epoch().number() == epoch && SteadyNow() < end)
    AwaitChange();
}

}  // namespace expertd

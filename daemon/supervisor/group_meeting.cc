// The way into an epoch, which is the same for a join, a replacement and a reset: each rank that
// takes part prepares its window, all trade cards and connect, and none runs before all have.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/supervisor/group.h"
#include "daemon/supervisor/machines/explain.h"
#include "daemon/supervisor/names.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// The worker's timeout is for other workers, and may be far shorter than an engine's work takes.
constexpr absl::Duration kLeastStepLimit = absl::Seconds(20);
constexpr absl::Duration kFirstStepLimit = absl::Minutes(2);
/// How long a daemon may be silent in a meeting, if the timeout is shorter: a supervisor may
/// restart.
constexpr absl::Duration kLeastSilence = absl::Seconds(3);
constexpr int kFreeRetries = 2;
constexpr absl::Duration kRetryPause = absl::Milliseconds(20);

absl::Duration StepLimit(uint64_t epoch, absl::Duration timeout) {
  if (epoch == GroupState::kEpochStep) return kFirstStepLimit;
  return std::clamp(timeout, kLeastStepLimit, kFirstStepLimit);
}

/// The ranks for which the next epoch has to wait.
std::vector<int> RanksNotWaiting(const GroupState& state) {
  std::vector<int> ranks;
  for (int rank = 0; rank < state.ranks(); ++rank) {
    const bool waits = state.stage(rank) == v1::STAGE_WAITING;
    const bool needed = !state.masks() || (waits ? !state.excluded(rank) : !state.gone(rank));
    if (needed && (!waits || state.silent(rank))) ranks.push_back(rank);
  }
  return ranks;
}

/// Whether a rank will soon wait for the next epoch or be out of it, with no more help from its
/// worker: its engine is at work, or its daemon has yet to confirm that it is masked.
bool IsSettling(const GroupState& state, int rank) {
  const v1::RankReport& report = state.rank(rank);
  if (state.silent(rank) || report.stage() == v1::STAGE_VACANT) return false;
  return report.closing() || report.newcomer() || state.accusation(rank) != nullptr;
}

/// Whether a rank of the epoch has reached `stage`, whatever it has done since.
bool HasReached(const GroupState& state, int rank, v1::Stage stage) {
  if (stage == v1::STAGE_CONNECTED) return state.rank(rank).met() == state.epoch().number();
  return state.stage(rank) == v1::STAGE_PREPARED || state.stage(rank) == v1::STAGE_CONNECTED;
}

}  // namespace

absl::StatusOr<v1::JoinResponse> Group::Enter(Member& member, const std::string& device,
                                              absl::Time deadline, IsCancelled is_cancelled) {
  Errand errand{member,      "join", member.plan().timeout(), deadline, absl::InfinitePast(),
                is_cancelled};
  EXPERTD_ASSIGN_OR_RETURN(const NodeFiles files, Furnish(errand, device));
  EXPERTD_RETURN_IF_ERROR(member.Map(files));
  absl::ReleasableMutexLock before(&mutex_);
  const bool newcomer = state_.rank(member.rank()).newcomer();
  before.Release();
  EXPERTD_RETURN_IF_ERROR(newcomer ? Rejoin(errand) : Meet(errand));

  v1::JoinResponse response;
  EXPERTD_RETURN_IF_ERROR(member.Enter(files.windows, response));
  const absl::MutexLock lock(&mutex_);
  FillRoster(member, response);
  response.set_first_local_rank(state_.node_starts()[state_.node_of(member.rank())]);
  response.set_local_ranks(static_cast<int32_t>(files.windows.size()));
  response.set_transport(state_.table().transport());
  response.set_transport_reason(state_.table().transport_reason());
  if (Seat* seat = SeatOf(member)) seat->busy = false;
  return response;
}

absl::StatusOr<NodeFiles> Group::Furnish(const Errand& errand, const std::string& device) {
  const int rank = errand.member.rank();
  wire::Settle terms;
  {
    const absl::MutexLock lock(&mutex_);
    const std::vector<int>& starts = state_.node_starts();
    const std::string& transport = state_.table().transport();
    EXPERTD_ASSIGN_OR_RETURN(
        const JoinPlan plan,
        SettleJoin(errand.member.plan().asked, static_cast<int>(starts.size()) - 1, transport));
    *terms.mutable_layout() = ToProto(plan.layout);
    terms.mutable_node_starts()->Add(starts.begin(), starts.end());
    terms.set_transport(transport);
    const Seat& seat = seats_.at(rank);
    terms.set_create(seat.window == nullptr);
    // This may yet be the first rank of another group of the same name.
    while (!terms.create() && !seat.device.empty() && seat.device != device) {
      EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
      if (SteadyNow() >= errand.deadline) {
        return TimedOut(
            errand.call, plan, errand.timeout,
            absl::StrCat("the rank's window is on ", seat.device, ", and not on ", device));
      }
      AwaitChange();
    }
  }
  EXPERTD_ASSIGN_OR_RETURN(Fd window, errand.member.Settle(terms));

  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
  if (window.valid()) {
    seats_.at(rank).window = std::make_shared<Fd>(std::move(window));
    seats_.at(rank).device = device;
    changed_.SignalAll();
  }
  for (const int first = state_.node_starts()[state_.node_of(rank)];; AwaitChange()) {
    EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
    NodeFiles files = FilesOf(rank);
    const auto lacking = std::ranges::find(files.windows, nullptr);
    if (lacking == files.windows.end()) return files;
    // An engine that is starting has a limit of its own.
    const int other = first + static_cast<int>(lacking - files.windows.begin());
    if (state_.stage(other) != v1::STAGE_VACANT) continue;
    if (!state_.rank(rank).newcomer()) return FailedMeeting(state_, errand.call, rank, other);
    if (SteadyNow() >= errand.deadline) {
      return TimedOut(errand.call, errand.member.plan(), errand.timeout,
                      absl::StrCat("a node comes back with all its ranks, and rank ", other,
                                   " has not joined"));
    }
  }
}

absl::StatusOr<v1::ResetResponse> Group::Reset(Member& member, absl::Duration wait,
                                               IsCancelled is_cancelled) {
  const absl::Duration timeout = member.page().timeout() + wait;
  Errand errand{member, "reset", timeout, SteadyNow() + timeout, SteadyNow() + wait, is_cancelled};
  const int rank = member.rank();
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
    if (std::exchange(seats_.at(rank).busy, true)) {
      return absl::FailedPreconditionError(member.name() + " is in a reset already");
    }
  }
  absl::Status status = Rejoin(errand);

  const absl::MutexLock lock(&mutex_);
  if (Seat* seat = SeatOf(member)) seat->busy = false;
  if (!status.ok()) {
    if (!member.cancelled()) state_.SetStage(rank, v1::STAGE_OUT, "has called a reset that failed");
    React();
    return status;
  }
  v1::ResetResponse response;
  Log(LogLevel::kInfo, member.name() + " has taken part in a reset",
      {{"group", state_.name()}, {"rank", rank}, {"event", "reset"}});
  response.set_first_sequence(state_.epoch().first_sequence());
  FillRoster(member, response);
  return response;
}

absl::Status Group::Rejoin(Errand& errand) {
  Member& member = errand.member;
  for (;; absl::SleepFor(kRetryPause)) {
    {
      const absl::MutexLock lock(&mutex_);
      EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
      state_.own_rank(member.rank()).set_closing(true);
      state_.Touch();
      React();
    }
    absl::Status status = Revive(member);
    if (status.ok()) status = member.Rest(StepLimit(0, errand.timeout));
    if (status.ok()) {
      EXPERTD_RETURN_IF_ERROR(AwaitCall(errand));
      status = Meet(errand);
    }
    // Anything else is this rank's own trouble, and the others are better off without it.
    const bool transient = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    if (!transient || errand.failed_connections > 1) return status;
    // The time that the loss of another has cost is not this rank's to pay.
    if (++errand.failed_meetings <= kFreeRetries) {
      errand.deadline =
          std::max(errand.deadline, SteadyNow() + std::max(errand.timeout, kLeastSilence));
    }
    if (SteadyNow() >= errand.deadline) return status;
    Log(LogLevel::kInfo, absl::StrCat("trying again: ", status.message()));
  }
}

absl::Status Group::AwaitCall(Errand& errand) {
  const int rank = errand.member.rank();
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
  v1::RankReport& report = state_.own_rank(rank);
  report.set_patient(SteadyNow() < errand.patient_until);
  Sample(SteadyNow(), false);
  // Its transport is closed, so a command that comes now must fail.
  errand.member.page().SetAbort(Abort::kMasked);
  state_.SetStage(rank, v1::STAGE_WAITING);
  React();
  for (; state_.stage(rank) == v1::STAGE_WAITING; AwaitChange()) {
    EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
    if (report.patient() && SteadyNow() >= errand.patient_until) {
      report.set_patient(false);
      state_.Touch();
      React();
    } else if (SteadyNow() >= errand.deadline) {
      std::vector<int> late = RanksNotWaiting(state_);
      const bool patience_left = SteadyNow() < errand.deadline + StepLimit(0, errand.timeout);
      const auto settling = [&](int other) {
        mutex_.AssertHeld();
        return patience_left && IsSettling(state_, other);
      };
      if (std::erase_if(late, settling) != 0 && late.empty()) continue;
      EXPERTD_RETURN_IF_ERROR(Overdue(errand, late, "called reset"));
    }
  }
  return absl::OkStatus();
}

absl::Status Group::Meet(Errand& errand) {
  Member& member = errand.member;
  const int rank = member.rank();
  absl::ReleasableMutexLock before(&mutex_);
  if (state_.stage(rank) != v1::STAGE_CALLED) return FailedMeeting(state_, errand.call, rank, rank);
  const v1::Epoch epoch = state_.epoch();
  before.Release();
  const absl::Duration limit = StepLimit(epoch.number(), errand.timeout);

  EXPERTD_ASSIGN_OR_RETURN(std::string card, member.Prepare(epoch, limit));
  std::vector<std::string> cards;
  {
    const absl::MutexLock lock(&mutex_);
    state_.own_rank(rank).set_card(std::move(card));
    EXPERTD_RETURN_IF_ERROR(Reach(errand, epoch.number(), v1::STAGE_PREPARED));
    for (int other = 0; other < state_.ranks(); ++other) {
      cards.push_back(state_.absent(other) ? "" : state_.rank(other).card());
    }
  }
  const absl::Status connected = member.Connect(std::move(cards), limit);

  const absl::MutexLock lock(&mutex_);
  // A rank that was masked for its link must not keep the others from meeting.
  if (!connected.ok() && masked_[rank]) ++errand.failed_connections;
  EXPERTD_RETURN_IF_ERROR(connected);
  EXPERTD_RETURN_IF_ERROR(Reach(errand, epoch.number(), v1::STAGE_CONNECTED));
  if (state_.rank(rank).newcomer())
    state_.events().set_replacements(state_.events().replacements() + 1);
  state_.own_rank(rank).set_newcomer(false);
  seats_.at(rank).watch = BoardWatch(SteadyNow());
  state_.SetStage(rank, v1::STAGE_RUNNING);
  React();
  return absl::OkStatus();
}

absl::Status Group::Reach(Errand& errand, uint64_t epoch, v1::Stage stage) {
  const int rank = errand.member.rank();
  const auto check = [&] {
    mutex_.AssertHeld();
    EXPERTD_RETURN_IF_ERROR(CheckWanted(errand));
    const bool holds = state_.epoch().number() == epoch && state_.active(rank);
    return holds ? absl::OkStatus() : FailedMeeting(state_, errand.call, rank, rank);
  };
  EXPERTD_RETURN_IF_ERROR(check());
  if (stage == v1::STAGE_CONNECTED) state_.own_rank(rank).set_met(epoch);
  state_.SetStage(rank, stage);
  React();

  for (const absl::Time start = SteadyNow();; AwaitChange()) {
    EXPERTD_RETURN_IF_ERROR(check());
    std::vector<int> late;
    std::vector<int> silent;
    for (int other = 0; other < state_.ranks(); ++other) {
      if (state_.absent(other) || HasReached(state_, other, stage)) continue;
      if (state_.gone(other)) return FailedMeeting(state_, errand.call, rank, other);
      late.push_back(other);
      const absl::Duration unheard = SteadyNow() - state_.contact(state_.site_of(other)).heard;
      if (state_.silent(other) && unheard > std::max(errand.timeout, kLeastSilence))
        silent.push_back(other);
    }
    if (late.empty()) return absl::OkStatus();
    if (silent.empty() && SteadyNow() - start < StepLimit(epoch, errand.timeout)) continue;
    if (!silent.empty()) late = silent;
    EXPERTD_RETURN_IF_ERROR(Overdue(errand, late, "got ready"));
    return FailedMeeting(state_, errand.call, rank, late[0]);
  }
}

absl::Status Group::CheckWanted(const Errand& errand) const {
  if (errand.member.cancelled() || errand.is_cancelled()) {
    return absl::CancelledError(absl::StrCat("the ", errand.call, " was cancelled"));
  }
  if (!ended_) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat(errand.member.name(), " is in a group that has ended, or that ",
                   "has given its node's place to another; leave and join again"));
}

absl::Status Group::Overdue(Errand& errand, const std::vector<int>& late, const char* what) {
  const int rank = errand.member.rank();
  int living = 0;
  for (int other = 0; other < state_.ranks(); ++other) {
    living += !state_.excluded(other) && state_.stage(other) <= v1::STAGE_WAITING;
  }
  // One rank that calls reset by mistake must not mask all the others.
  const bool may_mask = state_.masks() && state_.epoch().number() != 0 && !state_.absent(rank) &&
                        !masked_[rank] && !state_.rank(rank).newcomer() &&
                        errand.call == std::string_view("reset");
  if (may_mask && !late.empty() && 2 * std::ssize(late) <= living && !errand.has_masked) {
    for (const int other : late) {
      Accuse(MakeFinding(
          Revocation::For(Cause::kMasked, other, rank),
          absl::StrCat("it has not ", what, " in ", absl::FormatDuration(errand.timeout))));
    }
    React();
    errand.has_masked = true;
    errand.deadline = SteadyNow() + std::max(errand.timeout, kLeastSilence);
    return absl::OkStatus();
  }
  std::string why = ListRanks(late, [this](int other) {
    mutex_.AssertHeld();
    const bool vacant = state_.stage(other) == v1::STAGE_VACANT;
    return state_.Name(other) + (vacant                 ? ", which has no worker,"
                                 : state_.silent(other) ? ", whose daemon does not answer,"
                                                        : "");
  });
  absl::StrAppend(&why, late.size() == 1 ? " has not " : " have not ", what);
  if (late.empty()) why = "no other rank has called reset";
  if (state_.barred(rank)) why = "the operator has masked it; see `expertctl unmask`";
  if (state_.rank(rank).newcomer()) {
    why =
        "it is to replace a worker of the earlier group of that name, which did not leave or "
        "reset: " +
        why;
  }
  return TimedOut(errand.call, errand.member.plan(), errand.timeout, why);
}

template <class Response>
void Group::FillRoster(Member& member, Response& response) {
  Introduce(member);
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    response.add_worker_pids(state_.rank(rank).pid());
    if (spans_) response.add_node_names(state_.table().sites(state_.site_of(rank)).name());
    if (state_.absent(rank)) response.add_masked(rank);
  }
}

void Group::Introduce(Member& member) {
  std::vector<std::string> ranks(state_.ranks());
  for (int rank = 0; rank < state_.ranks(); ++rank) ranks[rank] = state_.Describe(rank);
  member.Introduce(std::move(ranks));
}

}  // namespace expertd

#include "daemon/supervisor/machines/meeting.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/epochs.h"

namespace expertd {
namespace {

using Task = action::Task;

/// The worker's timeout is for other workers, and may be far shorter than an engine's work takes.
constexpr absl::Duration kLeastStepLimit = absl::Seconds(20);
constexpr absl::Duration kFirstStepLimit = absl::Minutes(2);
/// How often to ask for reports on ranks that are late for a reset.
constexpr absl::Duration kLateLook = absl::Milliseconds(250);
constexpr int kFreeRetries = 2;
constexpr absl::Duration kRetryPause = absl::Milliseconds(20);

/// Whether a rank will soon wait for the next epoch or be out of it, with no more help from its
/// worker: it is in a meeting, or its daemon has yet to confirm that it is masked.
bool IsSettling(const GroupState& state, int rank) {
  const v1::RankReport& report = state.rank(rank);
  if (state.silent(rank) || report.stage() == v1::STAGE_VACANT) return false;
  return report.stage() < v1::STAGE_RUNNING || report.closing() || report.newcomer() ||
         state.accusation(rank) != nullptr;
}

bool IsHeldUp(const GroupState& state, int rank, absl::Duration least) {
  for (int lane = 0; lane < kLanes && !state.silent(rank); ++lane) {
    const v1::LaneReport* wait = WaitOf(state, rank, lane);
    if (wait != nullptr && absl::Milliseconds(wait->waited_ms()) >= least) return true;
  }
  return false;
}

/// A rank runs only once it has heard that all have connected. That proves it to a site which has
/// missed the last report of a lost daemon, and whose ranks the others would otherwise blame.
bool AnyRankRuns(const GroupState& state, uint64_t epoch) {
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (state.stage(rank) == v1::STAGE_RUNNING && state.rank(rank).met() == epoch) return true;
  }
  return false;
}

}  // namespace

Meeting::Meeting(Turn& turn, int rank, Terms terms)
    : rank_(rank),
      terms_(terms),
      founds_(terms.purpose == Purpose::kJoin && !turn.state.rank(rank).newcomer()),
      last_deadline_(terms.deadline + StepLimit()) {
  founds_ ? Prepare(turn) : Quiesce(turn);
}

void Meeting::OnTaskDone(Turn& turn, absl::StatusOr<std::string> endpoint_address) {
  GroupState& state = turn.state;
  // Count failed connects, so that a rank masked for a bad link cannot block the reset for ever.
  if (!endpoint_address.ok() && phase_ == Phase::kConnecting && state.masks() &&
      state.rank(rank_).returning())
    ++failed_connections_;
  if (!endpoint_address.ok()) return Fail(turn, endpoint_address.status());
  if (phase_ == Phase::kQuiescing) {
    // The rank's transport is closed now, so any command that comes must fail.
    turn.actions.emplace_back(action::Board{rank_, action::Board::Expel{}});
    state.Edit(rank_, [&](v1::RankReport& own) {
      // A rank that stands by only waits to be let in, and must not hold the others up.
      own.set_patient(turn.now < terms_.patient_until && !own.newcomer());
      own.clear_wanted();
      for (int other = 0; other < state.ranks(); ++other) {
        if (terms_.wanted[other]) own.add_wanted(other);
      }
    });
    state.SetStage(rank_, v1::STAGE_WAITING);
    return Begin(Phase::kWaiting, turn.now);
  }
  if (!Holds(state)) return Fail(turn, FailedMeeting(state, terms_.purpose, rank_, rank_));
  const bool prepared = phase_ == Phase::kPreparing;
  state.Edit(rank_, [&](v1::RankReport& own) {
    prepared ? own.set_endpoint_address(*std::move(endpoint_address)) : own.set_met(epoch_);
  });
  state.SetStage(rank_, prepared ? v1::STAGE_PREPARED : v1::STAGE_CONNECTED);
  Begin(prepared ? Phase::kPrepared : Phase::kConnected, turn.now);
}

void Meeting::Advance(Turn& turn, Gossip& gossip, bool tick) {
  if (phase_ != Phase::kFinished && turn.state.ended())
    return Finish(turn, GroupHasEnded(turn.state, rank_));
  if (phase_ == Phase::kWaiting) return AwaitCall(turn, gossip, tick);
  if (phase_ == Phase::kPrepared && AwaitOthers(turn, tick)) return Connect(turn);
  if (phase_ == Phase::kConnected && AwaitOthers(turn, tick)) return Run(turn);
  if (phase_ == Phase::kPausing && turn.now - since_ >= kRetryPause) Quiesce(turn);
}

void Meeting::Finish(Turn& turn, const absl::Status& status) {
  if (!status.ok() && terms_.purpose == Purpose::kReset) {
    turn.state.SetAbsent(rank_, v1::STAGE_OUT, v1::ABSENCE_RESET_FAILED,
                         "has called a reset that failed");
  }
  Begin(Phase::kFinished, turn.now);
  outcome_ = status;
}

void Meeting::Quiesce(Turn& turn) {
  turn.state.Edit(rank_, [](v1::RankReport& own) { own.set_closing(true); });
  Begin(Phase::kQuiescing, turn.now);
  turn.actions.emplace_back(Task{rank_, Task::Kind::kQuiesce, StepLimit()});
}

void Meeting::AwaitCall(Turn& turn, Gossip& gossip, bool tick) {
  GroupState& state = turn.state;
  if (state.stage(rank_) != v1::STAGE_WAITING) return Prepare(turn);
  if (!tick) return;
  if (state.rank(rank_).patient() && turn.now >= terms_.patient_until)
    return state.Edit(rank_, [](v1::RankReport& own) { own.set_patient(false); });
  const absl::Duration half = terms_.timeout / 2;
  if (turn.now < terms_.deadline - half) return;
  std::vector<int> late = RanksAwaited(state);
  // A rank that is blocked in an operation cannot call reset until its culprit is masked.
  for (const int other : late) {
    gossip.Ask(state.site_of(other), std::min(kLateLook, half / 4));
    if (!IsHeldUp(state, other, half / 2)) continue;
    terms_.deadline = std::max(terms_.deadline, std::min(turn.now + half, last_deadline_));
  }
  if (!late.empty()) last_late_ = turn.now;
  if (turn.now < terms_.deadline) return;

  if (GiveUpOnBystanders(turn, late)) return;
  // Give the epoch's leader time to hear that no rank is left to wait for.
  if (late.empty() && turn.now - last_late_ < kSilence) return;
  const bool patience_left = turn.now < terms_.deadline + StepLimit();
  const auto settling = [&](int other) { return patience_left && IsSettling(state, other); };
  if (std::erase_if(late, settling) != 0 && late.empty()) return;
  if (const absl::Status status = Overdue(turn, late, "called reset"); !status.ok())
    Finish(turn, status);
}

bool Meeting::GiveUpOnBystanders(Turn& turn, const std::vector<int>& late) const {
  const auto bystander = [&](int other) { return turn.state.bystander(other); };
  // A returning rank does not give up on bystanders while it also waits for running ranks.
  if (terms_.purpose != Purpose::kReset || std::ranges::none_of(late, bystander) ||
      (turn.state.rank(rank_).returning() && !std::ranges::all_of(late, bystander))) {
    return false;
  }
  for (const int other : late) {
    if (bystander(other)) Accuse(turn, LateFinding(other, "called reset"));
  }
  return true;
}

v1::Finding Meeting::LateFinding(int other, const char* what) const {
  return MakeFinding(
      Revocation::For(Cause::kMasked, other, rank_),
      absl::StrCat("it has not ", what, " in ", absl::FormatDuration(terms_.timeout)));
}

void Meeting::Prepare(Turn& turn) {
  const GroupState& state = turn.state;
  if (state.stage(rank_) != v1::STAGE_CALLED)
    return Fail(turn, FailedMeeting(state, terms_.purpose, rank_, rank_));
  epoch_ = state.epoch().number();
  Begin(Phase::kPreparing, turn.now);
  turn.actions.emplace_back(Task{rank_, Task::Kind::kPrepare, StepLimit(), state.epoch()});
}

bool Meeting::AwaitOthers(Turn& turn, bool tick) {
  const GroupState& state = turn.state;
  const auto fail_over = [&](int other) {
    Fail(turn, FailedMeeting(state, terms_.purpose, rank_, other));
    return false;
  };
  if (!Holds(state)) return fail_over(rank_);
  if (!tick && !HasReached(state, laggard_) && !state.gone(laggard_)) return false;
  if (phase_ == Phase::kConnected && AnyRankRuns(state, epoch_)) return true;
  std::vector<int> late;
  std::vector<int> silent;
  for (int other = 0; other < state.ranks(); ++other) {
    if (HasReached(state, other)) continue;
    if (state.gone(other)) return fail_over(other);
    late.push_back(laggard_ = other);
    const std::optional<GroupState::Silence>& silence = state.contact(state.site_of(other)).silence;
    if (silence && turn.now - silence->since > std::max(terms_.timeout, kLeastSilence))
      silent.push_back(other);
  }
  if (late.empty()) return true;
  if (silent.empty() && turn.now - since_ < StepLimit()) return false;
  if (!silent.empty()) late = silent;
  const absl::Status status = Overdue(turn, late, "got ready");
  if (status.ok()) return fail_over(late[0]);
  Fail(turn, status);
  return false;
}

void Meeting::Connect(Turn& turn) {
  const GroupState& state = turn.state;
  Task task{rank_, Task::Kind::kConnect, StepLimit()};
  task.endpoint_addresses.reserve(state.ranks());
  for (int other = 0; other < state.ranks(); ++other)
    task.endpoint_addresses.push_back(state.left_out(other) ? ""
                                                            : state.rank(other).endpoint_address());
  Begin(Phase::kConnecting, turn.now);
  turn.actions.emplace_back(std::move(task));
}

void Meeting::Run(Turn& turn) {
  GroupState& state = turn.state;
  if (state.rank(rank_).newcomer())
    state.events().set_replacements(state.events().replacements() + 1);
  state.Edit(rank_, [](v1::RankReport& own) { own.set_newcomer(false); });
  state.SetStage(rank_, v1::STAGE_RUNNING);
  Finish(turn, absl::OkStatus());
}

void Meeting::Fail(Turn& turn, const absl::Status& status) {
  // Any other error is this rank's own, and the others are better off without it.
  const bool transient = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
  if (founds_ || !transient || failed_connections_ > 1) return Finish(turn, status);
  // Extend the deadline, so that another rank's loss does not time this one out.
  if (++failed_meetings_ <= kFreeRetries)
    terms_.deadline = std::max(terms_.deadline, turn.now + std::max(terms_.timeout, kLeastSilence));
  if (turn.now >= terms_.deadline) return Finish(turn, status);
  turn.actions.emplace_back(action::Log{
      LogLevel::kInfo, absl::StrCat("trying again: ", status.message()), "retry", rank_});
  Begin(Phase::kPausing, turn.now);
}

absl::Status Meeting::Overdue(Turn& turn, const std::vector<int>& late, const char* what) {
  const GroupState& state = turn.state;
  int living = 0;
  for (int other = 0; other < state.ranks(); ++other)
    living += !state.excluded(other) && state.stage(other) <= v1::STAGE_WAITING;
  const bool may_mask = state.masks() && terms_.purpose == Purpose::kReset && !has_masked_ &&
                        !state.excluded(rank_) && !state.rank(rank_).returning();
  // One rank that calls reset by mistake must not mask all the others.
  if (!may_mask || late.empty() || 2 * std::ssize(late) > living)
    return LateForMeeting(state, terms_.purpose, rank_, terms_.timeout, late, what);
  const auto stopped = std::ranges::find_if(late, [&](int other) { return state.stopped(other); });
  for (const int other : late) {
    v1::Finding finding = LateFinding(other, what);
    if (stopped != late.end() && !state.stopped(other) && !state.silent(other))
      MarkBystander(state, *stopped, finding);
    Accuse(turn, std::move(finding));
  }
  has_masked_ = true;
  terms_.deadline = turn.now + std::max(terms_.timeout, kLeastSilence);
  return absl::OkStatus();
}

void Meeting::Begin(Phase phase, absl::Time now) {
  phase_ = phase;
  since_ = now;
}

bool Meeting::Holds(const GroupState& state) const {
  return state.epoch().number() == epoch_ && state.active(rank_);
}

bool Meeting::HasReached(const GroupState& state, int other) const {
  if (state.left_out(other)) return true;
  // A rank that has connected counts, whatever it has done since.
  if (phase_ == Phase::kConnected) return state.rank(other).met() == epoch_;
  return HasAddress(state.stage(other));
}

absl::Duration Meeting::StepLimit() const {
  return founds_ ? kFirstStepLimit : std::clamp(terms_.timeout, kLeastStepLimit, kFirstStepLimit);
}

}  // namespace expertd

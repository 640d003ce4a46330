#include "daemon/supervisor/group/chronicle.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {
namespace {

/// Notes the present value, and returns whether it has just become true.
bool Rises(bool& told, bool now) { return !std::exchange(told, now) && now; }

}  // namespace

void Chronicle::Create() {
  epoch_ = state_.epoch().number();
  log_.Add(About(v1::EVENT_KIND_GROUP_FORMED,
                 absl::StrCat("it has ", state_.ranks(), " ranks, and the policy ",
                              state_.masks() ? "mask" : "fail")));
  Update();
}

void Chronicle::Adopt() {
  epoch_ = state_.epoch().number();
  for (int rank = 0; rank < state_.ranks(); ++rank)
    ranks_[rank].joined = state_.stage(rank) != v1::STAGE_VACANT && !state_.rank(rank).newcomer();
  log_.Add(About(v1::EVENT_KIND_GROUP_ADOPTED, "a new supervisor has taken it over"));
  Update();
}

void Chronicle::Update() {
  if (!epoch_ || ended_) return;
  // A daemon that takes over a site starts in epoch 0, and leaving that is no reset.
  if (const uint64_t last = *std::exchange(epoch_, state_.epoch().number());
      last != 0 && last != *epoch_) {
    log_.Add(
        About(v1::EVENT_KIND_GROUP_RESET,
              absl::StrCat("it starts afresh with ", state_.ranks() - state_.epoch().absent_size(),
                           " of its ", state_.ranks(), " ranks")));
  }
  UpdateNodes();
  // Log changes of workers first, as they cause the masks and timeouts that follow.
  for (int rank = 0; rank < state_.ranks(); ++rank) UpdateWorker(rank);
  const RankSet slow = state_.slow();
  for (int rank = 0; rank < state_.ranks(); ++rank) UpdatePart(rank, slow[rank]);
  if (const v1::Finding* verdict = state_.verdict(); Rises(broken_, verdict != nullptr)) {
    log_.Add(AboutRank(v1::EVENT_KIND_GROUP_BROKEN, FaultOf(*verdict).rank,
                       "has broken it: " + ExplainFinding(state_, *verdict)));
  }
  if (Rises(ended_, state_.ended())) {
    log_.Add(About(v1::EVENT_KIND_GROUP_ENDED, state_.superseded()
                                                   ? "another daemon has taken this one's place"
                                                   : "it has no worker left"));
  }
}

void Chronicle::UpdateNodes() {
  for (int site = 0; site < state_.sites(); ++site) {
    const std::optional<GroupState::Silence>& silence = state_.contact(site).silence;
    if (silent_[site] == silence.has_value()) continue;
    silent_[site] = silence.has_value();
    const std::string daemon = "the daemon of node " + state_.table().sites(site).name();
    log_.Add(silence ? AboutSite(v1::EVENT_KIND_NODE_UNREACHABLE, site,
                                 absl::StrCat(daemon, " does not answer: ", silence->why))
                     : AboutSite(v1::EVENT_KIND_NODE_REACHABLE, site, daemon + " answers again"));
  }
}

void Chronicle::UpdateWorker(int rank) {
  const v1::RankReport& report = state_.rank(rank);
  Told& told = ranks_[rank];
  const bool vacant = report.stage() == v1::STAGE_VACANT;
  // Another node's report of a replacement may overtake its report of the loss.
  if (told.joined && !vacant && report.newcomer()) {
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_DIED, rank, "takes the place of a worker that is lost"));
    told = {.masked = told.masked};
  }
  if (Rises(told.vacant, vacant)) {
    if (IsDeath(report.absence())) {
      log_.Add(AboutRank(v1::EVENT_KIND_RANK_DIED, rank, report.reason()));
    } else if (told.joined || report.absence() == v1::ABSENCE_LEFT) {
      log_.Add(AboutRank(v1::EVENT_KIND_RANK_LEFT, rank, report.reason()));
    }
    told = {.vacant = true, .timed_out = told.timed_out, .masked = told.masked};
  }
  if (vacant) return;
  if (report.stage() == v1::STAGE_RUNNING && Rises(told.joined, true))
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_JOINED, rank, "has joined"));
  if (std::exchange(told.stopped, report.has_stopped_ms()) != report.has_stopped_ms()) {
    log_.Add(told.stopped ? AboutRank(v1::EVENT_KIND_RANK_STOPPED, rank, "is stopped or frozen")
                          : AboutRank(v1::EVENT_KIND_RANK_CONTINUED, rank, "runs again"));
  }
  if (Rises(told.engine_lost, report.engine_lost()))
    log_.Add(AboutRank(v1::EVENT_KIND_ENGINE_LOST, rank, "has lost its engine"));
}

void Chronicle::UpdatePart(int rank, bool slow) {
  const v1::RankReport& report = state_.rank(rank);
  Told& told = ranks_[rank];
  if (Rises(told.slow, slow))
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_SLOW, rank, "keeps others waiting"));
  const auto finding = state_.findings().find(rank);
  const bool accused = finding != state_.findings().end();
  if (Rises(told.timed_out, accused && !finding->second.bystander() &&
                                FaultOf(finding->second).cause == Cause::kTimeout)) {
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_TIMED_OUT, rank,
                       "is at fault: " + ExplainFinding(state_, finding->second)));
  }
  const bool lost = report.absence() != v1::ABSENCE_LEFT && !report.newcomer();
  if (state_.masked(rank) && lost && Rises(told.masked, true)) {
    v1::Event event =
        AboutRank(v1::EVENT_KIND_RANK_MASKED, rank, "is masked: " + ExplainAbsence(state_, rank));
    event.set_bystander(state_.bystander(rank));
    log_.Add(std::move(event));
  }
  if (Rises(told.resetting, report.stage() == v1::STAGE_WAITING && !report.newcomer()))
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_RESETTING, rank, "waits for a reset"));
  if (report.stage() == v1::STAGE_RUNNING && state_.active(rank) &&
      std::exchange(told.masked, false)) {
    log_.Add(AboutRank(v1::EVENT_KIND_RANK_READMITTED, rank, "takes part again"));
  }
}

v1::Event Chronicle::About(v1::EventKind kind, const std::string& message) const {
  v1::Event event;
  event.set_kind(kind);
  event.set_group(state_.name());
  event.set_ranks(state_.ranks());
  event.set_message(message);
  return event;
}

v1::Event Chronicle::AboutSite(v1::EventKind kind, int site, const std::string& message) const {
  v1::Event event = About(kind, message);
  event.set_node(state_.table().sites(site).name());
  event.set_local(site == state_.own_site());
  return event;
}

v1::Event Chronicle::AboutRank(v1::EventKind kind, int rank, const std::string& what) const {
  v1::Event event =
      AboutSite(kind, state_.site_of(rank), absl::StrCat(state_.Name(rank), " ", what));
  event.set_rank(rank);
  event.set_pid(state_.rank(rank).pid());
  return event;
}

}  // namespace expertd

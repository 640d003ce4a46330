#include "tests/simulation/cluster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace expertd::simulation {
namespace {

using Worker = Rank::Worker;

constexpr absl::Duration kStep = Milliseconds(20);
constexpr absl::Duration kEchoes = Milliseconds(2500);
constexpr absl::Duration kLongestMending = Seconds(90);

v1::Table MakeTable(const World& world) {
  v1::Table table;
  table.set_id("0123");
  table.set_transport("wire");
  v1::JoinRequest& terms = *table.mutable_terms();
  terms.set_group("g");
  terms.set_policy(world.scenario().masks ? v1::POLICY_MASK : v1::POLICY_FAIL);
  terms.set_timeout_ms(absl::ToInt64Milliseconds(world.scenario().timeout));
  terms.set_regroup_ms(absl::ToInt64Milliseconds(world.scenario().regroup));
  for (int site = 0; site < world.sites(); ++site)
    table.add_sites()->set_name(absl::StrCat("n", site));
  for (int rank = 0; rank < world.ranks(); ++rank) {
    table.add_site_of(world.site_of(rank));
    table.add_pids(1);
  }
  return table;
}

}  // namespace

Cluster::Cluster(Scenario scenario, uint64_t seed, bool traces)
    : world_(std::move(scenario), seed, traces),
      network_(world_),
      audit_(world_),
      kernels_(world_, network_, audit_),
      held_until_(world_.ranks()) {
  const v1::Table table = MakeTable(world_);
  for (int site = 0; site < world_.sites(); ++site)
    daemons_.emplace_back(Daemon::Surroundings{world_, network_, kernels_, audit_, daemons_}, site,
                          table);
  world_.After(kStep, [this] { Step(); });
}

int64_t Cluster::calls() const {
  int64_t calls = 0;
  for (const Daemon& daemon : daemons_) calls += daemon.calls();
  return calls;
}

void Cluster::Idle(const RankSet& ranks, absl::Duration duration) {
  idlers_ = ranks;
  idle_from_ = 0;
  for (int rank = 0; rank < world_.ranks(); ++rank)
    idle_from_ = std::max(idle_from_, world_.rank(rank).next_sequence);
  world_.After(duration, [this] { idlers_.reset(); });
}

void Cluster::Hold(int rank, absl::Duration duration) {
  held_until_[rank] = std::max(held_until_[rank], world_.now() + duration);
}

void Cluster::Step() {
  for (int number = 0; number < world_.ranks(); ++number) {
    const Rank& rank = world_.rank(number);
    const bool awake = rank.worker == Worker::kNone || IsAwake(rank, world_.now());
    if (awake && !rank.in_operation && std::max(rank.acts_at, held_until_[number]) <= world_.now())
      Act(number);
  }
  kernels_.Advance();
  world_.After(kStep, [this] { Step(); });
}

void Cluster::Act(int number) {
  const Rank& rank = world_.rank(number);
  const Scenario& scenario = world_.scenario();
  if (rank.worker == Worker::kNone) return daemon_of(number).Join(number);
  if (rank.worker != Worker::kRunning && rank.worker != Worker::kFailed) return;
  if (idlers_[number] && rank.next_sequence == idle_from_) return;
  const bool admits = rank.waiting != 0 && (mending_ || scenario.eager);
  const bool fidgets = scenario.restless && !mending_ && rank.gone.any() && world_.OneIn(8);
  if (rank.worker == Worker::kRunning && !admits && !fidgets) return kernels_.Begin(number);
  daemon_of(number).Reset(number, world_.OneIn(4) ? Milliseconds(200) : absl::ZeroDuration());
}

void Cluster::LiftBars() {
  for (Daemon& daemon : daemons_) {
    if (daemon.state() == nullptr || daemon.state()->orders().barred().empty()) continue;
    return daemon.Handle([this, rank = daemon.state()->orders().barred(0)](GroupMachine& machine) {
      return machine.Bar(rank, false, absl::ToUnixMicros(world_.now()), world_.now());
    });
  }
}

bool Cluster::IsWhole() {
  for (int number = 0; number < world_.ranks(); ++number) {
    const Rank& rank = world_.rank(number);
    if (rank.worker != Worker::kRunning || !rank.has_stepped ||
        rank.epoch != world_.rank(0).epoch || rank.expelled || rank.has_verdict ||
        rank.gone.any() || !rank.engine_lives || !IsAwake(rank, world_.now()) ||
        (rank.in_operation && world_.now() - rank.since > Milliseconds(200))) {
      return false;
    }
  }
  return std::ranges::all_of(daemons_, [this](const Daemon& daemon) {
    const GroupState* state = daemon.state();
    if (state == nullptr || !daemon.answers() || !state->findings().empty()) return false;
    return std::cmp_equal(state->side().count(), world_.ranks()) &&
           state->epoch().number() == world_.rank(0).epoch &&
           state->contact(state->own_site()).complaints.empty();
  });
}

bool Cluster::HasVeteran() {
  for (int number = 0; number < world_.ranks(); ++number) {
    const Worker worker = world_.rank(number).worker;
    if (worker != Worker::kNone && worker != Worker::kJoining && daemon_of(number).keeps_group())
      return true;
  }
  return world_.now() - absl::UnixEpoch() < Seconds(1);
}

bool Cluster::Mend() {
  world_.Note("faults are over");
  mending_ = true;
  const absl::Time end = world_.now() + kLongestMending;
  const absl::Time calm = world_.now() + (std::exchange(echoes_, false) ? kEchoes : kStep);
  while (world_.violation().empty() && HasVeteran()) {
    LiftBars();
    world_.RunFor(kStep);
    if (world_.now() >= calm && IsWhole()) {
      world_.Note("the group is whole");
      mending_ = false;
      audit_.Acquit();
      return true;
    }
    if (world_.now() < end) continue;
    for (int site = 0; site < world_.sites(); ++site) {
      const GroupState* state = daemons_[site].state();
      for (int rank = 0; state != nullptr && rank < world_.ranks(); ++rank) {
        world_.Note(absl::StrFormat("site %d, in epoch %d: absent %d, accused %d, silent %d, %s",
                                    site, state->epoch().number(), state->absent(rank),
                                    state->findings().contains(rank), state->silent(rank),
                                    state->rank(rank).ShortDebugString()));
      }
    }
    world_.Violate("never whole: the group has not mended since its last fault");
  }
  return false;
}

}  // namespace expertd::simulation

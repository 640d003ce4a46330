#include "tests/simulation/faults.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace expertd::simulation {
namespace {

constexpr int kLongestStorm = 24;

RankSet Only(int rank) { return RankSet().set(rank); }

}  // namespace

int Faults::RunEpisode() {
  const int count = world_.OneIn(2) ? 1 : 2 + world_.Below(world_.OneIn(2) ? 2 : kLongestStorm);
  alone_ = count == 1;
  for (int struck = 0; struck < count && world_.violation().empty();) {
    if (!Strike()) continue;
    ++struck;
    world_.RunFor(world_.Between({}, world_.OneIn(2) ? Milliseconds(10) : Milliseconds(300)));
  }
  world_.RunFor(std::max(over_at_ - world_.now(), absl::ZeroDuration()));
  return count;
}

bool Faults::Strike() {
  const int rank = world_.Below(world_.ranks());
  const int site = world_.site_of(rank);
  const bool halfway = world_.OneIn(2);
  const int kind = world_.Below(14);
  if ((kind >= 9 && world_.sites() == 1) || ((kind == 5 || kind == 6) && !world_.scenario().masks))
    return false;
  switch (kind) {
    case 0:
      alone_&& world_.scenario().regroup != absl::ZeroDuration()
          ? KillAndPark(rank, SomeTime())
          : KillWorker(rank, SomeTime(), halfway);
      break;
    case 1:
      world_.Note(absl::StrCat("FAULT: rank ", rank, " leaves"));
      Suspect(rank);
      cluster_.daemon(site).EndWorker(rank, /*orderly=*/true);
      break;
    case 2:
      world_.OneIn(2) ? HangWorker(rank, SomeTime(), halfway)
                      : StopWorker(rank, SomeTime(), halfway);
      break;
    case 3: KillEngine(rank); break;
    case 4: StopEngine(rank, SomeTime()); break;
    case 5:
    case 6: Mask(rank, /*by_operator=*/kind == 5); break;
    case 7: {
      world_.Note(absl::StrCat("FAULT: the supervisor of site ", site, " crashes"));
      const absl::Duration downtime = SomeTime();
      const int actions = world_.OneIn(2) ? 0 : world_.Below(20);
      Silence(world_.ranks_of(site));
      cluster_.daemon(site).Crash(actions, downtime);
      Lasts(downtime + (actions == 0 ? absl::ZeroDuration() : Milliseconds(500)));
      break;
    }
    case 8: {
      world_.Note(absl::StrCat("FAULT: the supervisor of site ", site, " is stopped"));
      const absl::Duration duration = SomeTime();
      Silence(world_.ranks_of(site));
      cluster_.daemon(site).Pause(duration);
      Lasts(duration);
      break;
    }
    case 9: LoseNode(site, SomeTime()); break;
    case 10: DisturbLink({.calls = 1}); break;
    case 11: DisturbLink({.losses = 1}); break;
    case 12: DisturbLink({.calls = world_.OneIn(4) ? 1 : 0, .rows = 1}); break;
    default: Partition();
  }
  return true;
}

void Faults::KillWorker(int rank, absl::Duration downtime, bool halfway) {
  world_.Note(absl::StrCat("FAULT: the worker of rank ", rank, " dies"));
  Suspect(rank);
  if (halfway) cluster_.kernels().BeginHalfway(rank);
  cluster_.daemon_of(rank).EndWorker(rank, /*orderly=*/false);
  cluster_.Hold(rank, downtime);
  Lasts(downtime);
}

void Faults::HangWorker(int rank, absl::Duration duration, bool halfway) {
  world_.Note(absl::StrCat("FAULT: rank ", rank, " hangs for ", absl::FormatDuration(duration)));
  Suspect(rank);
  if (halfway) cluster_.kernels().BeginHalfway(rank);
  absl::Time& until = world_.rank(rank).hung_until;
  if (until <= world_.now()) world_.rank(rank).stopped_since.reset();
  until = std::max(until, world_.now() + duration);
  Lasts(duration);
}

void Faults::StopWorker(int rank, absl::Duration duration, bool halfway) {
  HangWorker(rank, duration, halfway);
  std::optional<absl::Time>& since = world_.rank(rank).stopped_since;
  since = since.value_or(world_.now());
  if (!alone_) return;
  // It stays innocent. Its own collective gives up a little after the group's timeout.
  const int bystander = OtherThan(rank);
  world_.Note(absl::StrCat("it is stopped, and holds up rank ", bystander));
  cluster_.Hold(bystander, std::min(duration, world_.scenario().timeout + Milliseconds(400)));
}

void Faults::KillAndPark(int rank, absl::Duration downtime) {
  KillWorker(rank, downtime, /*halfway=*/false);
  const int survivor = OtherThan(rank);
  const absl::Duration pause = world_.Between({}, world_.scenario().timeout - Milliseconds(300));
  world_.Note(absl::StrCat("rank ", survivor, " pauses for ", absl::FormatDuration(pause)));
  cluster_.audit().Park(survivor);
  cluster_.Hold(survivor, pause);
  Lasts(pause);
}

void Faults::KillEngine(int rank) {
  world_.Note(absl::StrCat("FAULT: the engine of rank ", rank, " dies"));
  Suspect(rank);
  ReportLinks(~world_.ranks_of(world_.site_of(rank)), Only(rank), Milliseconds(1));
  cluster_.daemon_of(rank).KillEngine(rank);
}

void Faults::StopEngine(int rank, absl::Duration duration) {
  world_.Note(absl::StrCat("FAULT: the engine of rank ", rank, " is stopped for ",
                           absl::FormatDuration(duration)));
  Suspect(rank);
  absl::Time& until = world_.rank(rank).engine_stopped_until;
  until = std::max(until, world_.now() + duration);
  Lasts(duration);
}

void Faults::Mask(int rank, bool by_operator) {
  const int by = world_.Below(world_.ranks());
  world_.Note(absl::StrCat("FAULT: rank ", rank, " is masked by ",
                           by_operator ? "the operator beside " : "", "rank ", by));
  Suspect(rank);
  if (!by_operator) {
    return cluster_.daemon_of(by).Handle(
        [=, this](GroupMachine& machine) { return machine.Mask(rank, by, world_.now()); });
  }
  cluster_.daemon_of(by).Handle([=, this](GroupMachine& machine) {
    return machine.Bar(rank, true, absl::ToUnixMicros(world_.now()), world_.now());
  });
  Lasts(SomeTime());
}

void Faults::LoseNode(int site, absl::Duration downtime) {
  world_.Note(absl::StrCat("FAULT: site ", site, " is lost for ", absl::FormatDuration(downtime)));
  cluster_.audit().Suspect(world_.ranks_of(site));
  cluster_.daemon(site).LoseNode(downtime);
  cluster_.ExpectEchoes();
  Lasts(downtime);
}

void Faults::DisturbLink(Network::Trouble trouble) {
  const int one = world_.Below(world_.sites());
  const int other = (one + 1 + world_.Below(world_.sites() - 1)) % world_.sites();
  const absl::Duration duration = SomeTime();
  world_.Note(absl::StrCat("FAULT: sites ", one, " and ", other, " lose",
                           trouble.calls ? " calls" : "", trouble.losses ? " some calls" : "",
                           trouble.rows ? " rows" : "", " for ", absl::FormatDuration(duration)));
  const RankSet ends = world_.ranks_of(one) | world_.ranks_of(other);
  Silence(ends);
  cluster_.network().Disturb({one}, {other}, trouble, duration);
  Lasts(duration);
  cluster_.ExpectEchoes();
  if (trouble.rows == 0) return;
  cluster_.audit().Suspect(ends);
  if (world_.OneIn(2)) return;
  ReportLinks(world_.ranks_of(one), world_.ranks_of(other), duration);
  ReportLinks(world_.ranks_of(other), world_.ranks_of(one), duration);
}

void Faults::Partition() {
  std::vector<int> sites[2];
  RankSet ranks[2];
  const int pivot = world_.Below(world_.sites());
  for (int site = 0; site < world_.sites(); ++site) {
    const int side = site == pivot ? 0 : site == (pivot + 1) % world_.sites() ? 1 : world_.Below(2);
    sites[side].push_back(site);
    ranks[side] |= world_.ranks_of(site);
  }
  const int larger =
      ranks[0].count() != ranks[1].count() ? ranks[1].count() > ranks[0].count() : ranks[1][0];
  // Each side has then had the time to go on without all of the other.
  const bool lasting = alone_ && world_.scenario().masks && world_.OneIn(2);
  const absl::Duration duration =
      lasting ? 2 * world_.scenario().timeout + world_.Between(Seconds(1), Seconds(2)) : SomeTime();
  const bool idles = lasting && world_.OneIn(3);
  if (idles) {
    cluster_.Idle(ranks[larger], duration + Milliseconds(250));
    world_.RunFor(Milliseconds(250));
  }
  world_.Note(absl::StrCat("FAULT: sites ", absl::StrJoin(sites[0], " "), " are cut off for ",
                           absl::FormatDuration(duration),
                           idles ? ", and the larger side idles" : ""));
  cluster_.audit().Suspect(lasting ? ranks[1 - larger] : ranks[0] | ranks[1]);
  cluster_.audit().AllowSides();
  cluster_.network().Disturb(sites[0], sites[1], {.calls = 1, .rows = 1}, duration);
  cluster_.ExpectEchoes();
  Lasts(duration);
  if (idles || world_.OneIn(2)) return;
  for (const int side : {0, 1})
    ReportLinks(ranks[side], ranks[1 - side], std::min(duration, Seconds(1)));
}

void Faults::ReportLinks(const RankSet& finders, const RankSet& lost, absl::Duration within) {
  for (int finder = 0; finder < world_.ranks(); ++finder) {
    if (!finders[finder] || world_.OneIn(3)) continue;
    int peer = world_.Below(world_.ranks());
    while (!lost[peer]) peer = (peer + 1) % world_.ranks();
    const absl::Duration delay = world_.Between({}, within);
    Lasts(delay);
    cluster_.ExpectEchoes();
    world_.After(delay, [=, this, epoch = world_.rank(finder).epoch] {
      cluster_.daemon_of(finder).Handle([=, this](GroupMachine& machine) {
        machine.OnLinkError({finder, peer, epoch, "a write has failed"}, world_.now());
        return Actions();
      });
    });
  }
}

void Faults::Suspect(int rank) { cluster_.audit().Suspect(Only(rank)); }

int Faults::OtherThan(int rank) {
  return (rank + 1 + world_.Below(world_.ranks() - 1)) % world_.ranks();
}

void Faults::Silence(const RankSet& ranks) {
  cluster_.audit().AllowSides();
  if (!alone_) cluster_.audit().Suspect(ranks);
}

absl::Duration Faults::SomeTime() {
  const absl::Duration most =
      world_.OneIn(alone_ ? 2 : 6) ? 2 * world_.scenario().timeout + Seconds(2) : Milliseconds(500);
  return world_.Between(Milliseconds(1), most);
}

void Faults::Lasts(absl::Duration duration) {
  over_at_ = std::max(over_at_, world_.now() + duration);
}

}  // namespace expertd::simulation

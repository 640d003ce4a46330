// Runs the supervisor's state machines under faults, in one thread. docs/developing/testing.md has
// the method.

#include <algorithm>
#include <array>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/simulation/faults.h"

ABSL_FLAG(uint64_t, seed, 1, "That of the first run; each further run takes the next");
ABSL_FLAG(int64_t, faults, 5000, "Runs are made until this many faults have struck");
ABSL_FLAG(int, daemons, 0, "With eight ranks each. By default a run has one to six, of any size");
ABSL_FLAG(int, episodes, 20, "How often a run strikes and mends its group");
ABSL_FLAG(bool, trace, false, "Print what happens");
ABSL_FLAG(bool, scale, false, "Measure what a mask costs, on up to --daemons daemons");

namespace expertd::simulation {
namespace {

constexpr int kRanksOfANode = 8;

Scenario FullNodes(int daemons) {
  Scenario scenario;
  for (int rank = 0; rank < kRanksOfANode * daemons; ++rank)
    scenario.site_of.push_back(rank / kRanksOfANode);
  return scenario;
}

Scenario ScenarioOf(uint64_t seed) {
  std::mt19937_64 dice(~seed);
  Scenario scenario = FullNodes(absl::GetFlag(FLAGS_daemons));
  if (scenario.site_of.empty()) {
    constexpr std::array kSites = {1, 2, 2, 2, 3, 3, 3, 4, 5, 6};
    const int sites = kSites[dice() % kSites.size()];
    for (int site = 0; site < sites; ++site)
      scenario.site_of.insert(scenario.site_of.end(), (sites == 1 ? 2 : 1) + dice() % 3, site);
  }
  scenario.masks = dice() % 5 != 0;
  scenario.timeout = Milliseconds(1500 + dice() % 1000);
  scenario.eager = dice() % 2 == 0;
  scenario.restless = scenario.eager && dice() % 2 == 0;
  if (scenario.masks && dice() % 3 == 0) scenario.regroup = Seconds(1);
  return scenario;
}

struct Outcome {
  int64_t faults = 0;
  absl::Duration time;
  uint64_t digest = 0;
  std::string violation;
};

Outcome Run(uint64_t seed, bool traces) {
  Cluster cluster(ScenarioOf(seed), seed, traces);
  World& world = cluster.world();
  const Scenario& scenario = world.scenario();
  world.Note(absl::StrFormat("sites %s; policy %s; timeout %s",
                             absl::StrJoin(scenario.site_of, " "), scenario.masks ? "mask" : "fail",
                             absl::FormatDuration(scenario.timeout)));
  Faults faults(cluster);
  Outcome outcome;
  for (int left = absl::GetFlag(FLAGS_episodes); cluster.Mend() && left > 0; --left)
    outcome.faults += faults.RunEpisode();
  outcome.time = world.now() - absl::UnixEpoch();
  outcome.digest = world.digest();
  outcome.violation = world.violation();
  return outcome;
}

int RunMany() {
  const uint64_t first = absl::GetFlag(FLAGS_seed);
  uint64_t seed = first;
  Outcome all;
  do {
    const Outcome outcome = Run(seed, absl::GetFlag(FLAGS_trace));
    if (!outcome.violation.empty()) {
      absl::PrintF("seed %d, after %d faults: %s\n", seed, all.faults + outcome.faults,
                   outcome.violation);
      return 1;
    }
    if (seed == first && absl::GetFlag(FLAGS_daemons) == 0 &&
        Run(seed, false).digest != outcome.digest) {
      absl::PrintF("seed %d does not replay\n", seed);
      return 1;
    }
    all.faults += outcome.faults;
    all.time += outcome.time;
  } while (++seed, all.faults < absl::GetFlag(FLAGS_faults));
  absl::PrintF("%d faults in %d runs and %.1f simulated hours\n", all.faults, seed - first,
               absl::ToDoubleHours(all.time));
  return 0;
}

struct Cost {
  int64_t calls;
  absl::Duration time;
};

/// From a fault until every other rank goes on without `victim`. The calls include heartbeats, and
/// those of the next tenth of a second.
Cost CostOfMask(Cluster& cluster, int victim) {
  World& world = cluster.world();
  const Cost before{cluster.calls(), world.now() - absl::UnixEpoch()};
  for (int rank = 0; rank < world.ranks() && world.violation().empty();) {
    const Rank& other = world.rank(rank);
    if (other.gone[victim] || other.expelled || other.worker == Rank::Worker::kNone) {
      ++rank;
    } else {
      world.RunFor(absl::Microseconds(100));
    }
  }
  const absl::Duration time = world.now() - absl::UnixEpoch() - before.time;
  world.RunFor(Milliseconds(100));
  const Cost cost{cluster.calls() - before.calls, time};
  world.RunFor(Milliseconds(300));
  return cost;
}

int MeasureScale() {
  constexpr int kFewest = 16;
  constexpr absl::Duration kJitter = Milliseconds(60);
  constexpr absl::Duration kForever = absl::Hours(1);
  std::array<Cost, 3> least{};
  absl::PrintF(
      "| Daemons | Ranks | A worker dies | A worker hangs | A node is lost "
      "|\n|---|---|---|---|---|\n");
  for (int daemons = kFewest; daemons <= absl::GetFlag(FLAGS_daemons); daemons *= 2) {
    Cluster cluster(FullNodes(daemons), absl::GetFlag(FLAGS_seed), absl::GetFlag(FLAGS_trace));
    cluster.Mend();
    Faults faults(cluster);
    std::array<Cost, 3> costs{};
    faults.KillWorker(kRanksOfANode, kForever, /*halfway=*/false);
    costs[0] = CostOfMask(cluster, kRanksOfANode);
    // A post that stops halfway makes ranks wait for one another, which costs the most.
    while (cluster.world().rank(2 * kRanksOfANode).in_operation)
      cluster.world().RunFor(Milliseconds(1));
    faults.HangWorker(2 * kRanksOfANode, kForever, /*halfway=*/true);
    costs[1] = CostOfMask(cluster, 2 * kRanksOfANode);
    faults.LoseNode(3, kForever);
    costs[2] = CostOfMask(cluster, 3 * kRanksOfANode);
    if (daemons == kFewest) least = costs;
    std::string violation = cluster.world().violation();
    absl::PrintF("| %d | %d |", daemons, kRanksOfANode * daemons);
    for (size_t i = 0; i < costs.size(); ++i) {
      absl::PrintF(" %d in %.0f ms |", costs[i].calls, absl::ToDoubleMilliseconds(costs[i].time));
      // Twice the growth of the ranks leaves room for chance, and none for their square.
      const int growth = 2 * daemons / kFewest;
      if (costs[i].calls > growth * least[i].calls ||
          costs[i].time > growth * least[i].time + kJitter)
        violation = "a mask's cost grows faster than the ranks";
    }
    absl::PrintF("\n%s", violation);
    if (!violation.empty()) return 1;
  }
  return 0;
}

}  // namespace
}  // namespace expertd::simulation

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  return absl::GetFlag(FLAGS_scale) ? expertd::simulation::MeasureScale()
                                    : expertd::simulation::RunMany();
}

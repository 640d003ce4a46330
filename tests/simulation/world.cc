#include "tests/simulation/world.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace expertd::simulation {

World::World(Scenario scenario, uint64_t seed, bool traces)
    : scenario_(std::move(scenario)),
      traces_(traces),
      ranks_(scenario_.site_of.size()),
      ranks_of_(std::ranges::max(scenario_.site_of) + 1),
      dice_(seed) {
  for (int rank = 0; rank < ranks(); ++rank) ranks_of_[site_of(rank)][rank] = true;
}

void World::At(absl::Time time, std::function<void()> event) {
  events_.push({std::max(time, now_), made_++, std::move(event)});
}

void World::RunFor(absl::Duration duration) {
  const absl::Time end = now_ + duration;
  while (violation_.empty() && !events_.empty() && events_.top().time <= end) {
    now_ = events_.top().time;
    const std::function<void()> run = std::move(events_.top().run);
    events_.pop();
    run();
  }
  now_ = end;
}

absl::Duration World::Between(absl::Duration low, absl::Duration high) {
  return low + absl::Microseconds(dice_() % (absl::ToInt64Microseconds(high - low) + 1));
}

void World::Note(const std::string& text) {
  digest_ = (digest_ + made_) * 0x100000001b3 + std::hash<std::string>()(text);
  if (traces_) absl::PrintF("%9.4f %s\n", absl::ToDoubleSeconds(now_ - absl::UnixEpoch()), text);
}

void World::Violate(const std::string& text) {
  Note(text);
  if (violation_.empty()) violation_ = text;
}

}  // namespace expertd::simulation

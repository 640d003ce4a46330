#include "tests/simulation/network.h"

namespace expertd::simulation {

Network::Network(World& world)
    : world_(world),
      links_(world.sites(), std::vector<Trouble>(world.sites())),
      cut_off_(world.sites()) {}

void Network::Disturb(const std::vector<int>& some, const std::vector<int>& others, Trouble trouble,
                      absl::Duration duration) {
  Add(some, others, trouble, 1);
  world_.After(duration, [=, this] {
    world_.Note("links are back");
    Add(some, others, trouble, -1);
  });
}

void Network::Add(const std::vector<int>& some, const std::vector<int>& others, Trouble trouble,
                  int sign) {
  for (const int one : some) {
    for (const int other : others) {
      for (const auto& [from, to] : {std::pair(one, other), std::pair(other, one)}) {
        Trouble& link = links_[from][to];
        link.calls += sign * trouble.calls;
        link.losses += sign * trouble.losses;
        link.rows += sign * trouble.rows;
        cut_off_[to] &= ~world_.ranks_of(from);
        if (link.rows != 0) cut_off_[to] |= world_.ranks_of(from);
      }
    }
  }
}

std::optional<absl::Duration> Network::Carry(int from, int to) {
  const Trouble& link = links_[from][to];
  if (link.calls != 0 || (link.losses != 0 && world_.OneIn(5))) return std::nullopt;
  const absl::Duration most = link.losses != 0 && world_.OneIn(3) ? Seconds(3)
                              : world_.OneIn(50)                  ? Milliseconds(30)
                                                                  : Milliseconds(1);
  return world_.Between(absl::Microseconds(50), most);
}

}  // namespace expertd::simulation

#include "cli/rates.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "cli/common/text.h"

namespace expertd::cli {
namespace {

constexpr size_t kHottest = 5;

double Growth(uint64_t before, uint64_t after) {
  return static_cast<double>(after >= before ? after - before : after);
}

double Rounded(double value) { return std::round(value * 1000) / 1000; }
double Microseconds(uint64_t ns) { return static_cast<double>(ns) / 1000; }

/// The entry that `matches`, or one of zeros.
template <class Entry, class Matches>
const Entry& Earlier(const google::protobuf::RepeatedPtrField<Entry>& entries, Matches matches) {
  const auto found = std::find_if(entries.begin(), entries.end(), matches);
  return found == entries.end() ? Entry::default_instance() : *found;
}

/// Adds up the ranks of one group.
class GroupRates {
 public:
  explicit GroupRates(double seconds) : seconds_(seconds) {}

  void Add(const v1::RankActivity& before, const v1::RankActivity& after) {
    for (const v1::OperationActivity& now : after.operations()) {
      const auto same = [&](const auto& then) { return then.operation() == now.operation(); };
      AddOperation(Earlier(before.operations(), same), now, NewRow(after));
    }
    if (after.operations().empty()) NewRow(after);
    for (int i = 0; i < after.peers_size(); ++i) {
      const v1::PeerActivity& now = after.peers(i);
      const v1::PeerActivity then = i < before.peers_size() ? before.peers(i) : v1::PeerActivity();
      waits_[now.rank()].ns += Growth(then.waited_ns(), now.waited_ns());
      ++waits_[now.rank()].ranks;
      network_bytes_ += Growth(then.put_bytes(), now.put_bytes());
    }
    for (int i = 0; i < after.expert_tokens_size(); ++i) {
      const uint64_t then = i < before.expert_tokens_size() ? before.expert_tokens(i) : 0;
      experts_.emplace_back(after.first_expert() + i, Growth(then, after.expert_tokens(i)));
    }
  }

  Top::Group Finish(const std::string& name) {
    group_.set_name(name);
    group_.set_network_bytes_per_second(Rounded(network_bytes_ / seconds_));
    double longest = 0;
    for (const auto& [peer, wait] : waits_) {
      if (wait.ns / wait.ranks <= longest) continue;
      longest = wait.ns / wait.ranks;
      group_.set_slowest_rank(peer);
      group_.set_slowest_share(Rounded(longest / 1e9 / seconds_));
    }
    double all = 0;
    for (const auto& [expert, tokens] : experts_) all += tokens;
    std::ranges::sort(experts_, {},
                      [](const auto& expert) { return std::pair(-expert.second, expert.first); });
    for (size_t i = 0; i < std::min(kHottest, experts_.size()) && experts_[i].second > 0; ++i) {
      Top::Expert& hot = *group_.add_hottest();
      hot.set_expert(experts_[i].first);
      hot.set_tokens_per_second(Rounded(experts_[i].second / seconds_));
      hot.set_over_mean(Rounded(experts_[i].second * static_cast<double>(experts_.size()) / all));
    }
    return group_;
  }

 private:
  struct Wait {
    double ns = 0;
    int ranks = 0;
  };

  Top::Row& NewRow(const v1::RankActivity& rank) {
    Top::Row& row = *group_.add_rows();
    row.set_rank(rank.rank());
    row.set_stale(rank.stale());
    return row;
  }

  void AddOperation(const v1::OperationActivity& then, const v1::OperationActivity& now,
                    Top::Row& row) const {
    row.set_operation(Word(v1::Operation_Name(now.operation()), "OPERATION_"));
    row.set_per_second(Rounded(
        Growth(then.successes() + then.failures(), now.successes() + now.failures()) / seconds_));
    row.set_tokens_per_second(Rounded(Growth(then.tokens(), now.tokens()) / seconds_));
    row.set_p50_us(Microseconds(now.p50_ns()));
    row.set_p99_us(Microseconds(now.p99_ns()));
    row.set_max_us(Microseconds(now.max_ns()));
    row.set_failures(static_cast<double>(now.failures()));
  }

  const double seconds_;
  Top::Group group_;
  std::map<int, Wait> waits_;
  std::vector<std::pair<int, double>> experts_;
  double network_bytes_ = 0;
};

}  // namespace

Top RatesBetween(const v1::ActivityResponse& before, const v1::ActivityResponse& after) {
  const double seconds = std::max(Growth(before.uptime_us(), after.uptime_us()), 1.0) / 1e6;
  std::map<std::string, GroupRates> groups;
  for (const v1::RankActivity& now : after.ranks()) {
    const auto same = [&](const v1::RankActivity& then) {
      return then.rank() == now.rank() && then.group() == now.group();
    };
    groups.try_emplace(now.group(), seconds).first->second.Add(Earlier(before.ranks(), same), now);
  }
  Top top;
  top.set_seconds(Rounded(seconds));
  for (auto& [name, rates] : groups) *top.add_groups() = rates.Finish(name);
  return top;
}

}  // namespace expertd::cli

#include "tests/transport/unruly_nic.h"

#include <algorithm>
#include <deque>
#include <random>

namespace expertd::test {
namespace {

/// Carries a plain write over a channel that has none.
constexpr uint32_t kNoTag = ~0U;

class UnrulyChannel final : public proxy::Channel {
 public:
  UnrulyChannel(proxy::Channel& real, Mischief& mischief, int rank, int stripe, uint64_t seed)
      : real_(real), mischief_(mischief), rank_(rank), stripe_(stripe), random_(seed) {}

  bool ordered() const override { return mischief_.ordered; }

  size_t Post(int peer, std::span<const proxy::Write> writes) override {
    const size_t count = mischief_.reorders ? random_() % (writes.size() + 1) : writes.size();
    for (proxy::Write write : writes.first(count)) {
      mischief_.tags += write.tagged ? 1 : 0;
      mischief_.stripe_bytes[stripe_] += write.bytes;
      if (!std::exchange(write.tagged, true)) write.tag = kNoTag;
      held_.emplace_back(peer, write);
    }
    return count;
  }

  void Poll(proxy::Events& events) override {
    const int stalled = mischief_.stalled_peer;
    std::vector<std::pair<int, proxy::Write>> kept;
    std::vector<bool> passed_over(kMaxRanks);
    for (const auto& [peer, write] : held_) {
      const bool open = peer != stalled && rank_ != mischief_.stalled_source &&
                        !mischief_.is_cut(rank_, peer, stripe_) &&
                        !(ordered() && passed_over[peer]);
      // An ordered stripe pauses before a write, and then sends a run of them.
      const bool pauses = open && (ordered() ? mischief_.reorders && random_() % 4 == 0 : !Now());
      mischief_.overtakings += pauses && ordered() ? 1 : 0;
      if (open && !pauses && real_.Post(peer, {&write, 1}) == 1) {
        mischief_.overtakings += passed_over[peer] ? 1 : 0;
      } else {
        kept.emplace_back(peer, write);
        passed_over[peer] = true;
      }
    }
    held_ = std::move(kept);

    real_.Poll(events);
    std::erase(events.tags, kNoTag);
    tags_.insert(tags_.end(), events.tags.begin(), events.tags.end());
    events.tags.clear();
    std::erase_if(tags_, [&](uint32_t tag) { return Now() && (events.tags.push_back(tag), true); });
  }

  bool sending(int peer) const override {
    return real_.sending(peer) || std::ranges::count(held_, peer, &Held::first) != 0;
  }
  bool PrepareToSleep() override { return real_.PrepareToSleep(); }
  int fd() const override { return held_.empty() && tags_.empty() ? real_.fd() : -1; }

 private:
  using Held = std::pair<int, proxy::Write>;

  bool Now() { return !mischief_.reorders || random_() % 4 == 0; }

  proxy::Channel& real_;
  Mischief& mischief_;
  const int rank_;
  const int stripe_;
  std::mt19937_64 random_;
  std::vector<Held> held_;
  std::vector<uint32_t> tags_;
};

class UnrulyNic final : public proxy::Nic {
 public:
  UnrulyNic(std::unique_ptr<proxy::Nic> real, int channels, Mischief& mischief, int rank,
            int stripe)
      : real_(std::move(real)), stripe_(stripe) {
    for (int index = 0; index < channels; ++index) {
      channels_.emplace_back(real_->channel(index), mischief, rank, stripe,
                             (rank * channels + index) * kMaxStripes + stripe);
    }
  }

  /// With a plus for each stripe before it.
  std::string name() const override { return real_->name() + std::string(stripe_, '+'); }
  std::string device() const override { return real_->device(); }
  bool is_rdma() const override { return real_->is_rdma(); }
  absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window, uint64_t begin,
                                             uint64_t end) override {
    return real_->RegisterWindow(backend, window, begin, end);
  }
  absl::Status RegisterMail(std::span<std::byte> mail) override {
    return real_->RegisterMail(mail);
  }
  std::string endpoint_address() const override { return real_->endpoint_address(); }
  absl::Status Connect(int peer, std::string_view endpoint_address) override {
    return real_->Connect(peer, endpoint_address);
  }
  proxy::Channel& channel(int index) override { return channels_[index]; }

 private:
  const std::unique_ptr<proxy::Nic> real_;
  const int stripe_;
  std::deque<UnrulyChannel> channels_;
};

}  // namespace

std::unique_ptr<proxy::Nic> MakeUnruly(std::unique_ptr<proxy::Nic> nic, int channels,
                                       Mischief& mischief, int rank, int stripe) {
  return std::make_unique<UnrulyNic>(std::move(nic), channels, mischief, rank, stripe);
}

}  // namespace expertd::test

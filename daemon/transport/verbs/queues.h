#pragma once

#include <set>

#include "daemon/transport/proxy/nic.h"
#include "daemon/transport/verbs/hailer.h"

namespace expertd::verbs {

/// How work requests name the proxy's areas: an offset is added to the base.
struct Keys {
  uint64_t base[proxy::kAreas];
  uint32_t key[proxy::kAreas];
};

/// The numbers of the queue pairs that one rank has for another, or zeros.
struct PairNumbers {
  uint32_t reliable;
  uint32_t hailer;
};

/// One proxy thread's queue pairs on one NIC, with one completion queue and one shared receive
/// queue. A write's tag is its immediate data.
class Queues final : public proxy::Channel {
 public:
  /// `local` may be filled in later. Both it and `adapter` outlive the queues.
  Queues(const Adapter& adapter, const Keys& local, int rank, int ranks)
      : adapter_(adapter),
        library_(*adapter.library),
        local_(local),
        hailer_(adapter, rank, ranks),
        peers_(ranks) {}
  absl::Status Open();

  absl::Status AddPair(int peer);
  PairNumbers numbers(int peer) const;
  absl::Status Connect(int peer, const Address& own, const Address& there, PairNumbers numbers,
                       const Keys& keys, uint8_t timeout_exponent);

  bool ordered() const override { return true; }
  std::vector<std::string> TakeNews() override { return adapter_.TakeEvents(); }
  size_t Post(int peer, std::span<const proxy::Write> writes) override;
  void Poll(proxy::Events& events) override;
  bool sending(int peer) const override { return peers_[peer].in_flight != 0; }
  bool PrepareToSleep() override;
  int fd() const override { return notices_->fd; }

 private:
  struct Peer {
    Owned<ibv_qp> pair;
    Keys keys{};
    size_t in_flight = 0;
    bool failed = false;
  };

  /// Reads completions into `pending_`, and returns how many.
  int Harvest();
  void Fail(int peer, std::string cause);
  int PostReceives(int count);

  const Adapter& adapter_;
  const Library& library_;
  const Keys& local_;
  size_t in_flight_ = 0;
  proxy::Events pending_;
  Hailer hailer_;
  /// The numbers of the queue pairs whose other end is not known to be connected yet.
  std::set<uint32_t> unheard_;

  // Destroyed from the last to the first.
  Owned<ibv_comp_channel> notices_;
  Owned<ibv_cq> completions_;
  Owned<ibv_srq> receives_;
  std::vector<Peer> peers_;
};

}  // namespace expertd::verbs

#include "daemon/transport/proxy/links.h"

#include "absl/strings/str_cat.h"
#include "kernels/abi/atomics.h"

namespace expertd::proxy {
namespace {

/// Bounds the memory that a ring's requests can take. The protocol's credits allow far fewer.
constexpr uint64_t kMaxUnfinished = 1 << 18;
/// Acknowledgements piggyback on the peer's notes. After this many ticks without one, ask for one.
constexpr int64_t kTicksBeforeAsking = 3;

void Count(uint64_t& counter, uint64_t more) { StoreRelaxed(counter, LoadRelaxed(counter) + more); }

}  // namespace

Links::Links(std::vector<Channel*> channels, WindowAccess access, Listener& listener)
    : channels_(std::move(channels)),
      access_(std::move(access)),
      listener_(listener),
      links_(access_.view().ranks()),
      events_(channels_.size()) {}

void Links::Add(int peer, bool peer_bounces, size_t stripes) {
  links_[peer] = std::make_unique<Link>(access_, peer, peer_bounces, channels().first(stripes));
  peers_.push_back(peer);
}

void Links::Greet() {
  for (const int peer : peers_) {
    links_[peer]->sender.Greet();
    Fence(peer);
  }
}

void Links::Activate(Link& link) {
  if (!std::exchange(link.active, true)) active_.push_back(&link);
}

bool Links::Request(int peer, const Note& request) {
  Link* link = links_[peer].get();
  if (link == nullptr || link->sender.dropped()) return true;
  if (link->sender.unfinished() >= kMaxUnfinished) return false;
  link->sender.Request(request);
  Activate(*link);
  if (request.kind == Note::kSignal) Count(link->counters.signals, 1);
  if (request.kind == Note::kPut) {
    Count(link->counters.puts, 1);
    Count(link->counters.put_bytes, request.bytes);
  }
  return true;
}

uint64_t Links::Fence(int peer) {
  Link& link = *links_[peer];
  if (link.sender.unfinished() != 0) Activate(link);
  return link.sender.Fence();
}

bool Links::Receive() {
  bool received = false;
  for (size_t nic = 0; nic < channels_.size(); ++nic) {
    Events& events = events_[nic];
    events.tags.clear();
    events.failures.clear();
    channels_[nic]->Poll(events);
    received = received || !events.tags.empty();
    for (const uint32_t word : events.tags) {
      const Tag tag = Tag::Of(word);
      if (halted_ || tag.source >= links_.size() || links_[tag.source] == nullptr) continue;
      Link& link = *links_[tag.source];
      if (const char* flaw = link.receiver.OnTag(tag)) Lose(link, flaw, 1U << nic);
      Activate(link);
    }
  }
  // Complete the copies and flushes for these writes before any of them is acknowledged.
  Settle();
  for (size_t nic = 0; nic < channels_.size(); ++nic) {
    for (const auto& [peer, cause] : events_[nic].failures) {
      if (peer < 0) {
        Halt(cause, 1U << nic);
      } else if (links_[peer] != nullptr) {
        Lose(*links_[peer], cause, 1U << nic);
      }
    }
  }
  return received;
}

bool Links::Send() {
  if (active_.empty()) return false;
  for (Link* link : active_) {
    const uint64_t arrived = link->receiver.Visible();
    if (link->receiver.TakeAsked() && !link->lost) link->sender.Acknowledge(arrived);
    link->sender.Prepare(arrived);
  }
  Settle();
  bool posted = false;
  std::erase_if(active_, [&](Link* link) {
    posted = link->sender.Post() || posted;
    link->active = link->sender.has_writes();
    return !link->active;
  });
  return posted;
}

void Links::Settle() {
  const absl::Status& status = access_.Settle();
  if (!status.ok()) Halt(std::string(status.message()));
}

void Links::PassOnNews() {
  for (size_t nic = 0; nic < channels_.size(); ++nic) {
    for (const std::string& news : channels_[nic]->TakeNews()) {
      listener_.OnNews(static_cast<int>(nic), news);
    }
  }
}

void Links::Tick(std::chrono::nanoseconds patience) {
  PassOnNews();
  for (const int peer : peers_) {
    Link& link = *links_[peer];
    Sender& sender = link.sender;
    const bool gone = (LoadAcquire(access_.board().gone[peer / 64]) >> peer % 64 & 1) != 0;
    if (gone && !sender.dropped()) sender.Drop();

    const bool due = sender.unfinished() != 0 || sender.has_writes();
    const bool moved = std::exchange(link.heard, sender.acknowledged()) != sender.acknowledged();
    link.silence = due && !moved ? link.silence + 1 : 0;
    if (link.silence == kTicksBeforeAsking) Fence(peer);
    if (link.silence * kTick > patience) {
      Lose(link,
           absl::StrCat("it has acknowledged nothing for ",
                        absl::FormatDuration(absl::FromChrono(patience))),
           sender.busy_stripes());
    }
  }
}

void Links::LoseUnfinished(const std::string& cause) {
  for (const int peer : peers_) {
    Link& link = *links_[peer];
    if (link.sender.unfinished() != 0) Lose(link, cause, link.sender.busy_stripes());
  }
}

void Links::Lose(Link& link, const std::string& cause, uint32_t nics) {
  // Report no error for a peer that has left or has sent its farewell.
  if (!link.sender.dropped()) {
    PassOnNews();
    listener_.OnLost(link.peer, nics, cause);
  }
  link.lost = true;
  link.sender.Drop();
}

void Links::Halt(const std::string& cause, uint32_t nics) {
  if (std::exchange(halted_, true)) return;
  PassOnNews();
  listener_.OnLost(access_.view().rank, nics, cause);
  for (const int peer : peers_) {
    links_[peer]->lost = true;
    links_[peer]->sender.Drop();
  }
}

int Links::unfinished() const {
  for (const int peer : peers_) {
    if (links_[peer]->sender.unfinished() != 0) return peer;
  }
  return -1;
}

bool Links::sending() const {
  return refused() || std::ranges::any_of(peers_, [&](int peer) {
           return !links_[peer]->lost && links_[peer]->sender.busy_stripes() != 0;
         });
}

LinkCounters Links::counters(int peer) const {
  if (links_[peer] == nullptr) return {};
  const LinkCounters& counters = links_[peer]->counters;
  return {LoadRelaxed(counters.put_bytes), LoadRelaxed(counters.puts),
          LoadRelaxed(counters.signals)};
}

}  // namespace expertd::proxy

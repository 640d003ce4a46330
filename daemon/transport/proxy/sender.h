#pragma once

#include <array>
#include <deque>

#include "daemon/transport/proxy/nic.h"
#include "daemon/transport/proxy/window_access.h"

namespace expertd::proxy {

/// The sending side of a link. Requests queue here and not in the rings, so that a stalled peer
/// blocks no other.
class Sender {
 public:
  /// `channels` has one for each stripe.
  Sender(WindowAccess& access, int peer, bool peer_bounces, std::span<Channel* const> channels);

  /// Queues a write of a full MTU from this window to the peer's on each stripe, to test the path.
  void Greet();

  /// A put's `from` is its offset in the window.
  void Request(const Note& request) {
    waiting_.push_back(request);
    ++requests_;
  }
  /// Has the peer acknowledge all requests so far, and returns their count, for Done().
  uint64_t Fence() { return fenced_ = requests_; }
  /// Whether the first `requests` have arrived, or have been dropped.
  bool Done(uint64_t requests) const { return dropped_ || done_.requests >= requests; }
  uint64_t unfinished() const { return dropped_ ? 0 : requests_ - done_.requests; }
  bool dropped() const { return dropped_; }
  /// Gives up all requests. The caller makes no more.
  void Drop();

  /// Turns as many requests into writes as the peer has room for. `arrived` is the acknowledgement
  /// that their notes carry. The window access must settle before Post().
  void Prepare(uint64_t arrived);
  void Acknowledge(uint64_t arrived);
  /// Posts the prepared writes. Returns whether the channels took any.
  bool Post();
  /// Whether Prepare() and Post() have more to do without waiting for an acknowledgement.
  bool has_writes() const { return queued_ != 0 || backlogged_; }
  /// A bit for each stripe on which a write has yet to leave.
  uint32_t busy_stripes() const;

  /// The peer has all writes below `number`. Stale and impossible numbers are ignored.
  void OnAcknowledged(uint64_t number);
  uint64_t acknowledged() const { return done_.number; }

 private:
  /// A position in the link's stream: the writes, requests and bytes before it.
  struct Mark {
    uint64_t number = kFirstNumber;
    uint64_t requests = 0;
    uint64_t bytes = 0;
  };

  struct Stripe {
    Channel* channel;
    std::vector<Write> writes;
    /// Whether untagged payload has been queued with no numbered write after it yet.
    bool open = false;
  };

  bool PreparePiece(Note& put, uint64_t arrived);
  void TakeTurns(uint32_t bytes);
  void AddPayload(Write write);
  void AddNote(Note note, uint64_t arrived);
  void Add(Tag::Kind kind, Write write);
  bool ShouldAsk() const;
  Write Blank(Tag::Kind kind, uint64_t number) const;
  void Queue(Stripe& stripe, const Write& write);

  WindowAccess& access_;
  const int peer_;
  const bool peer_bounces_;
  /// The size of the bounce buffers, or 0 if neither side has them.
  const uint64_t bounce_bytes_;
  const MailLayout mail_;
  const bool ordered_;

  std::deque<Note> waiting_;
  /// The piece size of the first waiting put, or 0 until it is chosen.
  uint32_t piece_bytes_ = 0;
  std::vector<Stripe> stripes_;
  /// The stripe whose turn it is, and what it has taken in that turn.
  size_t current_ = 0;
  uint64_t turn_bytes_ = 0;
  size_t greetings_ = 0;
  /// How many writes all stripes have queued, and whether only that limit holds requests back.
  size_t queued_ = 0;
  bool backlogged_ = false;
  uint64_t requests_ = 0;
  uint64_t fenced_ = 0;
  bool dropped_ = false;
  Mark sent_, asked_, done_;
  /// By write number: the position just after each write in flight.
  std::array<Mark, kInFlight> marks_;
};

}  // namespace expertd::proxy

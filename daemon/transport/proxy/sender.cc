#include "daemon/transport/proxy/sender.h"

namespace expertd::proxy {
namespace {

using enum MailLayout::Way;

/// The sender asks for an acknowledgement each time it uses 1/kParts of the peer's room.
constexpr uint64_t kParts = 4;
/// The sender also asks after this many bytes, so that a slow link is not taken for a dead one.
constexpr uint64_t kMaxUnaskedBytes = uint64_t{4} << 20;
/// A stripe takes at least this many bytes before the next one does. Smaller pieces would cost more
/// than they gain.
constexpr uint32_t kTurnBytes = 32 << 10;
/// Bounds the queued writes, since unnumbered ones do not count against kInFlight.
constexpr size_t kMaxQueued = 256;
/// The largest MTU of InfiniBand and RoCE.
constexpr uint32_t kGreetingBytes = 4096;
static_assert(kGreetingBytes <= kMinSlotBytes);

}  // namespace

Sender::Sender(WindowAccess& access, int peer, bool peer_bounces,
               std::span<Channel* const> channels)
    : access_(access),
      peer_(peer),
      peer_bounces_(peer_bounces),
      bounce_bytes_(
          peer_bounces || access.bounces() ? MailLayout{access.view().ranks()}.bounce_bytes() : 0),
      mail_{access.view().ranks()},
      ordered_(channels[0]->ordered()),
      // Start on a stripe that depends on the peer, so that small puts use all stripes too.
      current_(peer % channels.size()) {
  for (Channel* channel : channels) stripes_.push_back({channel});
}

/// Writing to a slot is safe: no kernel runs yet, and its source rewrites it before any reads it.
void Sender::Greet() {
  const WindowLayout& layout = access_.view().layout;
  for (greetings_ = 0; greetings_ < stripes_.size(); ++greetings_) {
    Request({Note::kPut, kGreetingBytes, layout.slot_offset(0, 0, access_.view().rank),
             layout.network_end() - kGreetingBytes});
  }
}

void Sender::Drop() {
  dropped_ = true;
  waiting_.clear();
  for (Stripe& stripe : stripes_) stripe.writes.clear();
  queued_ = 0;
  backlogged_ = false;
}

void Sender::Prepare(uint64_t arrived) {
  // A piece of a put can take a number for each stripe, and one for a note.
  const auto has_room = [&] { return sent_.number + stripes_.size() < done_.number + kInFlight; };
  backlogged_ = false;
  while (!waiting_.empty() && has_room()) {
    backlogged_ = queued_ >= kMaxQueued;
    if (backlogged_) return;
    Note& request = waiting_.front();
    if (request.kind != Note::kPut) {
      ++sent_.requests;
      AddNote(request, arrived);
    } else if (!PreparePiece(request, arrived)) {
      return;
    }
    if (request.bytes == 0) waiting_.pop_front();
  }
  const bool fence_is_unasked = Max(asked_.requests, done_.requests) < fenced_;
  if (fence_is_unasked && !dropped_ && has_room()) AddNote({Note::kNothing}, arrived);
}

/// Takes the piece off the front of `put`. Returns false if the bounce buffer is full.
bool Sender::PreparePiece(Note& put, uint64_t arrived) {
  if (piece_bytes_ == 0) {
    const uint64_t share = AlignUp(CeilDiv<uint64_t>(put.bytes, stripes_.size()), kSlotAlignment);
    piece_bytes_ = std::clamp<uint64_t>(share, kTurnBytes, kMaxWriteBytes);
  }
  Write write{kWindow, kWindow, Min(put.bytes, piece_bytes_), 0, put.from, put.to};
  uint64_t place = 0;
  if (bounce_bytes_ != 0) {
    place = sent_.bytes % bounce_bytes_;
    write.bytes = std::min({uint64_t{write.bytes}, bounce_bytes_ / kParts, bounce_bytes_ - place});
    if (sent_.bytes + write.bytes > done_.bytes + bounce_bytes_) return false;
  }
  TakeTurns(write.bytes);
  if (access_.bounces()) {
    write.from_area = kMail;
    write.from = mail_.bounce(kOut, peer_) + place;
    access_.CopyOut(write.from, put.from, write.bytes);
  }
  if (peer_bounces_) {
    write.to_area = kMail;
    write.to = mail_.bounce(kIn, access_.view().rank) + place;
    AddPayload(write);
  }
  sent_.bytes += write.bytes;
  if (write.bytes == put.bytes) {
    ++sent_.requests;
    piece_bytes_ = 0;
  }
  if (peer_bounces_) {
    AddNote({Note::kPut, write.bytes, put.to, place}, arrived);
  } else {
    AddPayload(write);
    if (ordered_ && ShouldAsk()) AddNote({Note::kNothing}, arrived);
  }
  put = {Note::kPut, put.bytes - write.bytes, put.to + write.bytes, put.from + write.bytes};
  return true;
}

void Sender::TakeTurns(uint32_t bytes) {
  if (greetings_ != 0 || turn_bytes_ >= kTurnBytes) {
    greetings_ -= greetings_ != 0 ? 1 : 0;
    current_ = (current_ + 1) % stripes_.size();
    turn_bytes_ = 0;
  }
  turn_bytes_ += bytes;
}

/// On an ordered channel payload is a plain RDMA write, which may use adaptive routing and costs
/// the peer neither a receive WQE nor a completion.
void Sender::AddPayload(Write write) {
  if (!ordered_) return Add(Tag::kPayload, write);
  write.tagged = false;
  stripes_[current_].open = true;
  Queue(stripes_[current_], write);
}

void Sender::AddNote(Note note, uint64_t arrived) {
  const bool behind_payload = std::exchange(stripes_[current_].open, false);
  for (Stripe& stripe : stripes_) {
    if (!std::exchange(stripe.open, false)) continue;
    // This write's acknowledgement says nothing of later stripes, so it completes no request.
    Mark mark = marks_[(sent_.number - 1) % kInFlight];
    mark.number = sent_.number + 1;
    marks_[sent_.number % kInFlight] = mark;
    Queue(stripe, Blank(Tag::kPayload, sent_.number++));
  }
  const uint64_t from = mail_.note(kOut, peer_, sent_.number);
  const uint64_t to = mail_.note(kIn, access_.view().rank, sent_.number);
  note.acknowledged = arrived;
  access_.note(from) = note;
  Add(behind_payload ? Tag::kNoteBehindPayload : Tag::kNote,
      {kMail, kMail, sizeof(Note), 0, from, to});
}

void Sender::Add(Tag::Kind kind, Write write) {
  const uint64_t number = sent_.number++;
  marks_[number % kInFlight] = sent_;
  const bool asks = ShouldAsk();
  if (asks) asked_ = sent_;
  write.tag = Tag::For(kind, access_.view().rank, number, asks).word();
  Queue(stripes_[current_], write);
}

/// Asks often enough that whenever the peer's room is full, an acknowledgement is on its way.
bool Sender::ShouldAsk() const {
  const Mark& known = asked_.number > done_.number ? asked_ : done_;
  const uint64_t part = bounce_bytes_ != 0 ? bounce_bytes_ / kParts : kMaxUnaskedBytes;
  return sent_.number - known.number >= kInFlight / kParts || sent_.bytes - known.bytes >= part ||
         (known.requests < fenced_ && sent_.requests >= fenced_);
}

Write Sender::Blank(Tag::Kind kind, uint64_t number) const {
  const int rank = access_.view().rank;
  const uint32_t tag = Tag::For(kind, rank, number, false).word();
  return {kMail, kMail, 16, tag, mail_.blank(kOut, peer_), mail_.blank(kIn, rank)};
}

void Sender::Queue(Stripe& stripe, const Write& write) {
  stripe.writes.push_back(write);
  ++queued_;
}

void Sender::Acknowledge(uint64_t arrived) {
  Queue(stripes_[current_], Blank(Tag::kAcknowledgement, arrived));
}

bool Sender::Post() {
  const size_t before = queued_;
  for (auto& [channel, writes, open] : stripes_) {
    if (writes.empty()) continue;
    const size_t taken = channel->Post(peer_, writes);
    writes.erase(writes.begin(), writes.begin() + static_cast<ptrdiff_t>(taken));
    queued_ -= taken;
  }
  return queued_ != before;
}

uint32_t Sender::busy_stripes() const {
  uint32_t busy = 0;
  for (size_t index = 0; index < stripes_.size(); ++index) {
    const Stripe& stripe = stripes_[index];
    if (!stripe.writes.empty() || stripe.channel->sending(peer_)) busy |= 1U << index;
  }
  return busy;
}

void Sender::OnAcknowledged(uint64_t number) {
  if (number > done_.number && number <= sent_.number) done_ = marks_[(number - 1) % kInFlight];
}

}  // namespace expertd::proxy

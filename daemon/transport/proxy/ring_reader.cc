#include "daemon/transport/proxy/ring_reader.h"

#include "absl/strings/str_format.h"
#include "daemon/transport/proxy/bounds.h"

namespace expertd::proxy {
namespace {

/// The most entries taken from one ring before the others have their turn.
constexpr uint64_t kBatch = 64;
constexpr size_t kMaxQuiets = NetRing::kEntries;

}  // namespace

RingReader::RingReader(const View& view, Board& board, int index, Links& links)
    : view_(view),
      index_(index),
      ring_(board.rings[index]),
      links_(links),
      next_(LoadAcquire(ring_.taken)) {}

bool RingReader::published() const {
  return LoadAcquire(ring_.entries[next_ % NetRing::kEntries].number) == next_ + 1;
}

void RingReader::SetAsleep(bool asleep) { std::atomic_ref(ring_.asleep).exchange(asleep ? 1 : 0); }

bool RingReader::Take() {
  const uint64_t first = next_;
  for (; next_ - first < kBatch && published(); ++next_) {
    // Volatile, or the compiler could read a field again after its check.
    const volatile RingEntry& place = ring_.entries[next_ % NetRing::kEntries];
    stalled_ = !Obey({place.to, place.from, place.bytes, place.peer, place.op});
    if (stalled_) break;
  }
  if (next_ == first) return false;
  StoreRelease(ring_.taken, next_);
  return true;
}

/// Returns false if the entry must wait.
bool RingReader::Obey(const RingEntry& entry) {
  if (const char* flaw = Flaw(view_, index_, entry)) {
    // Halt, since skipping this entry would let a later signal announce a put that was never sent.
    links_.Halt(absl::StrFormat("ring %d names %s (peer %d, to %d, from %d, %d bytes)", index_,
                                flaw, entry.peer, entry.to, entry.from, entry.bytes));
    return true;
  }
  if (entry.op == RingOp::kQuiet) return StartQuiet();
  return links_.Request(entry.peer, entry.op == RingOp::kPut
                                        ? Note{Note::kPut, entry.bytes, entry.to, entry.from}
                                        : Note{Note::kSignal, 0, entry.to, entry.from});
}

bool RingReader::StartQuiet() {
  if (quiets_.size() == kMaxQuiets) return false;
  Quiet& quiet = quiets_.emplace_back(Quiet{next_});
  for (const int peer : links_.peers()) {
    if (RingFor(index_ / kRingsOfLane, peer) != index_) continue;
    const uint64_t fence = links_.Fence(peer);
    if (!links_.Done(peer, fence)) quiet.fences.emplace_back(peer, fence);
  }
  return true;
}

void RingReader::EndQuiets() {
  for (; !quiets_.empty(); quiets_.pop_front()) {
    Quiet& quiet = quiets_.front();
    for (; !quiet.fences.empty(); quiet.fences.pop_back()) {
      if (!links_.Done(quiet.fences.back().first, quiet.fences.back().second)) return;
    }
    StoreRelease(ring_.quieted, quiet.number + 1);
  }
}

}  // namespace expertd::proxy

#include "daemon/transport/proxy/receiver.h"

#include "daemon/transport/proxy/bounds.h"

namespace expertd::proxy {

const char* Receiver::OnTag(Tag tag) {
  if (flaw_ != nullptr) return flaw_;
  if (tag.kind == Tag::kAcknowledgement) {
    sender_.OnAcknowledged(tag.Widen(sender_.acknowledged()));
    return nullptr;
  }
  const uint64_t number = tag.Widen(arrived_);
  if (number - arrived_ >= kInFlight) return flaw_ = "it sent a write out of turn";
  early_[number % kInFlight] = tag;

  const MailLayout mail{access_.view().ranks()};
  while (const std::optional<Tag> next = std::exchange(early_[arrived_ % kInFlight], {})) {
    if (next->kind != Tag::kNote) access_.Written();
    if (next->kind != Tag::kPayload) {
      flaw_ = Obey(Note(access_.note(mail.note(MailLayout::kIn, peer_, arrived_))));
      if (flaw_ != nullptr) return flaw_;
    }
    if (next->asks != 0) {
      asked_ = true;
      access_.Reveal();
    }
    ++arrived_;
  }
  return nullptr;
}

const char* Receiver::Obey(const Note& note) {
  sender_.OnAcknowledged(note.acknowledged);
  const MailLayout mail{access_.view().ranks()};
  switch (note.kind) {
    case Note::kNothing: return nullptr;
    case Note::kPut:
      if (!access_.bounces() || note.from > mail.bounce_bytes() ||
          note.bytes > mail.bounce_bytes() - note.from ||
          !MayWrite(access_.view().layout, peer_, note.to, note.bytes)) {
        return "it sent a put to bytes that are not its to write";
      }
      access_.CopyIn(note.to, mail.bounce(MailLayout::kIn, peer_) + note.from, note.bytes);
      return nullptr;
    case Note::kSignal:
      if (!MayRaise(peer_, note.to)) return "it raised another rank's signal";
      access_.Raise(static_cast<int>(note.to), note.from);
      return nullptr;
    case Note::kFarewell: sender_.Drop(); return nullptr;
  }
  return "it sent a note of an unknown kind";
}

}  // namespace expertd::proxy

#pragma once

#include <optional>

#include "daemon/transport/proxy/sender.h"

namespace expertd::proxy {

/// The receiving side of a link. It acts on a write once all with lower numbers have arrived.
class Receiver {
 public:
  /// `sender` is the other direction, which takes the acknowledgements.
  Receiver(WindowAccess& access, int peer, Sender& sender)
      : access_(access), peer_(peer), sender_(sender) {}

  /// Returns the peer's protocol violation, or null. After one, all its writes are ignored.
  const char* OnTag(Tag tag);

  /// The number to acknowledge after WindowAccess::Settle(): that of the first write that is
  /// missing, or that the GPUs may not see yet.
  uint64_t Visible() { return visible_ = access_.unflushed() ? visible_ : arrived_; }
  /// Whether the peer has asked for an acknowledgement since the last call.
  bool TakeAsked() { return std::exchange(asked_, false); }

 private:
  const char* Obey(const Note& note);

  WindowAccess& access_;
  const int peer_;
  Sender& sender_;

  uint64_t arrived_ = kFirstNumber;
  uint64_t visible_ = kFirstNumber;
  bool asked_ = false;
  const char* flaw_ = nullptr;
  /// By number: writes that have overtaken others.
  std::array<std::optional<Tag>, kInFlight> early_;
};

}  // namespace expertd::proxy

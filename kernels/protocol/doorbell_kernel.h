// The doorbell kernel: a small kernel on the worker's stream, which hands a command to a persistent
// kernel and holds the stream meanwhile. doorbell.h has the other side.
//
// For a command that `starts`, the doorbell kernel frees the stream once the engine has read the
// inputs. The receive half's doorbell kernel then only waits, and rings only if the engine has left
// that half undone.
#pragma once

#include "kernels/protocol/abandon.h"
#include "kernels/protocol/knock.h"

namespace expertd {

/// A doorbell kernel's shared memory.
struct RingState {
  enum Next : int32_t { kEnd, kRing, kMarkResults };

  Next next;
  /// For Knocker. The caller zeroes it.
  uint32_t knocked;
  uint64_t bell;
  /// The lane's state before this command, which becomes LaneControl::started if it `starts`.
  Started before;
  uint32_t words[Doorbell::kWords];
};

template <class Team>
class DoorbellKernel {
 public:
  EXPERTD_HD DoorbellKernel(Team& team, const View& view, const Ringing& ringing, RingState& state)
      : team_(team),
        view_(view),
        ringing_(ringing),
        command_(ringing.command),
        state_(state),
        lane_(view.control(view.rank).lanes[ringing.lane]),
        doorbell_(lane_.doorbells[ringing.protocol]) {}

  /// One block calls this. team.AwaitTurn() waits for the stream's previous kernel, which only a
  /// team that kStartsEarly must. team.PublishWord() stores a word, ordered after the stream's
  /// earlier writes. team.Wake() raises a word that a parked kernel may be waiting on.
  EXPERTD_HD void Run() {
    const bool leads = team_.thread() == 0;
    const uint64_t start = team_.Now();
    // Reading kernel parameters goes word by word, so it is done before the turn.
    ForEach(team_, Doorbell::kWords,
            [&](int i) { state_.words[i] = WordOf<uint32_t>(command_, i); });
    if constexpr (Team::kStartsEarly) {
      team_.AwaitTurn();
      if (leads) Knocker(view_, ringing_, state_.knocked).NoteTurn(team_.Now() - start);
    }
    if (leads) state_.next = Approach();
    team_.Sync();
    if (state_.next == RingState::kRing) {
      Publish();
      team_.Sync();
      if (leads) state_.next = AwaitAnswer();
      team_.Sync();
    }
    if (EXPERTD_RARELY(state_.next == RingState::kMarkResults)) {
      MarkUnserved(view_, command_, ringing_.addresses, team_.thread(), team_.threads());
    }
    // The engine may still be at work on a command that has started.
    if (leads && owes_ticket_ && lane_.started.fingerprint == 0) PostTicket();
  }

 private:
  /// What Watch() waits for: that the inputs have been read, or that the command has ended.
  /// kMayRing is kEnded where another ring will follow, so the stream's next kernel must not launch
  /// early.
  enum Until { kSent, kEnded, kMayRing };

  EXPERTD_HD void PostTicket() {
    StoreRelaxed(view_.board->ended[ringing_.lane], ringing_.ticket);
    owes_ticket_ = false;
  }

  /// Adds a ring to the bell, unless the lane must refuse the command or the engine has run it.
  EXPERTD_HD RingState::Next Approach() {
    const bool may_follow = command_.phase == Phase::kReceive;
    const Revocation abandoned{LoadRelaxed<Scope::kGpu>(lane_.abandoned)};
    const Started started = lane_.started;
    const uint64_t done = LoadRelaxed<Scope::kGpu>(doorbell_.done);
    // A command that has started may be writing the sequence number, which is then not used. A GPU
    // loads it regardless, so that this load does not wait for the load of `started`.
    const uint64_t sequence =
        kOnGpu || started.fingerprint == 0 ? LoadRelaxed<Scope::kGpu>(lane_.state.sequence) : 0;
    // Ring before the loads above return, and undo the ring in the rare cases that forbid it.
    if (!may_follow) TakeRing();
    state_.before = {ringing_.fingerprint, done,
                     started.fingerprint != 0 ? started.sequence : sequence};
    if (EXPERTD_RARELY(abandoned || (started.fingerprint != 0 && !may_follow))) {
      if (!may_follow) AddRelaxed<Scope::kGpu>(doorbell_.bell, 0 - kOneRing);
      if (abandoned) return Fail(abandoned.fault(), state_.before);
      const bool may_pass = IsPipe(command_.op) || command_.op == Op::kPing;
      return may_pass ? Pass(started) : Fail({Cause::kReceiveMissing}, started);
    }
    if (started.fingerprint != 0) return Follow(started);
    if (may_follow) TakeRing();
    posts_early_ = command_.starts == 0;
    return RingState::kRing;
  }

  /// Rings for a pipeline message or a ping between the halves of a command that has started. They
  /// use the other doorbell, but must first wait, since a lane runs one command at a time.
  EXPERTD_HD RingState::Next Pass(const Started& started) {
    Headway headway{};
    if (const Revocation given_up = Watch(kLowLatency, started.done, kMayRing, headway)) {
      return Fail(given_up.fault(), started);
    }
    TakeRing();
    return RingState::kRing;
  }

  /// The receive half of a command that has started.
  EXPERTD_HD RingState::Next Follow(const Started& started) {
    Headway headway{};
    lane_.started.fingerprint = 0;
    if (const Revocation given_up = Watch(kLowLatency, started.done, kEnded, headway)) {
      return Fail(given_up.fault(), started);
    }
    if (!headway.halted()) {
      return started.fingerprint == ringing_.fingerprint ? RingState::kEnd
                                                         : Fail({Cause::kSendMissing}, started);
    }
    state_.before.done = LoadRelaxed<Scope::kGpu>(doorbell_.done);
    TakeRing();
    return RingState::kRing;
  }

  EXPERTD_HD void TakeRing() {
    state_.bell = AddRelaxed<Scope::kGpu>(doorbell_.bell, kOneRing) + kOneRing;
  }

  EXPERTD_HD void Publish() {
    if (team_.thread() == 0) {
      ClaimSms(view_, doorbell_);
      team_.Wake(doorbell_.wake, WakeOf(GenerationOf(state_.bell)));
    }
    for (int i = team_.thread(); i < Doorbell::kWords; i += team_.threads()) {
      team_.PublishWord(doorbell_.command[i], TagOf(state_.bell) | state_.words[i]);
    }
  }

  EXPERTD_HD RingState::Next AwaitAnswer() {
    const bool starts = command_.starts != 0;
    Headway headway{};
    if (const Revocation given_up =
            Watch(ringing_.protocol, state_.before.done, starts ? kSent : kEnded, headway)) {
      return Fail(given_up.fault(), state_.before);
    }
    if (EXPERTD_RARELY(headway.refused())) return RingState::kMarkResults;
    if (starts) lane_.started = state_.before;
    return RingState::kEnd;
  }

  /// Waits until the command that found Doorbell::done at `before` has ended, or has only sent.
  EXPERTD_HD Revocation Watch(Protocol protocol, uint64_t before, Until until, Headway& headway) {
    const bool until_sent = until == kSent;
    const uint64_t& done = lane_.doorbells[protocol].done;
    const auto look = [&] { return headway = {LoadAcquire<Scope::kGpu>(done) - before}; };
    const Revocation given_up = Await(team_, view_, ringing_.lane, -1, [&] {
      // Let the stream's next kernel launch early only once this wait needs no further SMs to end,
      // either for the engine or for a peer on the same GPU.
      if (look().begun() && until != kMayRing &&
          (until_sent || headway.goes_on() || (headway.ended_shares() != 0 && !headway.halted()))) {
        team_.NearsEnd();
      }
      if (posts_early_ && owes_ticket_ && headway.begun()) PostTicket();
      return headway.ended() || (until_sent && headway.sent());
    });
    if (EXPERTD_RARELY(given_up)) Abandon(team_, lane_, given_up, [&] { return look().ended(); });
    return given_up;
  }

  EXPERTD_HD RingState::Next Fail(const Fault& fault, const Started& at) {
    PostFailure(view_, {fault, command_.op, ringing_.lane, at.sequence});
    return RingState::kMarkResults;
  }

  Team& team_;
  const View& view_;
  const Ringing& ringing_;
  const Command& command_;
  RingState& state_;
  LaneControl& lane_;
  Doorbell& doorbell_;
  bool owes_ticket_ = ringing_.ticket != 0;
  /// Whether the ticket is due once the command has begun, since the engine closes no region until
  /// its kernels have ended. At this kernel's end, a store across PCIe would delay the next kernel.
  bool posts_early_ = false;
};

}  // namespace expertd

// How a block learns which sources count in a step, and where their rows are.
//
// Warps share out the work by the openings, so either all blocks must count a source or none. An
// opening is therefore a word that is only ever raised, which a reader can mask by
// compare-and-swap. A packet would not do, since a late store could overwrite the mask.
#pragma once

#include "kernels/low_latency/arrival.h"
#include "kernels/protocol/publication.h"

namespace expertd::low_latency {

/// Writes the Header that the group's other protocol would read. One thread calls this.
template <class Context>
EXPERTD_HD void WriteInboxHeader(Context& c, int reader, Opening opening, const Fault& fault) {
  WriteHeader(c, reader, {Where::kInbox}, fault);
  if constexpr (kSpansNodes<Context>) {
    ControlMessage& control_message = *At<ControlMessage>(c.slot_to(reader), 0);
    control_message.opening = opening.bits;
    control_message.relay = reader;
    control_message.chunks = {};
  }
}

/// For a reader on another node, the opening goes with the message.
template <class Context>
EXPERTD_HD void PostOpening(Context& c, int reader, Opening opening) {
  if (c.is_remote(reader)) return WriteInboxHeader(c, reader, opening, {});
  RaiseRelaxed(c.lane(reader).openings[c.parity()][c.rank()],
               Opening::WordOf(c.state.step) + opening.bits);
}

/// Whether a word of LaneControl::openings is masked, or belongs to the current step.
template <class Context>
EXPERTD_HD bool IsOpen(const Context& c, uint64_t word) {
  return word >= kMaskedFlag || word >> Opening::kBits == c.state.step + 1;
}

/// The opening in the message of `source`, as a word of LaneControl::openings, or 0 until that
/// message has come.
template <class Context>
EXPERTD_HD uint64_t OpeningOfMessage(const Context& c, int source) {
  if (!HasSignalled(c, source)) return 0;
  return Opening::WordOf(c.state.step) + Opening::In(ControlMessageFrom(c, source).opening).bits;
}

/// Loads the word with the opening of `source`. Once that is open, a message may be read.
///
/// Every block polls a message's signal for itself, unless that would cross PCIe, or the blocks
/// must agree on a mask. Then the closing block alone does, and raises the word for the others.
template <class Context>
EXPERTD_HD uint64_t LoadOpening(const Context& c, int source) {
  if constexpr (kSpansNodes<Context>) {
    if (c.is_remote(source)) {
      if (c.team.port.SignalsAreOnGpu() && !c.masks()) return OpeningOfMessage(c, source);
      const uint64_t word = LoadAcquire<Scope::kGpu>(c.opening(source));
      const uint64_t came = c.closes() && !IsOpen(c, word) ? OpeningOfMessage(c, source) : 0;
      if (came == 0) return word;
      RaiseRelease<Scope::kGpu>(c.opening(source), came);
      return c.masks() ? LoadAcquire<Scope::kGpu>(c.opening(source)) : came;
    }
  }
  return LoadRelaxed(c.opening(source));
}

/// Returns zeros unless the source opens the step.
template <class Team>
EXPERTD_COLD Opening AwaitOpeningSlowly(Team team, int source) {
  auto c = ContextOf(team);
  const uint64_t least = Opening::WordOf(c.state.step);
  uint64_t word = 0;
  const auto came = [&] {
    word = LoadOpening(c, source);
    if constexpr (kSpansNodes<decltype(c)>) {
      // A source may send its message and leave before the closing block has passed it on.
      if (word < least && c.is_remote(source) && !c.masks() && IsGone(c.view, source)) {
        word = OpeningOfMessage(c, source);
      }
    }
    return word >= least;
  };
  if (!AwaitSource(c, source, came)) {
    // The closing block may yet pass on a message for which this block has stopped waiting.
    if (LoadRelaxed(c.flag(source)) >= kMaskedFlag || (c.is_remote(source) && c.masks())) {
      MaskUnlessRaised(c.opening(source), least);
    }
    word = LoadOpening(c, source);
  }
  if (IsOpen(c, word)) return Opening::In(word);
  if (word > least) FailCorrupt(c, source);  // The source is ahead, and so has lost count of steps.
  return {};
}

template <class Context>
EXPERTD_HD Opening AwaitOpening(Context& c, int source) {
  uint64_t word = 0;
  const bool came = PollBriefly(c.team, [&] { return IsOpen(c, word = LoadOpening(c, source)); });
  return EXPERTD_RARELY(!came) ? AwaitOpeningSlowly(c.team, source) : Opening::In(word);
}

/// The Form of the rows in a message. A combine sums nothing for another node, since the weights
/// would cost a crossing, and a token seldom has two experts on one rank of a large group.
template <class Context>
EXPERTD_HD uint32_t MessageForm(const Context& c) {
  return Form::kPresent | (c.op() == Op::kCombine && c.by_token() ? Form::kSummed : 0);
}

/// The rows that a combine returns for each token, in a Form.
template <class Context>
EXPERTD_HD int RowsOfToken(const Context& c, uint32_t form) {
  return (form & Form::kSummed) != 0 ? 1 : c.geometry.unsummed_rows;
}

/// How many row places of a source this rank may read, according to the source's opening.
template <class Context>
EXPERTD_HD int RowsRead(const Context& c, Opening opening) {
  return c.op() == Op::kDispatch ? opening.count()
                                 : c.command.tokens * RowsOfToken(c, opening.bits);
}

/// The slow path of NoteSource(): for a source that is absent or out of bounds, or whose rows come
/// behind a flag, which this awaits. A replay comes here too, and reads marked rows from the slot.
template <class Team>
EXPERTD_COLD void NoteUnusualSource(Team team, int source, Opening opening) {
  auto c = ContextOf(team);
  Source& noted = c.block.sources[source] = {};
  if (!opening.has(Form::kPresent)) {
    if (!c.lacks(source)) BlockOr(c.block.trouble, Trouble::kDisagreed);
    // No output may overwrite an input that another block of this rank has yet to read.
    if (source != c.rank() || c.command.in_place == 0) return;
    Await(team, c.view, c.command.lane, -1, [&] {
      return LoadAcquire(c.flag(source)) >= FlagAfterRows(c.state.step) || LoadRevocation(c.view);
    });
    return;
  }
  const int rows = RowsRead(c, opening);
  const bool marked = opening.has(Form::kMarked);
  if (opening.count() > c.shape().max_tokens ||
      (kSpansNodes<decltype(c)> && opening.has(Form::kInOutbox)) ||
      (marked ? rows > c.inbox().marked_rows : !c.inbox().slot_holds(c.view.layout, rows))) {
    return NoteUnsound(c, source);
  }
  std::byte* window = c.view.window(opening.has(Form::kInOutbox) ? source : c.rank());
  noted = {At<Unit>(window, c.slot_offset(source) + kHeaderBytes), opening.count(),
           opening.bits & ~Form::kMarked};
  if (marked) return;
  if (c.masks()) BlockOr(c.block.trouble, Trouble::kReadSlot);
  uint64_t flag = 0;
  const auto came = [&] {
    return (flag = LoadAcquire(c.flag(source))) >= FlagAfterRows(c.state.step);
  };
  if (AwaitSource(c, source, came) && flag >= kMaskedFlag) NoteAbsence(team, source, {});
}

/// Fills in Shared::sources. One thread calls this for each source, and a barrier follows.
template <class Context>
EXPERTD_HD void NoteSource(Context& c, int source, Opening opening, bool replays) {
  constexpr uint32_t kUsual = Form::kPresent | Form::kMarked;
  if (c.is_remote(source)) {
    if (EXPERTD_RARELY(!opening.has(Form::kPresent) || opening.count() > c.shape().max_tokens)) {
      return NoteUnusualSource(c.team, source, opening);
    }
    c.block.sources[source] = {c.inbox_from(source) + c.inbox().message_rows(), opening.count(),
                               MessageForm(c)};
    return;
  }
  if (EXPERTD_RARELY((opening.bits & kUsual) != kUsual || opening.count() > c.shape().max_tokens ||
                     RowsRead(c, opening) > c.inbox().marked_rows || replays)) {
    return NoteUnusualSource(c.team, source, opening);
  }
  c.block.sources[source] = {c.inbox_from(source) + c.inbox().marked, opening.count(),
                             opening.bits};
}

}  // namespace expertd::low_latency

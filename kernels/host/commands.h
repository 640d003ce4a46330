// The host's side of checking a command. A refusal names the argument as the public header does.
#pragma once

#include <span>
#include <string_view>

#include "base/status.h"
#include "kernels/abi/window.h"

namespace expertd {

struct Ringing;

/// Checks the fields, and that the right buffers are given and aligned. It makes no allocation and
/// no system call unless it refuses. Buffers may be addresses or references.
absl::Status CheckCommand(const View& view, const Command& command);

/// Turns the references of a checked command into addresses, if each buffer lies within its region.
/// `regions` is indexed by region; an unused entry has the address 0.
absl::Status ResolveCommand(const View& view, std::span<const Region> regions, Command& command);

/// How many bytes of a buffer a checked command may touch.
uint64_t BytesOfBuffer(const View& view, const Command& command, Buffer buffer);

absl::StatusOr<uint64_t> SlotBytesFor(const Shape& shape, int ranks);
absl::StatusOr<uint64_t> HandleBytesFor(const Shape& shape, int ranks, int tokens, int capacity);

/// Checks a group's sizes against the limits. A `slot_bytes` of 0 takes the default; others are
/// rounded up, as is `heap_bytes`.
absl::StatusOr<WindowLayout> MakeWindowLayout(int ranks, uint64_t slot_bytes, uint64_t heap_bytes);
/// Checks the sizes of a group's pipelines, and adds them. A `depth` of 0 takes the default.
absl::Status AddPipes(WindowLayout& layout, uint64_t bytes, int depth);

/// The doorbell kernel's argument for a checked command, which is given twice: with references, and
/// with the worker's addresses.
Ringing RingingOf(const View& view, const Command& referenced, const Command& addressed);

/// A doorbell's bit in Board::doorbells_used.
constexpr uint64_t DoorbellBit(int lane, Protocol protocol) {
  return uint64_t{1} << (protocol * kLanes + lane);
}
/// Call this before launching a doorbell kernel. A GPU's engine serves a doorbell only after the
/// first such call, which alone makes a system call.
void NoteRinging(Board& board, const Ringing& ringing);

}  // namespace expertd

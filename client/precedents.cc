#include "client/precedents.h"

#include <cstring>

#include "kernels/abi/check.h"

namespace expertd::client {

int Precedents::IndexOf(const Command& command) {
  const int phase = static_cast<int>(command.phase);
  const bool combines = command.op == Op::kCombine;
  const bool valid = InRange(command.lane, kLanes) && InRange(phase, kPhases);
  if (!valid || (!combines && command.op != Op::kDispatch)) return kNoEntry;
  return (command.lane * kPhases + phase) * 2 + (combines ? 1 : 0);
}

void Precedents::Add(const View& view, const Command& command, const Prepared& prepared) {
  if (!prepared.geometry.low_latency || command.in_place != 0) return;
  Entry& entry = entries_[IndexOf(command)];
  entry.command = command;
  entry.prepared = prepared;
  entry.used = 0;
  for (int index = 0; index < kBuffers; ++index) {
    if (command.buffers[index] == 0) continue;
    const auto buffer = static_cast<Buffer>(index);
    const BufferNeed need = NeedOf(view, command, prepared.geometry, buffer);
    entry.uses[entry.used++] = {buffer, need.alignment - 1, need.bytes};
  }
}

const Prepared* Precedents::Find(const Command& command, int sms) const {
  const int index = IndexOf(command);
  if (index == kNoEntry) return nullptr;
  const Entry& entry = entries_[index];
  const bool alike = entry.prepared.sms == sms &&
                     std::memcmp(&command, &entry.command, offsetof(Command, buffers)) == 0;
  return alike && entry.HasRoomFor(command) ? &entry.prepared : nullptr;
}

// This is stricter than the rules. It admits no overlap with the handle or an output, and leaves
// the few that are allowed to the full checks.
bool Precedents::Entry::HasRoomFor(const Command& other) const {
  bool unsuited = false;
  for (int index = 0; index < kBuffers; ++index) {
    unsuited |= (other.buffers[index] == 0) != (command.buffers[index] == 0);
  }
  for (int later = 0; later < used; ++later) {
    const Use& use = uses[later];
    const uint64_t begin = other.buffers[use.buffer];
    unsuited |= (begin & use.misaligned) != 0;
    for (int earlier = 0; earlier < later && use.buffer >= kHandle; ++earlier) {
      const uint64_t distance = begin - other.buffers[uses[earlier].buffer];
      unsuited |= distance < uses[earlier].bytes;
      unsuited |= -distance < use.bytes;
    }
  }
  return !unsuited;
}

}  // namespace expertd::client

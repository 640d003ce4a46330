#include "client/engine_route.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "client/staging.h"
#include "kernels/abi/check.h"
#include "kernels/abi/ringing.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"
#include "kernels/host/overlaps.h"

namespace expertd::client {

Command EngineRoute::Plan::Referenced() const {
  Command referenced = command;
  std::ranges::copy(references, referenced.buffers);
  return referenced;
}

EngineRoute::EngineRoute(const GroupMemory& memory, Backend& backend, Session& session,
                         const RegionMap& registered, expertd_entry entry)
    : memory_(memory),
      view_(memory.view()),
      board_(memory.board()),
      backend_(backend),
      session_(session),
      registered_(registered),
      by_doorbell_(entry == EXPERTD_ENTRY_DOORBELL),
      shared_(backend, session, board_, {}) {}

absl::Status EngineRoute::Reserve(uint64_t staging_bytes) {
  if (staging_bytes == 0) return absl::OkStatus();
  for (Lane& lane : lanes_) {
    EXPERTD_RETURN_IF_ERROR(RoomOf(lane, CeilDiv<uint64_t>(staging_bytes, kLanes)).status());
  }
  return absl::OkStatus();
}

absl::Status EngineRoute::Submit(Command command, const expertd_launch& launch,
                                 absl::FunctionRef<absl::Status()> first) {
  // Synchronize() refuses a stream that is being captured, before its graph gains a kernel.
  if (!by_doorbell_) EXPERTD_RETURN_IF_ERROR(backend_.Synchronize(launch.stream));
  Plan plan{command};
  absl::Status status = Resolve(plan, launch.stream);
  if (status.ok()) status = first();
  if (status.ok()) status = plan.unseen.any() ? StageAndSend(plan, launch) : Send(plan, launch);
  if (plan.use && plan.use->ticket > lanes_[command.lane].ticket) shared_.Retract(*plan.use);
  return status;
}

void EngineRoute::AwaitStarted(const Command& command, const expertd_launch& launch) {
  if (command.phase != Phase::kReceive || !lanes_[command.lane].has_started) return;
  // The doorbell kernel will see the same abort as the host, and ends once the engine has stopped.
  Submit(command, launch).IgnoreError();
}

absl::Status EngineRoute::Resolve(Plan& plan, Stream stream) {
  const Command& command = plan.command;
  const Geometry geometry = GeometryIfAny(view_, command);
  for (int index = 0; index < kBuffers; ++index) {
    const auto buffer = static_cast<Buffer>(index);
    const uint64_t address = command.buffers[buffer];
    const uint64_t bytes = address == 0 ? 0 : NeedOf(view_, command, geometry, buffer).bytes;
    if (bytes == 0) continue;
    absl::StatusOr<uint64_t> reference = registered_.Resolve(address, bytes);
    if (reference.ok() && *reference == 0) {
      if (!plan.use) {
        EXPERTD_ASSIGN_OR_RETURN(const bool captures, backend_.IsCapturing(stream));
        plan.use = {command.lane, captures ? 0 : lanes_[command.lane].ticket + 1};
      }
      reference = shared_.Resolve(address, bytes, *plan.use);
    }
    if (absl::IsInvalidArgument(reference.status())) {
      // A receive half does not read this input. The caller may have freed it, and a smaller
      // allocation may have its address by now.
      if (command.phase == Phase::kReceive && IsOnlySent(command, buffer)) {
        plan.unseen[buffer] = true;
        continue;
      }
      return absl::InvalidArgumentError(
          absl::StrFormat("%s refused: `%s` %s", std::string(OpName(command.op)),
                          std::string(BufferName(buffer)), reference.status().message()));
    }
    EXPERTD_ASSIGN_OR_RETURN(plan.references[buffer], reference);
    plan.unseen[buffer] = plan.references[buffer] == 0;
  }
  // Zero-copy needs a doorbell kernel that can set the peers' abort words if it gives up. Otherwise
  // peers would not learn in time that the caller may reuse `x`, so `x` is staged.
  if (!memory_.peer_access().ok() && GeometryToRun(view_, command, 1).where == Where::kZeroCopy &&
      plan.references[kX] != 0) {
    plan.unseen[kX] = true;
  }
  return absl::OkStatus();
}

absl::Status EngineRoute::StageAndSend(Plan& plan, const expertd_launch& launch) {
  const Command given = plan.command;
  // Check overlaps before staging, which would hide those in the caller's memory.
  EXPERTD_RETURN_IF_ERROR(CheckOverlaps(view_, given));
  EXPERTD_ASSIGN_OR_RETURN(const Room* room,
                           RoomOf(lanes_[given.lane], StagedBytes(view_, plan.unseen, given)));
  const Staging staging = PlanStaging(view_, plan.unseen, room->memory.get(), plan.command);
  for (int index = 0; index < kBuffers; ++index) {
    const uint64_t address = plan.command.buffers[index];
    if (address == given.buffers[index]) continue;
    plan.references[index] =
        MakeReference(room->region, address - reinterpret_cast<uintptr_t>(room->memory.get()));
  }
  const auto copy = [&](const StagePlan& copies) {
    EXPERTD_RETURN_IF_ERROR(backend_.Stage(copies, launch.stream));
    return by_doorbell_ ? absl::OkStatus() : backend_.Synchronize(launch.stream);
  };
  EXPERTD_RETURN_IF_ERROR(copy(staging.before));
  EXPERTD_RETURN_IF_ERROR(Send(plan, launch));
  return copy(staging.after);
}

absl::Status EngineRoute::Send(Plan& plan, const expertd_launch& launch) {
  const bool may_start = by_doorbell_ && plan.unseen.none() && launch.phase == EXPERTD_PHASE_START;
  if (const auto whole = may_start ? WholeOf(view_, plan.command) : std::nullopt) {
    plan.command = *whole;
    plan.command.starts = 1;
  } else {
    EXPERTD_RETURN_IF_ERROR(SettleOverlaps(view_, plan.command));
  }
  const Command referenced = plan.Referenced();
  const uint64_t ticket = plan.use ? plan.use->ticket : 0;
  if (by_doorbell_) {
    Ringing ringing = RingingOf(view_, referenced, plan.command);
    ringing.ticket = ticket;
    NoteRinging(board_, ringing);
    EXPERTD_RETURN_IF_ERROR(backend_.Ring(view_, ringing, launch.stream));
  } else {
    EXPERTD_RETURN_IF_ERROR(session_.Launch(referenced, launch.sms));
    if (ticket != 0) StoreRelaxed(board_.ended[referenced.lane], ticket);
  }
  Lane& lane = lanes_[referenced.lane];
  if (ticket != 0) lane.ticket = ticket;
  if (HasShape(referenced.op)) lane.has_started = referenced.starts != 0;
  return absl::OkStatus();
}

absl::StatusOr<bool> EngineRoute::Fuse(const Command& whole, GraphNode node) {
  Plan plan{whole};
  if (!Resolve(plan, node.stream).ok() || plan.unseen.any()) return false;
  EXPERTD_RETURN_IF_ERROR(
      backend_.RingInstead(view_, RingingOf(view_, plan.Referenced(), whole), node));
  lanes_[whole.lane].has_started = false;
  return true;
}

absl::StatusOr<const EngineRoute::Room*> EngineRoute::RoomOf(Lane& lane, uint64_t bytes) {
  if (!lane.rooms.empty() && bytes <= lane.rooms.back().bytes) return &lane.rooms.back();
  // Each room at least doubles, so all outgrown rooms together are smaller than the newest.
  bytes =
      AlignUp(Max(bytes, lane.rooms.empty() ? 1 : 2 * lane.rooms.back().bytes), kWindowAlignment);
  absl::StatusOr<Fd> file = backend_.CreateShared(bytes);
  if (!file.ok()) {
    return absl::Status(file.status().code(),
                        absl::StrFormat("there is no room to stage the buffers that cannot be "
                                        "shared with the engine: %s",
                                        file.status().message()));
  }
  EXPERTD_ASSIGN_OR_RETURN(Mapping memory, backend_.MapShared(std::array{file->get()}, bytes));
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t region, shared_.ShareForGood(*std::move(file), bytes));
  return &lane.rooms.emplace_back(Room{std::move(memory), bytes, region});
}

absl::Status EngineRoute::AcrossReset(absl::FunctionRef<absl::Status()> reset) {
  for (Lane& lane : lanes_) lane.has_started = false;
  return shared_.AcrossReset(reset);
}

}  // namespace expertd::client

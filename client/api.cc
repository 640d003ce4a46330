// The C interface: checks pointers, and lets neither a Status nor an exception out.

#include <exception>
#include <new>

#include "client/arguments.h"
#include "client/commands.h"
#include "client/errors.h"
#include "client/group_table.h"
#include "client/member.h"
#include "client/staging.h"
#include "expertd/expertd.h"
#include "kernels/host/commands.h"

namespace expertd::client {
namespace {

template <class Body>
expertd_code Call(Body body) {
  try {
    return Report(body());
  } catch (const std::bad_alloc&) {
    return Report(absl::ResourceExhaustedError("out of memory"));
  } catch (const std::exception& exception) {
    return Report(absl::InternalError(exception.what()));
  }
}

template <class Body>
expertd_code CallMember(const expertd_group* group, Body body) {
  return Call([&]() -> absl::Status {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(group, "group"));
    const GroupTable::Use use(group);
    return use.member() == nullptr ? GroupTable::Gone() : body(*use.member());
  });
}

template <class Body>
expertd_code CallWithBuffer(expertd_group* group, const void* buffer, Body body) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(buffer, "buffer"));
    return body(member);
  });
}

template <class Body>
expertd_code CallOnLane(expertd_group* group, int lane, Body body) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckRange("lane", lane, 0, kLanes - 1));
    return body(member);
  });
}

template <class Args>
expertd_code SubmitBatch(expertd_group* group, const Args* theirs, Command (*make)(const Args&)) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const Args args, ReadSized(theirs, "args"));
    return member.Submit(make(args), args.launch);
  });
}

expertd_code SubmitBare(expertd_group* group, Op op, const expertd_launch* launch) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(launch, "launch"));
    return member.Submit(BareCommand(op, *launch), *launch);
  });
}

template <class Measure>
expertd_code ComputeSize(const expertd_shape* shape, uint64_t* bytes, Measure measure) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(shape, "shape"));
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(bytes, "bytes"));
    EXPERTD_ASSIGN_OR_RETURN(*bytes, measure(ToShape(*shape)));
    return absl::OkStatus();
  });
}

}  // namespace

// With C linkage these are the functions that the header declares, whatever their namespace.
extern "C" {

const char* expertd_version() { return EXPERTD_VERSION; }

const expertd_error* expertd_last_error() { return &LastError(); }

expertd_code expertd_join(const expertd_join_options* options, expertd_group** group) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(group, "group"));
    *group = nullptr;
    EXPERTD_ASSIGN_OR_RETURN(const expertd_join_options ours, ReadSized(options, "options"));
    EXPERTD_ASSIGN_OR_RETURN(const Settings settings, MakeSettings(ours));
    EXPERTD_ASSIGN_OR_RETURN(*group, GroupTable::Add([&] { return Member::Join(settings); }));
    return absl::OkStatus();
  });
}

expertd_code expertd_leave(expertd_group* group) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(group, "group"));
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Member> member, GroupTable::Remove(group));
    return Member::Leave(std::move(member));
  });
}

expertd_code expertd_cancel(expertd_group* group) {
  return CallMember(group, [](Member& member) { return member.Cancel(); });
}

expertd_code expertd_get_info(const expertd_group* group, expertd_group_info* info) {
  return CallMember(group, [&](const Member& member) {
    const expertd_group_info ours = member.info();
    return WriteSized(&ours, sizeof ours, info, "info");
  });
}

expertd_code expertd_slot_bytes(const expertd_shape* shape, int32_t ranks, uint64_t* bytes) {
  return ComputeSize(shape, bytes, [&](const Shape& ours) { return SlotBytesFor(ours, ranks); });
}

expertd_code expertd_handle_bytes(const expertd_shape* shape, int32_t ranks, int32_t tokens,
                                  int32_t capacity, uint64_t* bytes) {
  return ComputeSize(shape, bytes, [&](const Shape& ours) {
    return HandleBytesFor(ours, ranks, tokens, capacity);
  });
}

expertd_code expertd_staging_bytes(const expertd_shape* shape, int32_t ranks, int32_t tokens,
                                   int32_t capacity, uint64_t* bytes) {
  return ComputeSize(shape, bytes, [&](const Shape& ours) {
    return StagingBytesFor(ours, ranks, tokens, capacity);
  });
}

expertd_code expertd_alloc(expertd_group* group, uint64_t bytes, void** buffer) {
  return CallWithBuffer(group, buffer, [&](Member& member) {
    *buffer = nullptr;
    EXPERTD_ASSIGN_OR_RETURN(*buffer, member.Allocate(bytes));
    return absl::OkStatus();
  });
}

expertd_code expertd_free(expertd_group* group, void* buffer) {
  return CallWithBuffer(group, buffer, [&](Member& member) { return member.Free(buffer); });
}

expertd_code expertd_register(expertd_group* group, void* buffer, uint64_t bytes) {
  return CallWithBuffer(
      group, buffer, [&](Member& member) { return member.Register(buffer, bytes, std::nullopt); });
}

expertd_code expertd_register_fd(expertd_group* group, void* buffer, uint64_t bytes, int fd) {
  return CallWithBuffer(group, buffer,
                        [&](Member& member) { return member.Register(buffer, bytes, fd); });
}

expertd_code expertd_unregister(expertd_group* group, void* buffer) {
  return CallWithBuffer(group, buffer, [&](Member& member) { return member.Unregister(buffer); });
}

expertd_code expertd_tally(expertd_group* group, const expertd_tally_args* args) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const expertd_tally_args ours, ReadSized(args, "args"));
    return member.Tally(ours);
  });
}

expertd_code expertd_dispatch(expertd_group* group, const expertd_dispatch_args* args) {
  return SubmitBatch(group, args, DispatchCommand);
}

expertd_code expertd_count(expertd_group* group, const expertd_dispatch_args* args) {
  return SubmitBatch(group, args, CountCommand);
}

expertd_code expertd_combine(expertd_group* group, const expertd_combine_args* args) {
  return SubmitBatch(group, args, CombineCommand);
}

expertd_code expertd_barrier(expertd_group* group, const expertd_launch* launch) {
  return SubmitBare(group, Op::kBarrier, launch);
}

expertd_code expertd_ping(expertd_group* group, const expertd_launch* launch) {
  return SubmitBare(group, Op::kPing, launch);
}

expertd_code expertd_send(expertd_group* group, const expertd_pipe_args* args) {
  return SubmitBatch(group, args, SendCommand);
}

expertd_code expertd_receive(expertd_group* group, const expertd_pipe_args* args) {
  return SubmitBatch(group, args, ReceiveCommand);
}

expertd_code expertd_quiet(expertd_group* group, void* stream) {
  return CallMember(group, [&](Member& member) { return member.Quiet(stream, kAllLanes); });
}

expertd_code expertd_check(expertd_group* group) {
  return CallMember(group, [](Member& member) { return member.Check(kAllLanes); });
}

expertd_code expertd_quiet_lane(expertd_group* group, int32_t lane, void* stream) {
  return CallOnLane(group, lane, [&](Member& member) { return member.Quiet(stream, lane); });
}

expertd_code expertd_check_lane(expertd_group* group, int32_t lane) {
  return CallOnLane(group, lane, [&](Member& member) { return member.Check(lane); });
}

expertd_code expertd_reset(expertd_group* group, int64_t wait_ms) {
  return CallMember(group, [&](Member& member) { return member.Reset(wait_ms); });
}

expertd_code expertd_mask(expertd_group* group, int32_t rank) {
  return CallMember(group, [&](Member& member) { return member.Mask(rank); });
}

expertd_code expertd_waiting(expertd_group* group, int32_t* ranks) {
  return CallMember(group, [&](const Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(ranks, "ranks"));
    *ranks = member.Waiting();
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace expertd::client

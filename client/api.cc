// The C interface: checks pointers, and lets neither a Status nor an exception out.

#include <exception>
#include <new>

#include "client/arguments.h"
#include "client/commands.h"
#include "client/errors.h"
#include "client/group_table.h"
#include "client/member.h"
#include "client/profile.h"
#include "client/signals.h"
#include "client/sizes.h"
#include "client/staging.h"
#include "expertd/expertd.h"
#include "kernels/host/commands.h"

struct expertd_order {
  std::shared_ptr<expertd::client::StreamOrder> shared;
};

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

absl::Status Submit(Member& member, const Command& command, const expertd_launch& launch,
                    const RowSignals& signals = {}) {
  // Member::Submit() reports the error for a lane that does not exist.
  if (!InRange(launch.lane, kLanes)) return member.Submit(command, launch, signals);
  return member.lanes()[launch.lane].Submit(member, command, launch, signals);
}

template <class Args>
absl::Status SubmitArgs(Member& member, const Args& args, Command (*make)(const Args&)) {
  if constexpr (std::is_same_v<Args, expertd_combine_args>) {
    if (NamesSignals(args)) {
      EXPERTD_ASSIGN_OR_RETURN(const RowSignals signals, member.SignalsOf(args));
      return Submit(member, make(args), args.launch, signals);
    }
  }
  return Submit(member, make(args), args.launch);
}

template <class Args>
expertd_code SubmitBatch(const char* name, expertd_group* group, const Args* theirs,
                         Command (*make)(const Args&)) {
  const ProfileRange range(name);
  return CallMember(group, [&](Member& member) {
    if (theirs != nullptr && theirs->size == sizeof(Args)) return SubmitArgs(member, *theirs, make);
    EXPERTD_ASSIGN_OR_RETURN(const Args ours, ReadSized(theirs, "args"));
    return SubmitArgs(member, ours, make);
  });
}

expertd_code SubmitBare(const char* name, expertd_group* group, Op op,
                        const expertd_launch* launch) {
  const ProfileRange range(name);
  return CallMember(group, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(launch, "launch"));
    return Submit(member, BareCommand(op, *launch), *launch);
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

absl::StatusOr<std::unique_ptr<Member>> JoinBesideCaptures(const Settings& settings) {
  EXPERTD_ASSIGN_OR_RETURN(const auto streams, Streams::Open(settings.backend, settings.device));
  absl::StatusOr<std::unique_ptr<Member>> member;
  streams->BesideCaptures([&] { member = Member::Join(settings, streams); });
  return member;
}

template <class Body>
expertd_code CallOrder(expertd_order* order, Body body) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(order, "order"));
    return body(*order->shared);
  });
}

}  // namespace

// With C linkage these are the functions that the header declares, whatever their namespace.
extern "C" {

const char* expertd_version() { return EXPERTD_VERSION; }

const expertd_error* expertd_last_error() { return &LastError(); }

expertd_code expertd_join(const expertd_join_options* options, expertd_group** group) {
  const ProfileRange range(__func__);
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(group, "group"));
    *group = nullptr;
    EXPERTD_ASSIGN_OR_RETURN(const expertd_join_options ours, ReadSized(options, "options"));
    EXPERTD_ASSIGN_OR_RETURN(const Settings settings, MakeSettings(ours));
    EXPERTD_ASSIGN_OR_RETURN(*group, GroupTable::Add([&] { return JoinBesideCaptures(settings); }));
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
  const ProfileRange range(__func__);
  return CallMember(group, [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const expertd_tally_args ours, ReadSized(args, "args"));
    return member.Tally(ours);
  });
}

expertd_code expertd_dispatch(expertd_group* group, const expertd_dispatch_args* args) {
  return SubmitBatch(__func__, group, args, DispatchCommand);
}

expertd_code expertd_count(expertd_group* group, const expertd_dispatch_args* args) {
  return SubmitBatch(__func__, group, args, CountCommand);
}

expertd_code expertd_combine(expertd_group* group, const expertd_combine_args* args) {
  return SubmitBatch(__func__, group, args, CombineCommand);
}

expertd_code expertd_barrier(expertd_group* group, const expertd_launch* launch) {
  return SubmitBare(__func__, group, Op::kBarrier, launch);
}

expertd_code expertd_ping(expertd_group* group, const expertd_launch* launch) {
  return SubmitBare(__func__, group, Op::kPing, launch);
}

expertd_code expertd_send(expertd_group* group, const expertd_pipe_args* args) {
  return SubmitBatch(__func__, group, args, SendCommand);
}

expertd_code expertd_receive(expertd_group* group, const expertd_pipe_args* args) {
  return SubmitBatch(__func__, group, args, ReceiveCommand);
}

expertd_code expertd_quiet(expertd_group* group, void* stream) {
  const ProfileRange range(__func__);
  return CallMember(group, [&](Member& member) { return member.Quiet(stream, kAllLanes); });
}

expertd_code expertd_check(expertd_group* group) {
  return CallMember(group, [](Member& member) { return member.Check(kAllLanes); });
}

expertd_code expertd_quiet_lane(expertd_group* group, int32_t lane, void* stream) {
  const ProfileRange range(__func__);
  return CallOnLane(group, lane, [&](Member& member) { return member.Quiet(stream, lane); });
}

expertd_code expertd_check_lane(expertd_group* group, int32_t lane) {
  return CallOnLane(group, lane, [&](Member& member) { return member.Check(lane); });
}

expertd_code expertd_reset(expertd_group* group, int64_t wait_ms) {
  const ProfileRange range(__func__);
  return CallMember(group, [&](Member& member) { return member.Reset(wait_ms, {}); });
}

expertd_code expertd_admit(expertd_group* group, const int32_t* ranks, int32_t count,
                           int64_t wait_ms) {
  const ProfileRange range(__func__);
  return CallMember(group, [&](Member& member) {
    const expertd_group_info info = member.info();
    if (info.policy != EXPERTD_POLICY_MASK) {
      return absl::FailedPreconditionError(
          "the group has the policy fail, so every rank takes part in each reset");
    }
    EXPERTD_RETURN_IF_ERROR(CheckRange("count", count, 0, info.ranks));
    if (count != 0) EXPERTD_RETURN_IF_ERROR(CheckNotNull(ranks, "ranks"));
    // Adding the caller's own rank keeps the list from being empty, which would mean all ranks.
    std::vector<int32_t> wanted(ranks, ranks + count);
    wanted.push_back(info.rank);
    for (const int32_t rank : wanted)
      EXPERTD_RETURN_IF_ERROR(CheckRange("ranks", rank, 0, info.ranks - 1));
    return member.Reset(wait_ms, wanted);
  });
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

expertd_code expertd_get_sizes(const expertd_dispatch_args* args, int32_t rank, int32_t ranks,
                               expertd_sizes* sizes) {
  return Call([&] {
    EXPERTD_ASSIGN_OR_RETURN(const expertd_dispatch_args given, ReadSized(args, "args"));
    EXPERTD_ASSIGN_OR_RETURN(const expertd_sizes ours, SizesOf(given, rank, ranks));
    return WriteSized(&ours, sizeof ours, sizes, "sizes");
  });
}

expertd_code expertd_packed_slot_bytes(const expertd_shape* shape, int32_t ranks, expertd_sum sum,
                                       uint64_t* bytes) {
  const bool rounds_once = ReadEnum<int32_t>(sum) == EXPERTD_SUM_ROUND_ONCE;
  return ComputeSize(shape, bytes,
                     [&](const Shape& ours) { return PackedSlotBytes(ours, ranks, rounds_once); });
}

expertd_code expertd_window_bytes(const expertd_join_options* options, int32_t nodes,
                                  uint64_t* bytes) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(bytes, "bytes"));
    EXPERTD_ASSIGN_OR_RETURN(const expertd_join_options ours, ReadSized(options, "options"));
    EXPERTD_ASSIGN_OR_RETURN(*bytes, WindowBytes(ours, nodes));
    return absl::OkStatus();
  });
}

expertd_code expertd_begin_exact(expertd_group* group, const expertd_dispatch_args* args) {
  const ProfileRange range(__func__);
  return CallMember(group, [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const expertd_dispatch_args ours, ReadSized(args, "args"));
    EXPERTD_RETURN_IF_ERROR(CheckRange("lane", ours.launch.lane, 0, kLanes - 1));
    return member.lanes()[ours.launch.lane].BeginExact(member, ours);
  });
}

expertd_code expertd_await_counts(expertd_group* group, int32_t lane, int64_t wait_us,
                                  expertd_counts* counts, int32_t* expert_counts) {
  const ProfileRange range(__func__);
  return CallOnLane(group, lane, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(counts, "counts"));
    EXPERTD_ASSIGN_OR_RETURN(*counts, member.lanes()[lane].AwaitCounts(
                                          member, absl::Microseconds(wait_us), expert_counts));
    return absl::OkStatus();
  });
}

expertd_code expertd_end_exact(expertd_group* group, int32_t lane,
                               const expertd_dispatch_args* args) {
  const ProfileRange range(__func__);
  return CallOnLane(group, lane, [&](Member& member) {
    if (args == nullptr) return member.lanes()[lane].EndExact(member, nullptr);
    EXPERTD_ASSIGN_OR_RETURN(const expertd_dispatch_args ours, ReadSized(args, "args"));
    return member.lanes()[lane].EndExact(member, &ours);
  });
}

expertd_code expertd_create_order(const char* device, expertd_order** order) {
  return Call([&] {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(order, "order"));
    *order = nullptr;
    EXPERTD_ASSIGN_OR_RETURN(auto streams,
                             Streams::Open(BackendKind::kCuda, device == nullptr ? "" : device));
    EXPERTD_ASSIGN_OR_RETURN(auto shared, StreamOrder::Create(std::move(streams)));
    *order = new expertd_order{std::move(shared)};
    return absl::OkStatus();
  });
}

void expertd_destroy_order(expertd_order* order) { delete order; }

expertd_code expertd_follow(expertd_order* order, void* stream) {
  return CallOrder(order, [&](StreamOrder& ours) { return ours.Follow(stream); });
}

expertd_code expertd_fork(expertd_order* order, void* stream, void* origin) {
  return CallOrder(order, [&](StreamOrder& ours) { return ours.Fork(stream, origin); });
}

expertd_code expertd_order_lanes(expertd_group* group, expertd_order* order) {
  return CallMember(group, [&](Member& member) {
    for (Lane& lane : member.lanes()) {
      EXPERTD_ASSIGN_OR_RETURN(auto kept, order == nullptr ? member.NewOrder() : order->shared);
      lane.KeepOrder(std::move(kept));
    }
    return absl::OkStatus();
  });
}

expertd_code expertd_free_lane(expertd_group* group, int32_t* lane) {
  return CallMember(group, [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(CheckNotNull(lane, "lane"));
    *lane = member.lanes()[0].awaits_receive() ? 1 : 0;
    return absl::OkStatus();
  });
}

expertd_code expertd_await_device(expertd_group* group) {
  const ProfileRange range(__func__);
  return CallMember(group, [](Member& member) {
    const Watcher::Pause pause(member.watcher());
    return member.streams().AwaitDevice();
  });
}

expertd_code expertd_watch(expertd_group* group, expertd_watch_function function) {
  return CallMember(group, [&](Member& member) {
    function == nullptr ? member.watcher().Stop() : member.watcher().Start(group, function);
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace expertd::client

// Commands as a worker can send them, by gRPC and by doorbell. Both decoders must agree, and each
// buffer of a command that they accept must lie in one of the rank's regions.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "google/protobuf/stubs/logging.h"
#include "kernels/cpu/team.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"
#include "kernels/protocol/admit.h"
#include "proto/convert.h"
#include "tests/fuzz/require.h"

namespace expertd {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;
/// No command runs, so nothing lies at these addresses. Region 2 has been unregistered.
constexpr std::array<Region, 4> kRegions = {
    {{}, {64 * kGiB, 16 * kGiB}, {}, {128 * kGiB + 4, 4096}}};

/// Rank 0 of a group, with as much of a window as a refusal touches.
class Rank {
 public:
  explicit Rank(FuzzedDataProvider& input) {
    static const auto control = std::make_unique<Control>();
    static const auto board = std::make_unique<Board>();
    const int ranks = input.PickValueInArray({2, 1, 5, kMaxNodeRanks, kMaxRanks});
    WindowLayout layout = *MakeWindowLayout(
        ranks, input.PickValueInArray({kGiB / 16, kMinSlotBytes, kMaxSlotBytes}), 0);
    REQUIRE(AddPipes(layout, 4096, 0).ok());
    layout.policy = input.ConsumeBool() ? Policy::kMask : Policy::kFail;
    const bool spans = ranks > kMaxNodeRanks || (ranks > 1 && input.ConsumeBool());
    layout.nodes = spans ? ranks : 1;
    view_ = {.windows = reinterpret_cast<std::byte*>(control.get()),
             .window_bytes = layout.bytes(),
             .layout = layout,
             .rank = 0,
             .board = board.get(),
             .ranks_behind = spans ? ranks - 1 : 0};
  }

  /// Returns whether the command is accepted.
  bool Decode(const Command& command) {
    Command by_host = command;
    const bool accepted =
        CheckCommand(view_, command).ok() && ResolveCommand(view_, kRegions, by_host).ok();

    // The kernel remembers earlier shapes, and must not let them vouch for this one.
    cpu::Team team(nullptr);
    const Service service = {.lane = command.lane & 1,
                             .protocol = CheckFields(command)
                                             ? kHighThroughput
                                             : ProtocolOf(GeometryIfAny(view_, command)),
                             .regions = kRegions.data(),
                             .region_count = kRegions.size()};
    Admission& state = lanes_[service.lane];
    state.rung = command;
    const Admitted* by_kernel = Admit(team, view_, service, state);
    const std::optional<Failure> refusal = TakeFailure(*view_.board);
    REQUIRE(refusal.has_value() == (by_kernel == nullptr));
    if (refusal) REQUIRE(!FailureStatus(*refusal, {"fuzz", 0}).ok());

    // The host ignores the buffers of an operation that takes none.
    if (!HasShape(command.op) && !IsPipe(command.op)) return accepted;
    REQUIRE(accepted == (by_kernel != nullptr));
    if (!accepted) return false;
    REQUIRE(std::memcmp(&by_host, &by_kernel->command, sizeof(Command)) == 0);
    for (int i = 0; i < kBuffers; ++i) {
      const uint64_t address = by_host.buffers[i];
      const uint64_t bytes = BytesOfBuffer(view_, command, static_cast<Buffer>(i));
      REQUIRE(address == 0 || std::ranges::any_of(kRegions, [&](const Region& region) {
                return address >= region.address && bytes <= region.bytes &&
                       address - region.address <= region.bytes - bytes;
              }));
    }
    return true;
  }

 private:
  View view_{};
  std::array<Admission, kLanes> lanes_{};
};

/// Random bytes seldom get past the first check, so commands start out right and are then damaged.
Command Sound(Op op, Layout layout) {
  Command command = {.op = op};
  const auto give = [&](std::initializer_list<Buffer> buffers) {
    for (const Buffer buffer : buffers) command.buffers[buffer] = MakeReference(kHeapRegion, 4096);
  };
  if (IsPipe(op)) {
    command.peer = 1;
    command.bytes = 100;
    give({op == Op::kSend ? kX : kOut});
  } else if (HasShape(op)) {
    command.shape = {.layout = layout, .hidden = 256, .experts = 8, .topk = 2, .max_tokens = 4};
    command.tokens = 3;
    command.capacity = layout == Layout::kExpert ? 0 : 8;
    give({kX, kHandle, kOut});
    if (op != Op::kCombine) give({kIds, kExpertCounts});
  }
  return command;
}

void Damage(FuzzedDataProvider& input, Command& command) {
  constexpr size_t kWords = sizeof(Command) / sizeof(int32_t);
  auto* bytes = reinterpret_cast<std::byte*>(&command);
  for (int left = input.ConsumeIntegralInRange(0, 6); left > 0; --left) {
    const size_t at = input.ConsumeIntegralInRange<size_t>(0, kWords - 1) * sizeof(int32_t);
    const auto value = input.ConsumeBool() ? input.ConsumeIntegral<int32_t>()
                                           : int32_t{input.ConsumeIntegral<int8_t>()};
    std::memcpy(bytes + at, &value, sizeof value);
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  google::protobuf::SetLogHandler(nullptr);
  // Were the sound commands refused, the fuzzer would try little but that refusal.
  FuzzedDataProvider nothing(nullptr, 0);
  Rank rank(nothing);
  for (const Op op : {Op::kCount, Op::kDispatch, Op::kCombine, Op::kSend, Op::kReceive}) {
    REQUIRE(rank.Decode(Sound(op, Layout::kToken)));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Rank rank(input);
  Command command{};
  for (int left = 4; left > 0 && input.remaining_bytes() != 0; --left) {
    if (left == 4 || input.ConsumeBool()) {
      const auto op =
          static_cast<Op>(input.ConsumeIntegralInRange(1, static_cast<int>(Op::kReceive)));
      command = Sound(op, static_cast<Layout>(input.ConsumeIntegralInRange(0, 2)));
    }
    Damage(input, command);
    rank.Decode(command);

    // On the wire, later fields override earlier ones.
    v1::Command message;
    if (!message.ParseFromString(ToProto(command).SerializeAsString() +
                                 input.ConsumeRandomLengthString(64))) {
      continue;
    }
    if (const absl::StatusOr<Command> parsed = FromProto(message); parsed.ok())
      rank.Decode(*parsed);
  }
  return 0;
}

}  // namespace expertd

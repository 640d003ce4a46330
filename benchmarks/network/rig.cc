#include "benchmarks/network/rig.h"

#include <cstdlib>
#include <map>

#include "benchmarks/network/instant_kernels.h"
#include "kernels/abi/geometry.h"
#include "kernels/cuda/device.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"
#include "kernels/net/ring_port.h"

namespace expertd::bench {

absl::StatusOr<std::unique_ptr<Rig>> Rig::Create(Backend& backend, const RigOptions& options) {
  std::unique_ptr<Rig> rig(new Rig(backend, options));
  rig->node_starts_ = {0, options.ranks / 2, options.ranks};
  if (options.network == Network::kNone) rig->node_starts_ = {0, options.ranks};
  WindowLayout layout{.ranks = options.ranks,
                      .slot_bytes = AlignUp(options.slot_bytes, kWindowAlignment),
                      .nodes = static_cast<int>(rig->node_starts_.size()) - 1,
                      .high_throughput_only = options.relays};
  layout.heap_bytes = AlignUp(layout.heap_offset(), layout.slot_bytes) - layout.heap_offset();
  EXPERTD_RETURN_IF_ERROR(backend.LoadKernels(layout));
  EXPERTD_RETURN_IF_ERROR(rig->MapWindows(layout));
  for (int rank = 0; rank < options.ranks; ++rank) {
    EXPERTD_RETURN_IF_ERROR(rig->AddRank(layout, rank));
  }
  if (options.network == Network::kProxy) {
    rig->proxy_ = std::jthread(std::bind_front(&Rig::ActAsProxy, rig.get()));
  }
  for (const gpu::Kernel& kernel : InstantKernels()) {
    if (options.network == Network::kInstant) EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(kernel));
  }
  return rig;
}

/// Maps the windows in pieces of a slot's size. The first piece ends with rank 0's control words.
absl::Status Rig::MapWindows(const WindowLayout& layout) {
  const uint64_t size = layout.slot_bytes;
  const auto piece_at = [&](int rank, uint64_t offset) {
    return 1 + (rank * layout.bytes() + offset - kControlBytes) / size;
  };
  std::map<uint64_t, uint64_t> same_as;
  const int half = node_starts_[1];
  for (int rank = 0; rank < half; ++rank) {
    for (int peer = half; peer < layout.ranks; ++peer) {
      for (int step = 0; step < kDepth; ++step) {
        same_as[piece_at(peer, layout.slot_offset(0, step, rank))] =
            piece_at(rank, layout.staging_offset(0, step, peer));
      }
    }
  }
  std::vector<Fd> files;
  std::vector<int> pieces;
  while (pieces.size() <= layout.ranks * layout.bytes() / size) {
    if (const auto twin = same_as.find(pieces.size()); twin != same_as.end()) {
      pieces.push_back(pieces[twin->second]);
      continue;
    }
    EXPERTD_ASSIGN_OR_RETURN(files.emplace_back(), backend_.CreateShared(size));
    pieces.push_back(files.back().get());
  }
  EXPERTD_ASSIGN_OR_RETURN(windows_, backend_.MapShared(pieces, size));
  return absl::OkStatus();
}

absl::Status Rig::AddRank(const WindowLayout& layout, int rank) {
  constexpr uint64_t kPageBytes = 4096;
  Rank& added = ranks_.emplace_back();
  added.board = {new (std::aligned_alloc(kPageBytes, kBoardBytes)) Board{}, std::free};
  added.board->timeout_ns = backend_.device() == "cpu" ? 60'000'000'000 : 2'000'000'000;
  EXPERTD_ASSIGN_OR_RETURN(added.pinned, backend_.Pin(added.board.get(), kBoardBytes));
  EXPERTD_ASSIGN_OR_RETURN(added.stream, backend_.CreateStream());
  const int node = rank < node_starts_[1] ? 0 : 1;
  added.view = {windows_.get() + layout.slot_bytes - kControlBytes,
                layout.bytes(),
                layout,
                rank,
                At<Board>(added.pinned.get(), 0),
                node_starts_[node],
                layout.ranks - node_starts_[node + 1]};
  return InitializeWindow(backend_, added.view, 0, {node_starts_});
}

void Rig::ActAsProxy(const std::stop_token& stop) const {
  const bool shares_cores = backend_.device() == "cpu";
  while (!stop.stop_requested()) {
    for (const Rank& rank : ranks_) {
      for (NetRing& ring : std::span(rank.board->rings, kRingsOfLane)) {
        const RingEntry& entry = ring.entries[ring.taken % NetRing::kEntries];
        if (LoadAcquire(entry.number) != ring.taken + 1) continue;
        if (entry.op == RingOp::kSignal) {
          StoreRelease(ProxySignal(*ranks_[entry.peer].board, static_cast<int>(entry.to)),
                       entry.from);
        }
        StoreRelease(ring.taken, ring.taken + 1);
      }
    }
    if (shares_cores) std::this_thread::yield();
  }
}

absl::Status Rig::Run(int rank, const Command& command) const {
  const View& view = ranks_[rank].view;
  EXPERTD_RETURN_IF_ERROR(CheckCommand(view, command));
  const Geometry geometry = GeometryToRun(view, command, options_.sms);
  if (geometry.low_latency == options_.relays) {
    return absl::FailedPreconditionError("the command would not take the protocol to be measured");
  }
  if (options_.network != Network::kInstant) {
    return backend_.Run(view, command, options_.sms, stream(rank));
  }
  return gpu::Device::Launch(InstantKernel(view, command, geometry), options_.sms,
                             static_cast<cudaStream_t>(stream(rank)), true,
                             {&view, &command, &geometry});
}

absl::Status Rig::Finish(int rank) const {
  EXPERTD_RETURN_IF_ERROR(backend_.Synchronize(stream(rank)));
  const std::optional<Failure> failure = TakeFailure(*ranks_[rank].board);
  return failure ? FailureStatus(*failure, {"bench", rank}) : absl::OkStatus();
}

}  // namespace expertd::bench
